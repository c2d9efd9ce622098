/* The table of live blocks of memory, which has the size and the holder of each. Small blocks
 * are sampled. */
#ifndef TFLEAK_BLOCK_TABLE_H
#define TFLEAK_BLOCK_TABLE_H

#include "detail.h"
#include "hash_table.h"
#include "holders.h"
#include "tf_abi.h"

enum { LARGE_TENSOR = 128 << 10 };

enum memory {
    BLOCK,  /* from malloc, for anything */
    TENSOR, /* from malloc, for a tensor's data */
    HOST_POOL,
    DEVICE_POOL, /* the first device's; each further one has the next number */
};

/* This describes how a stage passes a block to the stage or line that asked for it. */
struct transfer {
    int from, to;
    bool from_cache; /* a cache keeps whatever it hands out */
    bool shared;     /* something else refers to the block too */
    bool view;       /* the element is only a part of the block */
    bool claiming;   /* `to` is a source, which takes its data only from a line */
    int spared;      /* a stage from which nothing is taken, or NO_HOLDER */
    bool *refused;   /* if this is given nothing moves, and it is set if something would not */
    const struct tensor *tensor;
};

extern struct table live_blocks;
/* This is set once the table has a block that sampling would not have chosen. */
extern _Atomic bool has_unsampled_blocks;

static inline uint64_t address_hash(const void *address) {
    uint64_t hash = table_hash((uintptr_t)address);
    return table_hash(hash ^ (hash >> 29));
}

/* Returns whether a block belongs in the table. The address decides, so every hook that meets
 * the block agrees without any shared state. */
static inline bool block_is_sampled(const void *address, size_t size) {
    return (address_hash(address) >> 40) % SAMPLE_BYTES < size;
}

/* Charges a new block to the holder that this thread is working for. Returns whether the block
 * was recorded. */
bool block_allocated(const void *address, size_t size, enum memory memory);
/* Does the same for a sampled block from malloc or Python that is under SAMPLE_BYTES. Its hook has
 * already asked detail.h whether it is coarse. */
void block_allocated_small(const void *address, size_t size, bool is_coarse);
/* Removes a block from the table and from its holder, and returns its recorded bytes. */
size_t block_remove(const void *address);
/* Empties the table, and leaves the holders' counts as they are. */
void blocks_reset(void);

static inline bool block_may_be_live(const void *address) {
    return __builtin_expect(table_may_hold(&live_blocks, (uintptr_t)address), 0);
}

/* Does what block_remove does, but first rules out most addresses without a lock. */
static inline size_t block_freed(const void *address) {
    return block_may_be_live(address) ? block_remove(address) : 0;
}

/* Moves a block to another holder. Returns false if the block is large enough to have been
 * recorded and was not, which means that it is foreign memory. */
bool block_transfer(const void *address, size_t size, struct transfer transfer);
/* Moves a string's block. The ledger may have missed its allocation, and then records it now. */
void block_transfer_string(const void *address, size_t size, struct transfer transfer);
/* Moves an object that only describes the data, and counts it as overhead. */
void block_transfer_overhead(const void *address, size_t at_most, struct transfer transfer);

/* Has views_forget called when this TensorBuffer is freed. Returns false if it cannot. */
bool block_mark_for_views(const void *buffer);

/* Charges a live block to a stage, unless another stage has it. */
EXPORT void tfleak_claim(const void *address, int holder);
/* Returns `bytes << 16
 *  holder` for the block that starts at this address, or 0 if none is recorded. */
EXPORT uint64_t tfleak_block_at(const void *address);
static inline int block_holder(uint64_t block) { return (int)(block & 0xFFFF); }
static inline int64_t block_bytes(uint64_t block) { return (int64_t)(block >> 16); }
/* Lists the large tensors, by address and packed block, so that the agent can find the one that
 * a slice points into. Returns how many it wrote. */
EXPORT int tfleak_large_tensors(struct slot *out, int room);
/* Returns how many blocks went unrecorded because the table was full. */
EXPORT int64_t tfleak_dropped_blocks(void);

#endif
