/* Hooks on TensorFlow's tensor allocators. */
#ifndef TFLEAK_ALLOCATORS_H
#define TFLEAK_ALLOCATORS_H

#include "holders.h"

enum { MAX_POOLS = 32 };

/* Mirrored by `PoolReading` in pools.py. */
struct pool_reading {
    int64_t live_bytes, peak_bytes;
    int64_t peak_workspace_bytes;    /* optional, and not among those two; see workspace.h */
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
/* Their buffers. The regions that they have taken stay known. */
void pools_forget(void);

EXPORT int tfleak_read_pools(struct pool_reading *out, bool ask_pools);
EXPORT int64_t tfleak_pools_resident(void);
/* All holders' bytes on the host, less those that pools serve. */
EXPORT int64_t tfleak_heap_bytes(void);

#endif
