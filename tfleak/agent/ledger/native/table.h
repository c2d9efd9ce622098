/* A thread-safe, bounded map from addresses to 64-bit values. */
#ifndef TFLEAK_TABLE_H
#define TFLEAK_TABLE_H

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

/* All zeroes is an empty table. Its memory comes straight from the kernel, past every hook. */
struct table {
    struct shard shards[1 << TABLE_SHARD_BITS];
    _Atomic uint8_t filter[1 << TABLE_FILTER_BITS];
};

/* Zeroed memory from the kernel, or NULL. A hook on mmap would take a lock under the caller's. */
void *unhooked_pages(size_t size);

static inline uint64_t table_hash(uintptr_t key) { return key * UINT64_C(0x9E3779B97F4A7C15); }

/* Not a hash: neighbouring blocks share a cache line of the filter, as they do of the heap. */
static inline size_t table_filter_index(uintptr_t key) {
    return (key >> 4 ^ key >> (4 + TABLE_FILTER_BITS)) & ((1 << TABLE_FILTER_BITS) - 1);
}

/* False means absent for certain. Takes no lock: this is all that most frees pay. */
static inline bool table_may_hold(struct table *table, uintptr_t key) {
    return atomic_load_explicit(&table->filter[table_filter_index(key)], memory_order_relaxed) != 0;
}

/* Lock the key's shard and return its value, made as 0 if `create`. After a result other than
 * NULL (absent, or the table is full), call table_unlock. */
uint64_t *table_lock(struct table *table, uintptr_t key, bool create);
void table_unlock(struct table *table, uintptr_t key);

/* These two return 0 for an absent key. */
uint64_t table_get(struct table *table, uintptr_t key);
uint64_t table_take(struct table *table, uintptr_t key);

/* `visit` runs under a shard's lock, so it must not allocate. */
void table_each(struct table *table, void (*visit)(struct slot, void *), void *state);
/* The same, and then each key is gone and its memory given back. `visit` may be NULL. */
void table_clear(struct table *table, void (*visit)(struct slot, void *), void *state);

/* Around fork, so that the child inherits no lock from a thread that it does not have.
 * fork itself may allocate meanwhile, so on that thread every table seems empty and full. */
extern THREAD_LOCAL bool table_frozen_here;
void table_freeze(struct table *table);
void table_thaw(struct table *table);

#endif
