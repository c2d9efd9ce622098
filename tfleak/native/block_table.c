#include "block_table.h"

#include "allocation_origins.h"
#include "handlers.h"
#include "libc_compat.h"
#include "library_samples.h"
#include "mappings.h"
#include "native_stacks.h"
#include "peaks.h"
#include "python_frames.h"
#include "source_lines.h"
#include "status_file.h"
#include "thread_context.h"
#include "views.h"

/* This is what the table records of one block. */
struct block {
    uint64_t bytes : 40, holder : 13;
    uint64_t for_views : 1;             /* a TensorBuffer that views.c follows */
    uint64_t coarse : 1;                /* it stands for COARSE_BYTES */
    uint64_t device : 5;                /* counted from 1; 0 is the host */
    uint64_t tensor : 1, framework : 1; /* a tensor's data; anything else of TensorFlow's */
    uint64_t overhead : 1;              /* not an element's data */
    uint64_t received : 1;              /* its holder was handed it, and did not make it */
};
_Static_assert(MAX_HOLDERS <= 1 << 13, "a holder fits in a block");
_Static_assert(sizeof(struct block) == sizeof(uint64_t), "a block is one table value");

enum { ROUNDING = 32 }; /* how much larger a block can be than its contents */

struct table live_blocks;
_Atomic bool has_unsampled_blocks;
static _Atomic int64_t dropped;
static _Atomic bool pools_have_small_blocks; /* those are all recorded */

static struct block unpack(uint64_t value) {
    struct block block;
    memcpy(&block, &value, sizeof block);
    return block;
}

/* Adds a block to its holder's counts, or with a negative `sign` takes it from them. */
static void charge(struct block block, int sign) {
    int64_t change = sign * (int64_t)block.bytes;
    if (block.device) {
        _Atomic int64_t *bytes = &holders[block.holder].device_bytes[block.device - 1];
        atomic_fetch_add_explicit(bytes, change, memory_order_relaxed);
        holder_changed(block.holder);
    } else if (block.overhead && is_stage(block.holder)) {
        atomic_fetch_add_explicit(&holders[block.holder].overhead, change, memory_order_relaxed);
        holder_changed(block.holder);
    } else if (block.holder != NO_HOLDER) {
        struct holder *holder = &holders[block.holder];
        int64_t level = gauge_add(&holder->bytes, change);
        holder_changed(block.holder);
        bool passed_a_step = level >> SURGE_STEP_BITS > (level - change) >> SURGE_STEP_BITS;
        if (passed_a_step && holder->path->file) status_write_surge(block.holder, level);
        holder_add(holder->leader, &holders[holder->leader].together, change);
        if (is_line(block.holder) && block.coarse)
            atomic_fetch_add_explicit(&holder->coarse_bytes, change, memory_order_relaxed);
        if (is_line(block.holder) && (block.tensor || block.framework))
            atomic_fetch_add_explicit(
                block.tensor ? &holder->tensor_bytes : &holder->framework_bytes, change,
                memory_order_relaxed);
    }
}

/* A stage's tensors get no label: it may have millions, each of another shape. */
static bool needs_label(struct block block) {
    return block.tensor && block.bytes > SAMPLE_BYTES && !block.coarse && !is_stage(block.holder) &&
           block.holder != POOL_BOOKKEEPING;
}

/* Adds a block to the counts of the peak, or takes it from them. `label` may be NULL. Coarse
 * samples are left out, or their noise would replace a peak that was recorded in detail. */
static void count_in_peaks(const void *address, struct block block, int sign,
                           const struct label *label) {
    int64_t change = sign * (int64_t)block.bytes;
    if (block.coarse) return;
    if (!block.tensor) {
        if (block.bytes >= LARGE_TENSOR && block.holder > POOL_BOOKKEEPING)
            peak_add_block(block.holder, change);
        return;
    }
    if (sign < 0 && needs_label(block) && peak_take_labelled(address)) return;
    if (sign > 0 && label && peak_add_labelled(address, label)) return;
    peak_add(block.device, block.holder == ROUNDING_HOLDER ? NO_HOLDER : block.holder, change);
}

static void discharge(const void *address, struct block block) {
    charge(block, -1);
    count_in_peaks(address, block, -1, NULL);
}

static void count_for_detail(struct block block, int sign) {
    if (block.bytes && block.bytes <= COARSE_BYTES && !block.device)
        detail_count(sign * (int64_t)block.bytes, block.coarse);
}

static struct label blank_label(struct block block) {
    return (struct label){.size = block.bytes, .holder = block.holder, .device = block.device};
}

static void replace_entry(const void *address, uint64_t *entry, struct block block,
                          const struct label *label) {
    discharge(address, unpack(*entry));
    charge(block, +1);
    count_in_peaks(address, block, +1, label);
    memcpy(entry, &block, sizeof block);
}

/* Fills an entry with a new block. The entry may still have one whose freeing was not seen. */
static void renew_entry(const void *address, uint64_t *entry, struct block block,
                        const struct label *label) {
    count_for_detail(unpack(*entry), -1);
    count_for_detail(block, +1);
    replace_entry(address, entry, block, label);
}

static uint64_t *lock_or_create(const void *address) {
    uint64_t *entry = table_lock(&live_blocks, (uintptr_t)address, true);
    if (!entry && !thread_is_forking) dropped++;
    return entry;
}

/* Returns the bytes that a sampled block of this size stands for. */
static size_t sampled_size(size_t size) { return size < SAMPLE_BYTES ? SAMPLE_BYTES : size; }

/* Most blocks are ruled out by their address, before the table's filter is fetched from memory. */
static uint64_t *lock_existing(const void *address, size_t at_most) {
    bool may_be = pools_have_small_blocks || block_is_sampled(address, at_most);
    return may_be ? table_lock(&live_blocks, (uintptr_t)address, false) : NULL;
}

static bool record(const void *address, size_t size, enum memory memory, bool coarse) {
    bool pooled = memory >= HOST_POOL;
    if (pooled && size < SAMPLE_BYTES) pools_have_small_blocks = true;
    int holder = context_holder();
    /* The process's size after importing TensorFlow covers these blocks, and they would clog the
     * table's filter. */
    if (holder == IMPORTS && !tensorflow.imported) return false;
    size_t bytes = size;
    if (!pooled) bytes = coarse ? COARSE_BYTES : sampled_size(size);
    struct block block = {
        .bytes = bytes,
        .coarse = coarse,
        .holder = (unsigned)holder,
        .device = pooled ? memory - HOST_POOL : 0,
        .tensor = memory != BLOCK,
        .framework = memory == BLOCK && is_line(holder) && frame_is_tensorflows(python_frame()),
        .overhead = memory == BLOCK && (size < SAMPLE_BYTES || holders[holder].only_stores),
    };
    if (is_line(holder)) handlers_charge(holder, block.bytes);
    struct label label;
    bool has_label = needs_label(block);
    if (has_label) {
        /* Make the label outside the lock, because a thread's first access to its annotation may
         * allocate. */
        label = blank_label(block);
        label_new_tensor(&label);
    }
    bool may_need_origin = block.bytes >= LEAST_WITH_ORIGIN && is_line(holder);
    int64_t earlier_peak = may_need_origin ? tfleak_peak_bytes(block.device) : 0;
    uint64_t *entry = lock_or_create(address);
    if (!entry) return false;
    renew_entry(address, entry, block, has_label ? &label : NULL);
    table_unlock(&live_blocks, (uintptr_t)address);
    if (may_need_origin && tfleak_peak_bytes(block.device) > earlier_peak) {
        if (!has_label) {
            label = blank_label(block);
            label.purpose = NOT_A_TENSOR;
        }
        origin_note(&label);
    }
    if (is_line(holder) && !coarse) library_sample(address, block.bytes, holder);
    if (stacks_in_use) stack_sample(address, block.bytes, holder);
    return true;
}

bool block_allocated(const void *address, size_t size, enum memory memory) {
    bool pooled = memory >= HOST_POOL;
    if (!address || ledger_is_idle() || (!pooled && !block_is_sampled(address, size))) return false;
    /* What a stage allocates here may be an element's data, which is always recorded in detail. */
    bool coarse = !pooled && size < COARSE_BYTES && context.stage == NO_HOLDER && !detail_is_on();
    if (coarse && !detail_takes_coarse_sample(sampled_size(size))) return false;
    return record(address, size, memory, coarse);
}

void block_allocated_small(const void *address, size_t size, bool is_coarse) {
    if (address && !ledger_is_idle()) record(address, size, BLOCK, is_coarse);
}

size_t block_remove(const void *address) {
    if (stacks_in_use) stack_remove(address);
    struct block block = unpack(table_take(&live_blocks, (uintptr_t)address));
    count_for_detail(block, -1);
    discharge(address, block);
    if (block.for_views) views_forget(address);
    return block.bytes;
}

bool block_mark_for_views(const void *buffer) {
    if (!has_unsampled_blocks) has_unsampled_blocks = true;
    uint64_t *entry = lock_or_create(buffer);
    if (!entry) return false;
    struct block block = unpack(*entry);
    block.for_views = true;
    memcpy(entry, &block, sizeof block);
    table_unlock(&live_blocks, (uintptr_t)buffer);
    return true;
}

/* A shared block stays with whoever keeps it longest: the cache, the array behind a slice, or
 * the function that captured a constant. The exception is a stage that only passes its own input
 * on, since a parallel stage drops its last reference a moment after it delivers. In 1.15, a
 * function that has made the block does the same. */
static bool should_move(struct block block, struct transfer transfer) {
    if (transfer.claiming) return !is_stage(block.holder);
    if (transfer.spared && block.holder == transfer.spared) return false;
    if (!transfer.shared) return true;
    bool passing_on = block.received || tensorflow.legacy;
    return passing_on && block.holder == transfer.from && !transfer.from_cache && !transfer.view;
}

static void move_and_unlock(const void *address, uint64_t *entry, struct transfer transfer,
                            bool overhead) {
    struct block block = unpack(*entry);
    if (transfer.refused) {
        *transfer.refused |= !overhead && !should_move(block, transfer);
    } else if (should_move(block, transfer)) {
        block.holder = (unsigned)transfer.to;
        block.received = !transfer.claiming;
        block.overhead = overhead;
        struct label label;
        bool has_label = transfer.tensor && needs_label(block);
        if (has_label) {
            label = blank_label(block);
            label_element(&label, transfer.tensor);
        }
        replace_entry(address, entry, block, has_label ? &label : NULL);
    }
    table_unlock(&live_blocks, (uintptr_t)address);
}

bool block_transfer(const void *address, size_t size, struct transfer transfer) {
    bool is_whole = size && !transfer.view;
    uint64_t *entry = lock_existing(address, is_whole ? size + ROUNDING : SAMPLE_BYTES);
    if (entry) move_and_unlock(address, entry, transfer, false);
    return entry || size < SAMPLE_BYTES;
}

void block_transfer_overhead(const void *address, size_t at_most, struct transfer transfer) {
    uint64_t *entry = lock_existing(address, at_most + ROUNDING);
    if (entry) move_and_unlock(address, entry, transfer, true);
}

void block_transfer_string(const void *address, size_t size, struct transfer transfer) {
    uint64_t *entry = block_is_sampled(address, size) ? lock_or_create(address) : NULL;
    if (!entry) return;
    /* Each string is sampled here, so a coarse sample of them would count them twice. */
    if (!*entry || unpack(*entry).coarse)
        renew_entry(address, entry, (struct block){.bytes = sampled_size(size)}, NULL);
    move_and_unlock(address, entry, transfer, false);
}

void tfleak_claim(const void *address, int holder) {
    block_transfer(address, 0, (struct transfer){.to = holder, .claiming = true});
}

static uint64_t pack_for_python(uint64_t entry) {
    struct block block = unpack(entry);
    /* A survey takes each sampled block as one sample, so a coarse one gets no extra weight. */
    return (uint64_t)(block.coarse ? SAMPLE_BYTES : block.bytes) << 16 | block.holder;
}

uint64_t tfleak_block_at(const void *address) {
    uint64_t entry = table_get(&live_blocks, (uintptr_t)address);
    bool may_be_a_mapping = !entry && (uintptr_t)address % MIN_PAGE_SIZE == 0;
    return may_be_a_mapping ? mapping_at(address) : pack_for_python(entry);
}

struct listing {
    struct slot *out;
    int count, room;
};

static void list_if_large_tensor(struct slot slot, void *state) {
    struct listing *listing = state;
    struct block block = unpack(slot.value);
    if (block.tensor && block.bytes >= LARGE_TENSOR && listing->count < listing->room)
        listing->out[listing->count++] = (struct slot){slot.key, pack_for_python(slot.value)};
}

int tfleak_large_tensors(struct slot *out, int room) {
    struct listing listing = {out, 0, room};
    table_for_each(&live_blocks, list_if_large_tensor, &listing);
    return listing.count;
}

void blocks_reset(void) {
    table_clear(&live_blocks, NULL, NULL);
    dropped = 0;
    stacks_reset();
    origins_reset();
    library_samples_reset();
    detail_reset();
}

int64_t tfleak_dropped_blocks(void) { return dropped; }
