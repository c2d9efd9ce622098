#include "allocators.h"

#include <stdlib.h>

#include "abi.h"
#include "buffers.h"
#include "context.h"
#include "heap.h"
#include "mappings.h"
#include "peaks.h"
#include "python.h"
#include "shortage.h"
#include "workspace.h"

enum { MAX_REGIONS = 64 };

struct pool {
    _Atomic(void *) allocator;
    _Atomic bool named, destroyed;
    bool is_async; /* CUDA's own pool, which has no limit and does not round up */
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
/* Held while a pool is asked from outside its own calls, so that it cannot end meanwhile. */
static pthread_mutex_t asking = PTHREAD_MUTEX_INITIALIZER;
/* Set while a pool serves a request: what it then takes from malloc is a region, not a tensor. */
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
    KEEP_UNTIL_LEAVING(bool, was_muted, heap_muted, restore_muted);
    heap_muted = true;
    void *address = allocate(size, alignment);
    if (address && growing_pool)
        add_region(growing_pool, address, size);
    else if (address)
        buffer_allocated(address, size, TENSOR);
    else if (size && !growing_pool && !resting() && !request_is_optional(pending_attributes()))
        pool_ran_out(0, size, &(struct pool_reading){0});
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
    buffer_freed(address);
    tensorflow.aligned_delete(address, size, alignment);
}

/* These three stand in for heap.c when the ledger is not preloaded. */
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

static void name_pool(struct pool *pool, void *allocator, bool is_async) {
    struct cxx_string name;
    pool->is_async = is_async;
    CALL_RETURNING(is_async ? tensorflow.async_name : tensorflow.pool_name, &name, allocator);
    memcpy(pool->name, name.text, strnlen(name.text, KIND_SIZE - 1));
    cxx_string_destroy(&name);
    /* Device pools are GPU_0_bfc or gpu_async_0; pinned host memory is gpu_host_bfc. */
    bool on_host = strstr(pool->name, "cpu") || strstr(pool->name, "host");
    /* Devices beyond the last that there is room for share its account. */
    int device = on_host ? 0 : take_number(&last_device, MAX_DEVICES + 1);
    pool->memory = on_host ? HOST_POOL : HOST_POOL + (device ? device : MAX_DEVICES);
    pool->named = true;
}

static struct pool *pool_of(void *allocator, bool is_async) {
    for (struct pool *pool = pools; pool < pools + MAX_POOLS; pool++) {
        void *owner = pool->allocator;
        if (!owner && atomic_compare_exchange_strong(&pool->allocator, &owner, allocator)) {
            name_pool(pool, allocator, is_async);
            return pool;
        }
        if (owner == allocator && !pool->destroyed) return pool;
    }
    return NULL;
}

/* AllocatorStats. Its optional pool size and that size's peak, each a value and a flag, came in
 * 2.12 and have moved since, so they are known by their flags. */
static void ask_pool(struct pool *pool, struct pool_reading *out) {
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

static void *ask_for(struct pool *pool, void *allocator, size_t alignment, size_t size,
                     const void *attributes) {
    KEEP_UNTIL_LEAVING(struct context, before, context, context_restore);
    KEEP_UNTIL_LEAVING(struct pool *, outer, growing_pool, restore_pool);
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

static void pool_answered(struct pool *pool, const void *address, size_t size, bool is_optional) {
    if (!pool || !pool->named) return;
    if (address) {
        bool is_workspace = is_optional && size && pool->memory != HOST_POOL;
        if (is_workspace && workspace_add(&pool->workspace, address, size)) return;
        if (buffer_allocated(address, size, pool->memory)) count_chunk(pool, address, size, +1);
    } else if (size && !is_optional) {
        struct pool_reading state = {.live_bytes = pool->live.now};
        ask_pool(pool, &state);
        pool_ran_out((int)pool->memory - HOST_POOL, size, &state);
    }
}

static void pool_takes_back(struct pool *pool, const void *address) {
    if (!pool || workspace_remove(&pool->workspace, address)) return;
    size_t size = buffer_freed(address);
    if (size) count_chunk(pool, address, size, -1);
}

void *hook_pool_allocate(void *allocator, size_t alignment, size_t size, const void *attributes) {
    struct pool *pool = pool_of(allocator, false);
    bool is_optional = note_request(pool, attributes);
    void *address = ask_for(pool, allocator, alignment, size, attributes);
    pool_answered(pool, address, size, is_optional);
    return address;
}

void hook_pool_deallocate(void *allocator, void *address) {
    pool_takes_back(pool_of(allocator, false), address);
    tensorflow.pool_deallocate(allocator, address);
}

void *hook_async_allocate(void *allocator, size_t alignment, size_t size) {
    struct pool *pool = pool_of(allocator, true);
    bool is_optional = note_request(pool, pending_attributes());
    void *address = tensorflow.async_allocate(allocator, alignment, size);
    pool_answered(pool, address, size, is_optional);
    return address;
}

void hook_async_deallocate(void *allocator, void *address) {
    pool_takes_back(pool_of(allocator, true), address);
    tensorflow.async_deallocate(allocator, address);
}

static void end_pool(void *allocator) {
    pthread_mutex_lock(&asking);
    for (struct pool *pool = pools; pool < pools + MAX_POOLS; pool++)
        if (pool->allocator == allocator) pool->destroyed = true;
    pthread_mutex_unlock(&asking);
}

void hook_pool_destruct(void *allocator) {
    end_pool(allocator);
    tensorflow.pool_destruct(allocator);
}

void hook_pool_delete(void *allocator) {
    end_pool(allocator);
    tensorflow.pool_delete(allocator);
}

void pools_forget_parent(void) { asking = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }

void pools_forget(void) {
    for (struct pool *pool = pools; pool < pools + MAX_POOLS; pool++)
        pool->live.now = pool->live.peak = 0;
}

/* The pool's own count includes its workspace, which may come or go while the pool is asked. So
 * that count is used only where the ledger's lacks the blocks that are older than the ledger. */
static void read_workspace(struct pool *pool, struct pool_reading *reading) {
    if (!reading->device || !pool->workspace.was_requested) return;
    int64_t now;
    gauge_read(&pool->workspace.bytes, &now, &reading->peak_workspace_bytes);
    bool is_useful = ledger_came_late && reading->in_use > now;
    reading->in_use = is_useful ? reading->in_use - now : 0;
}

int tfleak_read_pools(struct pool_reading *out, bool ask_pools) {
    int count = 0;
    pthread_mutex_lock(&asking);
    for (struct pool *pool = pools; pool < pools + MAX_POOLS && pool->named; pool++) {
        if (pool->destroyed) continue;
        struct pool_reading *reading = &out[count++];
        *reading = (struct pool_reading){.device = pool->memory - HOST_POOL};
        bool seen_whole = !reading->device && pool->heap_bytes && !ledger_came_late;
        if (ask_pools && !seen_whole) ask_pool(pool, reading);
        read_workspace(pool, reading);
        gauge_read(&pool->live, &reading->live_bytes, &reading->peak_bytes);
        reading->heap_bytes = pool->heap_bytes;
        memcpy(reading->name, pool->name, KIND_SIZE);
    }
    pthread_mutex_unlock(&asking);
    return count;
}

/* A pool's regions are reserved whole, and take memory only where they have been touched. */
int64_t tfleak_pools_resident(void) {
    int64_t resident = 0;
    for (struct pool *pool = pools; pool < pools + MAX_POOLS && pool->named; pool++) {
        if (pool->memory != HOST_POOL || pool->destroyed) continue;
        for (struct region *region = pool->regions; region < pool->regions + MAX_REGIONS;
             region++)
            resident += resident_between(region->start, region->end);
    }
    return resident;
}

int64_t tfleak_heap_bytes(void) {
    int64_t bytes = tfleak_line_bytes() + bytes_beside_lines();
    for (struct pool *pool = pools; pool < pools + MAX_POOLS && pool->named; pool++)
        bytes += pool->heap_bytes - (pool->memory == HOST_POOL ? pool->live.now : 0);
    return bytes;
}
