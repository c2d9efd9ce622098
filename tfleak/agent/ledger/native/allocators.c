#include "allocators.h"

#include <stdlib.h>
#include <string.h>

#include "abi.h"
#include "buffers.h"

struct pool {
    _Atomic(void *) allocator;
    _Atomic bool named;
    struct gauge live;
    _Atomic int64_t heap_bytes;
    enum memory memory;
    char name[KIND_SIZE];
};

static struct pool pools[MAX_POOLS];
/* Set while a pool serves a request: what it then takes from malloc is a region, not a tensor. */
static _Thread_local struct pool *growing_pool;

void *hook_aligned_malloc(size_t size, size_t alignment) {
    void *address = tensorflow.aligned_malloc(size, alignment);
    if (!growing_pool)
        buffer_allocated(address, size, HEAP);
    else if (address)
        growing_pool->heap_bytes += (int64_t)size;
    return address;
}

/* The record goes first: once the block is free, another thread may be given its address. */
void hook_free(void *address) {
    buffer_freed(address);
    free(address);
}

void hook_delete(void *address) {
    buffer_freed(address);
    tensorflow.operator_delete(address);
}

void *hook_realloc(void *address, size_t size) {
    buffer_freed(address);
    return realloc(address, size);
}

static void name_pool(struct pool *pool, void *allocator) {
    struct cxx_string name;
    tensorflow.pool_name(&name, allocator);
    memcpy(pool->name, name.text, strnlen(name.text, KIND_SIZE - 1));
    cxx_string_destroy(&name);
    /* Device pools are GPU_0_bfc and the like; pinned host memory is gpu_host_bfc. */
    pool->memory = strstr(pool->name, "cpu") || strstr(pool->name, "host") ? HOST_POOL : DEVICE_POOL;
    pool->named = true;
}

static struct pool *pool_of(void *allocator) {
    for (struct pool *pool = pools; pool < pools + MAX_POOLS; pool++) {
        void *owner = pool->allocator;
        if (!owner && atomic_compare_exchange_strong(&pool->allocator, &owner, allocator)) {
            name_pool(pool, allocator);
            return pool;
        }
        if (owner == allocator) return pool;
    }
    return NULL;
}

void *hook_pool_allocate(void *allocator, size_t alignment, size_t size, const void *attributes) {
    struct pool *pool = pool_of(allocator);
    growing_pool = pool;
    void *address = tensorflow.pool_allocate(allocator, alignment, size, attributes);
    growing_pool = NULL;
    if (pool && pool->named && address) {
        buffer_allocated(address, size, pool->memory);
        gauge_add(&pool->live, (int64_t)size);
    }
    return address;
}

void hook_pool_deallocate(void *allocator, void *address) {
    struct pool *pool = pool_of(allocator);
    if (pool) gauge_add(&pool->live, -(int64_t)buffer_freed(address));
    tensorflow.pool_deallocate(allocator, address);
}

int tfleak_read_pools(struct pool_reading *out) {
    int count = 0;
    for (struct pool *pool = pools; pool < pools + MAX_POOLS && pool->named; pool++, count++) {
        gauge_read(&pool->live, &out[count].live_bytes, &out[count].peak_bytes);
        out[count].heap_bytes = pool->heap_bytes;
        memcpy(out[count].name, pool->name, KIND_SIZE);
    }
    return count;
}
