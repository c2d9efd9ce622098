/* Provides a thread-safe hash table of bounded size, from addresses to 64-bit values. A counting
 * filter answers most look-ups of absent keys without a lock. */
#ifndef TFLEAK_HASH_TABLE_H
#define TFLEAK_HASH_TABLE_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The other TLS models may call malloc on a thread's first access. */
#define THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))

enum { TABLE_SHARD_BITS = 6, TABLE_FILTER_BITS = 20, TABLE_MAX_SHARD_SLOTS = 1 << 18 };

struct slot {
    uintptr_t key;
    uint64_t value;
};

struct shard {
    _Alignas(64) pthread_mutex_t lock;
    struct slot *slots;
    uint32_t capacity, used;
};

/* A zeroed struct is an empty table. Its memory comes straight from the kernel, past every hook. */
struct table {
    struct shard shards[1 << TABLE_SHARD_BITS];
    /* `counts` has the number of keys at each index. `filter` has a bit for each count that is not
     * 0, and is small enough to stay in the CPU's cache. */
    _Atomic uint8_t filter[(1 << TABLE_FILTER_BITS) / 8];
    uint8_t counts[1 << TABLE_FILTER_BITS];
};

/* Returns zeroed memory from the kernel, or NULL. It avoids the hook on mmap, which would take a
 * lock under the caller's. */
void *unhooked_pages(size_t size);

static inline uint64_t table_hash(uintptr_t key) { return key * UINT64_C(0x9E3779B97F4A7C15); }

/* This is deliberately no hash, so that neighbouring blocks share a cache line of the filter, as
 * they do of the heap. */
static inline size_t table_filter_index(uintptr_t key) {
    return (key >> 4 ^ key >> (4 + TABLE_FILTER_BITS)) & ((1 << TABLE_FILTER_BITS) - 1);
}

/* Returns false only if the key is certainly absent. It takes no lock, and is all that most
 * frees pay for. */
static inline bool table_may_hold(struct table *table, uintptr_t key) {
    size_t index = table_filter_index(key);
    return atomic_load_explicit(&table->filter[index / 8], memory_order_relaxed) >> index % 8 & 1;
}

/* Locks the key's shard and returns a pointer to its value. With `create`, an absent key is
 * added with the value 0. Returns NULL if the key is absent or the table is full. Otherwise the
 * caller must call table_unlock. */
uint64_t *table_lock(struct table *table, uintptr_t key, bool create);
void table_unlock(struct table *table, uintptr_t key);

/* These two return 0 for an absent key. table_take also removes the key. */
uint64_t table_get(struct table *table, uintptr_t key);
uint64_t table_take(struct table *table, uintptr_t key);

/* `visit` runs under a shard's lock, so it must not allocate. */
void table_for_each(struct table *table, void (*visit)(struct slot, void *), void *state);
/* Does the same, and then removes every key and frees the table's memory. `visit` may be NULL. */
void table_clear(struct table *table, void (*visit)(struct slot, void *), void *state);

/* Every table is locked around a fork, so that the child inherits no lock from a thread that it
 * does not have. fork itself may allocate meanwhile, so on the forking thread every table seems
 * both empty and full. */
extern THREAD_LOCAL bool thread_is_forking;
void table_lock_all(struct table *table);
void table_unlock_all(struct table *table);

#endif
