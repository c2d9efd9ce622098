#include "hash_table.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { FIRST_CAPACITY = 256, SHARDS = 1 << TABLE_SHARD_BITS };

THREAD_LOCAL bool thread_is_forking;

static struct shard *shard_of(struct table *table, uintptr_t key) {
    return &table->shards[table_hash(table_filter_index(key) / 8) >> (64 - TABLE_SHARD_BITS)];
}

static uint32_t home(const struct shard *shard, uintptr_t key) {
    return (uint32_t)(table_hash(key) >> 32) & (shard->capacity - 1);
}

/* Returns the key's slot, or the empty one where it belongs. */
static struct slot *probe(const struct shard *shard, uintptr_t key) {
    uint32_t index = home(shard, key);
    while (shard->slots[index].key && shard->slots[index].key != key)
        index = (index + 1) & (shard->capacity - 1);
    return &shard->slots[index];
}

/* All the keys of one byte of the filter are in one shard, whose lock orders the writes. A full
 * count stays full. */
static void count_in_filter(struct table *table, uintptr_t key, int change) {
    size_t index = table_filter_index(key);
    if (table->counts[index] == UINT8_MAX) return;
    table->counts[index] = (uint8_t)(table->counts[index] + change);
    _Atomic uint8_t *byte = &table->filter[index / 8];
    unsigned bit = 1U << index % 8, bits = atomic_load_explicit(byte, memory_order_relaxed);
    bits = table->counts[index] ? bits | bit : bits & ~bit;
    atomic_store_explicit(byte, (uint8_t)bits, memory_order_relaxed);
}

void *unhooked_pages(size_t size) {
    int saved_errno = errno;
    void *pages = (void *)syscall(SYS_mmap, NULL, size, (long)(PROT_READ | PROT_WRITE),
                                  (long)(MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE), -1L, 0L);
    errno = saved_errno;
    return pages == MAP_FAILED ? NULL : pages;
}

static bool grow(struct shard *shard) {
    struct slot *old = shard->slots;
    uint32_t old_capacity = shard->capacity;
    uint32_t capacity = old_capacity ? old_capacity * 2 : FIRST_CAPACITY;
    if (capacity > TABLE_MAX_SHARD_SLOTS) return false;
    void *slots = unhooked_pages(capacity * sizeof *old);
    if (!slots) return false;
    shard->slots = slots;
    shard->capacity = capacity;
    for (uint32_t i = 0; i < old_capacity; i++)
        if (old[i].key) *probe(shard, old[i].key) = old[i];
    if (old) syscall(SYS_munmap, old, old_capacity * sizeof *old);
    return true;
}

uint64_t *table_lock(struct table *table, uintptr_t key, bool create) {
    if (!key || (!create && !table_may_hold(table, key)) || thread_is_forking) return NULL;
    struct shard *shard = shard_of(table, key);
    pthread_mutex_lock(&shard->lock);
    struct slot *slot = shard->slots ? probe(shard, key) : NULL;
    if (slot && slot->key) return &slot->value;
    if (create && (shard->used < shard->capacity / 4 * 3 || grow(shard))) {
        slot = probe(shard, key);
        *slot = (struct slot){key, 0};
        shard->used++;
        count_in_filter(table, key, +1);
        return &slot->value;
    }
    pthread_mutex_unlock(&shard->lock);
    return NULL;
}

void table_unlock(struct table *table, uintptr_t key) {
    pthread_mutex_unlock(&shard_of(table, key)->lock);
}

uint64_t table_get(struct table *table, uintptr_t key) {
    uint64_t *found = table_lock(table, key, false);
    if (!found) return 0;
    uint64_t value = *found;
    table_unlock(table, key);
    return value;
}

uint64_t table_take(struct table *table, uintptr_t key) {
    uint64_t *found = table_lock(table, key, false);
    if (!found) return 0;
    uint64_t value = *found;
    struct shard *shard = shard_of(table, key);
    uint32_t mask = shard->capacity - 1;
    uint32_t hole = (uint32_t)(probe(shard, key) - shard->slots);
    /* Later entries move up into the hole, so no tombstone lengthens the next search. */
    for (uint32_t i = (hole + 1) & mask; shard->slots[i].key; i = (i + 1) & mask) {
        if (((i - home(shard, shard->slots[i].key)) & mask) >= ((i - hole) & mask)) {
            shard->slots[hole] = shard->slots[i];
            hole = i;
        }
    }
    shard->slots[hole].key = 0;
    shard->used--;
    count_in_filter(table, key, -1);
    table_unlock(table, key);
    return value;
}

void table_for_each(struct table *table, void (*visit)(struct slot, void *), void *state) {
    for (struct shard *shard = table->shards; shard < table->shards + SHARDS; shard++) {
        pthread_mutex_lock(&shard->lock);
        for (uint32_t i = 0; i < shard->capacity; i++)
            if (shard->slots[i].key) visit(shard->slots[i], state);
        pthread_mutex_unlock(&shard->lock);
    }
}

void table_clear(struct table *table, void (*visit)(struct slot, void *), void *state) {
    for (struct shard *shard = table->shards; shard < table->shards + SHARDS; shard++) {
        pthread_mutex_lock(&shard->lock);
        for (struct slot *slot = shard->slots; slot != shard->slots + shard->capacity; slot++) {
            if (slot->key) count_in_filter(table, slot->key, -1);
            if (slot->key && visit) visit(*slot, state);
        }
        if (shard->slots) syscall(SYS_munmap, shard->slots, shard->capacity * sizeof *shard->slots);
        shard->slots = NULL;
        shard->capacity = shard->used = 0;
        pthread_mutex_unlock(&shard->lock);
    }
}

void table_lock_all(struct table *table) {
    for (int i = 0; i < SHARDS; i++) pthread_mutex_lock(&table->shards[i].lock);
}

void table_unlock_all(struct table *table) {
    for (int i = 0; i < SHARDS; i++) pthread_mutex_unlock(&table->shards[i].lock);
}
