#include "tf_allocators.h"

#include <stdlib.h>

#include "block_table.h"
#include "cxx_calls.h"
#include "hash_table.h"
#include "malloc_hooks.h"
#include "mappings.h"
#include "peaks.h"
#include "python_frames.h"
#include "tensor_labels.h"
#include "tf_abi.h"
#include "thread_context.h"

/* The allocator of cuda_malloc_async takes no attributes, so its caller's `retry_on_failure` is
 * noted here. */
static THREAD_LOCAL bool adapter_will_not_retry;

static void restore_adapter(const bool *before) { adapter_will_not_retry = *before; }

void *hook_adapter_allocate(struct result result, void *adapter, int device, uint64_t size,
                            bool retry_on_failure, int64_t memory_space) {
    SCOPE_GUARD(bool, before, adapter_will_not_retry, restore_adapter);
    adapter_will_not_retry = !retry_on_failure;
    return CALL_RETURNING(tensorflow.adapter_allocate, result_address(result), adapter, device,
                          size, retry_on_failure, memory_space);
}

/* AllocationAttributes begins with `retry_on_failure` or, in old versions, with its opposite. */
static bool will_not_retry(const void *attributes) {
    if (!attributes) return adapter_will_not_retry;
    return *(const bool *)attributes == tensorflow.has_no_retry_flag;
}

/* cuFFT's scratch space is requested in the same way, but there is no transform without it.
 * See CufftScratchAllocator in tensorflow/core/kernels/fft_ops.cc. */
static bool is_in_fft(void) {
    char op[OP_SIZE] = {0};
    name_running_op(op);
    return strstr(op, "FFT") || strstr(op, "fft");
}

bool request_is_optional(const void *attributes) {
    return will_not_retry(attributes) && !is_in_fft();
}

bool workspace_add(struct workspace *workspace, const void *address, size_t size) {
    for (int i = 0; i < MAX_WORKSPACE_BLOCKS; i++) {
        struct workspace_block *block = &workspace->blocks[i];
        const void *empty = NULL;
        if (atomic_compare_exchange_strong(&block->address, &empty, address)) {
            block->size = size;
            gauge_add(&workspace->bytes, (int64_t)size);
            return true;
        }
    }
    return false;
}

bool workspace_remove(struct workspace *workspace, const void *address) {
    if (!address || !workspace->bytes.now) return false;
    for (int i = 0; i < MAX_WORKSPACE_BLOCKS; i++) {
        struct workspace_block *block = &workspace->blocks[i];
        if (block->address == address) {
            gauge_add(&workspace->bytes, -(int64_t)block->size);
            block->address = NULL;
            return true;
        }
    }
    return false;
}

/* One shortage is kept at a time, until the agent has read it. These are its states. */
enum { EMPTY, FILLING, READY, BEING_READ };

static struct shortage shortage;
static _Atomic int shortage_state;

/* The tensors are copied now, because those of the failed step will be gone before the agent
 * hears of it. */
void record_shortage(int device, size_t requested, const struct pool_reading *pool) {
    int expected = EMPTY;
    if (!atomic_compare_exchange_strong(&shortage_state, &expected, FILLING)) return;
    shortage.live_bytes = pool->live_bytes;
    shortage.reserved = pool->reserved;
    shortage.limit = pool->limit;
    shortage.request =
        (struct label){.size = (int64_t)requested, .holder = context_holder(), .device = device};
    label_new_tensor(&shortage.request);
    peak_read_now(device, &shortage.moment);
    shortage_state = READY;
}

const struct shortage *tfleak_shortage(void) {
    if (shortage_state == BEING_READ) shortage_state = EMPTY;
    int expected = READY;
    if (!atomic_compare_exchange_strong(&shortage_state, &expected, BEING_READ)) return NULL;
    return &shortage;
}

enum { MAX_REGIONS = 64 };

struct pool {
    _Atomic(void *) allocator;
    _Atomic bool named, destroyed;
    bool is_async;     /* CUDA's own pool, which has no limit and does not round up */
    struct gauge live; /* without the workspace */
    struct workspace workspace;
    _Atomic int64_t heap_bytes;
    struct region {
        _Atomic uintptr_t start, end;
    } regions[MAX_REGIONS];
    _Atomic int last_region;
    enum memory memory;
    char name[KIND_SIZE];
};

static struct pool pools[MAX_POOLS];
static _Atomic int last_device;
/* This is held while a pool is queried from outside its own calls, so that it cannot be
 * destroyed meanwhile. */
static pthread_mutex_t query_lock = PTHREAD_MUTEX_INITIALIZER;
/* This is set while a pool serves a request. What the pool then takes from malloc is a region,
 * and not a tensor. */
static THREAD_LOCAL struct pool *growing_pool;

static void add_region(struct pool *pool, void *address, size_t size) {
    pool->heap_bytes += (int64_t)size;
    struct region *region = &pool->regions[take_number(&pool->last_region, MAX_REGIONS)];
    region->end = 0;
    region->start = (uintptr_t)address;
    region->end = (uintptr_t)address + size;
}

static void restore_muted(const bool *before) { heap_muted = *before; }
static void restore_pool(struct pool *const *before) { growing_pool = *before; }

static void *allocate_tensor(void *(*allocate)(size_t, size_t), size_t size, size_t alignment) {
    SCOPE_GUARD(bool, was_muted, heap_muted, restore_muted);
    heap_muted = true;
    void *address = allocate(size, alignment);
    if (address && growing_pool)
        add_region(growing_pool, address, size);
    else if (address)
        block_allocated(address, size, TENSOR);
    else if (size && !growing_pool && !ledger_is_idle() &&
             !request_is_optional(pending_attributes()))
        record_shortage(0, size, &(struct pool_reading){0});
    return address;
}

void *hook_aligned_malloc(size_t size, size_t alignment) {
    return allocate_tensor(tensorflow.aligned_malloc, size, alignment);
}

/* Newer versions take tensors from here when oneDNN is off, as it is on some CPUs. */
void *hook_aligned_new(size_t size, size_t alignment) {
    return allocate_tensor(tensorflow.aligned_new, size, alignment);
}

void hook_aligned_delete(void *address, size_t size, size_t alignment) {
    block_freed(address);
    tensorflow.aligned_delete(address, size, alignment);
}

/* These three stand in for malloc_hooks.c when the ledger is not preloaded. */
void hook_free(void *address) {
    block_freed(address);
    free(address);
}

void hook_delete(void *address) {
    block_freed(address);
    tensorflow.operator_delete(address);
}

void *hook_realloc(void *address, size_t size) {
    block_freed(address);
    return realloc(address, size);
}

static void name_pool(struct pool *pool, void *allocator, bool is_async) {
    struct cxx_string name;
    pool->is_async = is_async;
    CALL_RETURNING(is_async ? tensorflow.async_name : tensorflow.pool_name, &name, allocator);
    memcpy(pool->name, name.text, strnlen(name.text, KIND_SIZE - 1));
    cxx_string_destroy(&name);
    /* Device pools are GPU_0_bfc or gpu_async_0; pinned host memory is gpu_host_bfc. */
    bool on_host = strstr(pool->name, "cpu") || strstr(pool->name, "host");
    int device = 0;
    if (!on_host) {
        device = take_number(&last_device, MAX_DEVICES + 1);
        if (!device) device = MAX_DEVICES; /* further devices share the last one's account */
    }
    pool->memory = HOST_POOL + device;
    pool->named = true;
}

static struct pool *find_or_add_pool(void *allocator, bool is_async) {
    for (struct pool *pool = pools; pool < pools + MAX_POOLS; pool++) {
        void *occupant = pool->allocator;
        if (!occupant && atomic_compare_exchange_strong(&pool->allocator, &occupant, allocator)) {
            name_pool(pool, allocator, is_async);
            return pool;
        }
        if (occupant == allocator && !pool->destroyed) return pool;
    }
    return NULL;
}

/* Reads the pool's AllocatorStats as an array of words. The pool's size and that size's peak are
 * optionals, each a value and a flag. They came in 2.12 and have moved since, so they are found
 * by their flags.
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/third_party/xla/third_party/tsl/tsl/framework/allocator.h */
static void read_pool_statistics(struct pool *pool, struct pool_reading *out) {
    enum { IN_USE = 1, LIMIT = 4, FIRST_POOL_SIZE = 11, LAST_POOL_SIZE = 12 };
    if (!tensorflow.pool_stats || pool->is_async) return;
    int64_t stats[64] = {0};
    CALL_RETURNING(tensorflow.pool_stats, stats, pool->allocator);
    out->in_use = stats[IN_USE];
    if ((uint8_t)stats[LIMIT + 1] == 1) out->limit = stats[LIMIT];
    for (int at = FIRST_POOL_SIZE; at <= LAST_POOL_SIZE; at++)
        if ((uint8_t)stats[at + 1] == 1 && (uint8_t)stats[at + 3] == 1 && stats[at] >= out->in_use)
            out->reserved = stats[at];
}

/* Calls the real allocator, and charges whatever that allocates for itself to POOL_BOOKKEEPING. */
static void *call_pool_allocate(struct pool *pool, void *allocator, size_t alignment, size_t size,
                                const void *attributes) {
    SCOPE_GUARD(struct context, before, context, context_restore);
    SCOPE_GUARD(struct pool *, outer, growing_pool, restore_pool);
    context = (struct context){POOL_BOOKKEEPING, .outer_frame = python_frame()};
    growing_pool = pool;
    return tensorflow.pool_allocate(allocator, alignment, size, attributes);
}

/* A pool hands out a whole chunk if the rest is too small to split off, and counts all of it. */
static void count_chunk(struct pool *pool, const void *address, size_t size, int sign) {
    bool rounds = tensorflow.pool_size_of && !pool->is_async;
    size_t chunk = rounds ? tensorflow.pool_size_of(pool->allocator, address) : size;
    peak_add((int)pool->memory - HOST_POOL, ROUNDING_HOLDER, sign * (int64_t)(chunk - size));
    gauge_add(&pool->live, sign * (int64_t)(pool->memory == HOST_POOL ? size : chunk));
}

/* Returns whether the request that is about to be made is optional. */
static bool note_request(struct pool *pool, const void *attributes) {
    bool is_optional = request_is_optional(attributes);
    if (pool && is_optional) pool->workspace.was_requested = true;
    return is_optional;
}

static void record_pool_allocation(struct pool *pool, const void *address, size_t size,
                                   bool is_optional) {
    if (!pool || !pool->named) return;
    if (address) {
        bool is_workspace = is_optional && size && pool->memory != HOST_POOL;
        if (is_workspace && workspace_add(&pool->workspace, address, size)) return;
        if (block_allocated(address, size, pool->memory)) count_chunk(pool, address, size, +1);
    } else if (size && !is_optional) {
        struct pool_reading state = {.live_bytes = pool->live.now};
        read_pool_statistics(pool, &state);
        record_shortage((int)pool->memory - HOST_POOL, size, &state);
    }
}

static void record_pool_free(struct pool *pool, const void *address) {
    if (!pool || workspace_remove(&pool->workspace, address)) return;
    size_t size = block_freed(address);
    if (size) count_chunk(pool, address, size, -1);
}

void *hook_pool_allocate(void *allocator, size_t alignment, size_t size, const void *attributes) {
    struct pool *pool = find_or_add_pool(allocator, false);
    bool is_optional = note_request(pool, attributes);
    void *address = call_pool_allocate(pool, allocator, alignment, size, attributes);
    record_pool_allocation(pool, address, size, is_optional);
    return address;
}

void hook_pool_deallocate(void *allocator, void *address) {
    record_pool_free(find_or_add_pool(allocator, false), address);
    tensorflow.pool_deallocate(allocator, address);
}

void *hook_async_allocate(void *allocator, size_t alignment, size_t size) {
    struct pool *pool = find_or_add_pool(allocator, true);
    bool is_optional = note_request(pool, pending_attributes());
    void *address = tensorflow.async_allocate(allocator, alignment, size);
    record_pool_allocation(pool, address, size, is_optional);
    return address;
}

void hook_async_deallocate(void *allocator, void *address) {
    record_pool_free(find_or_add_pool(allocator, true), address);
    tensorflow.async_deallocate(allocator, address);
}

static void mark_pool_destroyed(void *allocator) {
    pthread_mutex_lock(&query_lock);
    for (struct pool *pool = pools; pool < pools + MAX_POOLS; pool++)
        if (pool->allocator == allocator) pool->destroyed = true;
    pthread_mutex_unlock(&query_lock);
}

void hook_pool_destruct(void *allocator) {
    mark_pool_destroyed(allocator);
    tensorflow.pool_destruct(allocator);
}

void hook_pool_delete(void *allocator) {
    mark_pool_destroyed(allocator);
    tensorflow.pool_delete(allocator);
}

void pools_forget_parent(void) { query_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }

void pools_reset(void) {
    for (struct pool *pool = pools; pool < pools + MAX_POOLS; pool++)
        pool->live.now = pool->live.peak = 0;
}

/* The pool's own count includes its workspace, which may come or go while the pool is asked. So
 * that count is used only where the ledger's lacks the blocks that are older than the ledger. */
static void read_workspace(struct pool *pool, struct pool_reading *reading) {
    if (!reading->device || !pool->workspace.was_requested) return;
    int64_t now;
    gauge_read(&pool->workspace.bytes, &now, &reading->peak_workspace_bytes);
    bool is_useful = ledger_loaded_late && reading->in_use > now;
    reading->in_use = is_useful ? reading->in_use - now : 0;
}

int tfleak_read_pools(struct pool_reading *out, bool ask_pools) {
    int count = 0;
    pthread_mutex_lock(&query_lock);
    for (struct pool *pool = pools; pool < pools + MAX_POOLS && pool->named; pool++) {
        if (pool->destroyed) continue;
        struct pool_reading *reading = &out[count++];
        *reading = (struct pool_reading){.device = pool->memory - HOST_POOL};
        bool is_fully_tracked = !reading->device && pool->heap_bytes && !ledger_loaded_late;
        if (ask_pools && !is_fully_tracked) read_pool_statistics(pool, reading);
        read_workspace(pool, reading);
        gauge_read(&pool->live, &reading->live_bytes, &reading->peak_bytes);
        reading->heap_bytes = pool->heap_bytes;
        memcpy(reading->name, pool->name, KIND_SIZE);
    }
    pthread_mutex_unlock(&query_lock);
    return count;
}

/* A pool's regions are reserved whole, and take memory only where they have been touched. */
int64_t tfleak_pools_resident(void) {
    int64_t resident = 0;
    for (struct pool *pool = pools; pool < pools + MAX_POOLS && pool->named; pool++) {
        if (pool->memory != HOST_POOL || pool->destroyed) continue;
        for (struct region *region = pool->regions; region < pool->regions + MAX_REGIONS; region++)
            resident += resident_between(region->start, region->end);
    }
    return resident;
}

int64_t tfleak_heap_bytes(void) {
    int64_t bytes = tfleak_line_bytes() + non_line_bytes();
    for (struct pool *pool = pools; pool < pools + MAX_POOLS && pool->named; pool++)
        bytes += pool->heap_bytes - (pool->memory == HOST_POOL ? pool->live.now : 0);
    return bytes;
}
