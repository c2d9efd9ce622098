/* CUDA's own pool on each device, which TF_GPU_ALLOCATOR=cuda_malloc_async uses. It takes memory in
 * steps, and keeps what is freed up to its release threshold. It never fragments. */
#include <pthread.h>

#include "simulator.h"

#define STEP (32 * MIB)
enum { ALIGNMENT = 512 };

static struct CUmemPoolHandle_st {
    size_t used, most_used, reserved, most_reserved, release_threshold;
} pools[MAX_CARDS];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static int ordinal_of(CUmemoryPool pool) { return (int)(pool - pools); }

static size_t larger(size_t one, size_t other) { return one > other ? one : other; }

static bool take(CUmemoryPool pool, size_t size) {
    size_t needed = larger(pool->reserved, round_up(pool->used + size, STEP));
    if (needed > pool->reserved && !charge(card_of(ordinal_of(pool)), needed - pool->reserved))
        return false;
    pool->used += size;
    pool->reserved = needed;
    pool->most_used = larger(pool->most_used, pool->used);
    pool->most_reserved = larger(pool->most_reserved, needed);
    return true;
}

static void trim(CUmemoryPool pool, size_t at_least) {
    size_t kept = larger(round_up(pool->used, STEP), at_least);
    if (kept >= pool->reserved) return;
    refund(card_of(ordinal_of(pool)), pool->reserved - kept);
    pool->reserved = kept;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device) {
    *pool = &pools[device];
    return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
    return cuDeviceGetDefaultMemPool(pool, properties->location.id);
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *start, size_t size, CUmemoryPool pool,
                                 CUstream stream) {
    *start = 0;
    if (!size) return CUDA_SUCCESS;
    size = round_up(size, ALIGNMENT);
    pthread_mutex_lock(&mutex);
    bool fits = take(pool, size);
    pthread_mutex_unlock(&mutex);
    if (!fits) return CUDA_ERROR_OUT_OF_MEMORY;
    *start = reserve_range(size, ALIGNMENT, ordinal_of(pool));
    if (!*start) give_up("out of device addresses");
    return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr start, CUstream stream) {
    struct range range;
    if (!start) return CUDA_SUCCESS;
    if (!release_range(start, &range)) return CUDA_ERROR_INVALID_VALUE;
    CUmemoryPool pool = &pools[range.ordinal];
    pthread_mutex_lock(&mutex);
    pool->used -= range.size;
    trim(pool, pool->release_threshold);
    pthread_mutex_unlock(&mutex);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t at_least) {
    pthread_mutex_lock(&mutex);
    trim(pool, at_least);
    pthread_mutex_unlock(&mutex);
    return CUDA_SUCCESS;
}

static size_t *figure(CUmemoryPool pool, CUmemPool_attribute which) {
    switch (which) {
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: return &pool->release_threshold;
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT: return &pool->used;
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH: return &pool->most_used;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT: return &pool->reserved;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH: return &pool->most_reserved;
    default: return NULL; /* a policy for reuse between streams */
    }
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute which, void *value) {
    size_t *field = figure(pool, which);
    pthread_mutex_lock(&mutex);
    if (field) *field = *(cuuint64_t *)value;
    pthread_mutex_unlock(&mutex);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute which, void *value) {
    size_t *field = figure(pool, which);
    pthread_mutex_lock(&mutex);
    if (field) *(cuuint64_t *)value = *field;
    pthread_mutex_unlock(&mutex);
    return field ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}
