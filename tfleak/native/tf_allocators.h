/* Hooks TensorFlow's tensor allocators: aligned malloc, the BFC pools and cuda_malloc_async. It
 * also records the request for which a pool ran out of memory.
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/third_party/xla/third_party/tsl/tsl/platform/mem.h
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/third_party/xla/third_party/tsl/tsl/framework/bfc_allocator.h
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/third_party/xla/xla/stream_executor/gpu/gpu_cudamallocasync_allocator.h */
#ifndef TFLEAK_TF_ALLOCATORS_H
#define TFLEAK_TF_ALLOCATORS_H

#include "holders.h"
#include "peaks.h"
#include "tf_abi.h"

enum { MAX_POOLS = 32 };

/* `PoolReading` in ledger/peaks.py mirrors this. */
struct pool_reading {
    int64_t live_bytes, peak_bytes;
    int64_t peak_workspace_bytes;    /* counted apart from those two */
    int64_t heap_bytes;              /* what the pool has taken from malloc */
    int64_t device;                  /* counted from 1; 0 for a pool on the host */
    int64_t in_use, reserved, limit; /* by the pool's own statistics; 0 is unknown */
    char name[KIND_SIZE];
};

void *hook_aligned_malloc(size_t size, size_t alignment);
void *hook_aligned_new(size_t size, size_t alignment);
void hook_aligned_delete(void *address, size_t size, size_t alignment);
void hook_free(void *address);
void hook_delete(void *address);
void *hook_realloc(void *address, size_t size);
void *hook_pool_allocate(void *pool, size_t alignment, size_t size, const void *attributes);
void hook_pool_deallocate(void *pool, void *address);
void *hook_async_allocate(void *pool, size_t alignment, size_t size);
void hook_async_deallocate(void *pool, void *address);
void hook_pool_destruct(void *pool);
void hook_pool_delete(void *pool);
void pools_forget_parent(void);
/* Forgets the pools' live blocks. The regions that they have taken stay known. */
void pools_reset(void);

/* Writes a reading of each pool, and returns how many. With `ask_pools` it also asks each for
 * its own statistics, which takes the pool's lock. */
EXPORT int tfleak_read_pools(struct pool_reading *out, bool ask_pools);
/* Returns how much of the host pools' regions is resident. */
EXPORT int64_t tfleak_pools_resident(void);
/* Returns all holders' bytes on the host, counting a pool's regions in place of its blocks. */
EXPORT int64_t tfleak_heap_bytes(void);

/* Workspace is optional memory on a GPU: cuDNN's scratch space, and the buffers of its
 * autotuning. An op that is refused these falls back to an algorithm that needs none. They are
 * therefore not part of what a job needs, and are counted apart from its tensors. */

enum { MAX_WORKSPACE_BLOCKS = 64 };

/* This is the workspace of one pool. An op frees its own before it returns, so few blocks are
 * live at once. */
struct workspace {
    _Atomic bool was_requested;
    struct gauge bytes;
    struct workspace_block {
        _Atomic(const void *) address;
        size_t size;
    } blocks[MAX_WORKSPACE_BLOCKS];
};

/* Returns whether the op can do without the memory that it is asking for. `attributes` are the
 * request's AllocationAttributes, or NULL if the allocator is not given them. */
bool request_is_optional(const void *attributes);

/* Returns false if there is no room to record the block, which then counts as a tensor. */
bool workspace_add(struct workspace *workspace, const void *address, size_t size);
/* Returns false if the block is not workspace. */
bool workspace_remove(struct workspace *workspace, const void *address);

/* Hooks TfAllocatorAdapter::Allocate, through which autotuning and XLA reach a pool.
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/third_party/xla/xla/stream_executor/tf_allocator_adapter.h */
void *hook_adapter_allocate(struct result result, void *adapter, int device, uint64_t size,
                            bool retry_on_failure, int64_t memory_space);

/* This is what was requested, and what was live, when a pool ran out of memory.
 * `ShortageReading` in ledger/peaks.py mirrors it. */
struct shortage {
    int64_t live_bytes, reserved, limit;
    struct label request;
    struct moment moment;
};

void record_shortage(int device, size_t requested, const struct pool_reading *pool);
/* Returns the first shortage since the last call, or NULL. It is valid until the next call. */
EXPORT const struct shortage *tfleak_shortage(void);

#endif
