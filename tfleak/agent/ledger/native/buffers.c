#include "buffers.h"

#include <string.h>

#include "table.h"

struct buffer {
    uint64_t bytes : 44, holder : 18, memory : 2;
};
_Static_assert(sizeof(struct buffer) == sizeof(uint64_t), "a buffer is one table value");

static struct table buffers;
static _Atomic int64_t dropped;

static struct buffer unpack(uint64_t value) {
    struct buffer buffer;
    memcpy(&buffer, &value, sizeof buffer);
    return buffer;
}

static void charge(struct buffer buffer, int sign) {
    holder_add(buffer.holder, &holders[buffer.holder].bytes, sign * (int64_t)buffer.bytes);
}

static void replace(uint64_t *entry, struct buffer buffer) {
    charge(unpack(*entry), -1);
    charge(buffer, +1);
    memcpy(entry, &buffer, sizeof buffer);
}

/* The address decides, so that every hook that meets the buffer agrees without shared state. */
static bool sampled(const void *address, size_t size) {
    uint64_t hash = table_hash((uintptr_t)address);
    return (table_hash(hash ^ (hash >> 29)) >> 40) % SAMPLE_BYTES < size;
}

static struct buffer unowned(size_t size, enum memory memory) {
    size_t bytes = memory == HEAP && size < SAMPLE_BYTES ? SAMPLE_BYTES : size;
    return (struct buffer){.bytes = bytes, .holder = NOBODY, .memory = memory};
}

void buffer_allocated(const void *address, size_t size, enum memory memory) {
    if (!address || (memory == HEAP && !sampled(address, size))) return;
    uint64_t *entry = table_lock(&buffers, (uintptr_t)address, true);
    if (!entry) {
        dropped++;
        return;
    }
    replace(entry, unowned(size, memory));
    table_unlock(&buffers, (uintptr_t)address);
}

size_t buffer_freed(const void *address) {
    if (!table_may_hold(&buffers, (uintptr_t)address)) return 0;
    struct buffer buffer = unpack(table_take(&buffers, (uintptr_t)address));
    charge(buffer, -1);
    return buffer.bytes;
}

/* A shared buffer stays where it is, with whoever keeps it longest: the cache, the array behind
 * a slice, the function that captured a constant. The exception is a stage that only passes its
 * own input on, since a parallel stage drops its last reference a moment after it delivers. */
static bool moves(struct buffer buffer, struct handover handover) {
    if (buffer.memory == DEVICE_POOL) return false;
    if (!handover.shared) return true;
    return buffer.holder != NOBODY && buffer.holder == handover.from && !handover.from_keeps &&
           !handover.view;
}

static void move_and_unlock(const void *address, uint64_t *entry, struct handover handover) {
    struct buffer buffer = unpack(*entry);
    if (moves(buffer, handover)) {
        buffer.holder = (unsigned)handover.to;
        replace(entry, buffer);
    }
    table_unlock(&buffers, (uintptr_t)address);
}

bool buffer_hand_over(const void *address, size_t size, struct handover handover) {
    uint64_t *entry = table_lock(&buffers, (uintptr_t)address, false);
    if (entry) move_and_unlock(address, entry, handover);
    return entry || size < SAMPLE_BYTES;
}

void buffer_hand_over_block(const void *address, size_t size, struct handover handover) {
    if (!sampled(address, size)) return;
    uint64_t *entry = table_lock(&buffers, (uintptr_t)address, true);
    if (!entry) {
        dropped++;
        return;
    }
    if (!*entry) replace(entry, unowned(size, HEAP));
    move_and_unlock(address, entry, handover);
}

/* Gives a buffer that has no holder to `holder`. Returns its bytes, or -1 if it is not recorded. */
int64_t tfleak_claim(const void *address, int holder) {
    uint64_t *entry = table_lock(&buffers, (uintptr_t)address, false);
    if (!entry) return -1;
    struct buffer buffer = unpack(*entry);
    if (buffer.holder == NOBODY) {
        buffer.holder = (unsigned)holder;
        replace(entry, buffer);
    }
    table_unlock(&buffers, (uintptr_t)address);
    return (int64_t)buffer.bytes;
}

int64_t tfleak_dropped_buffers(void) { return dropped; }
void buffers_freeze(void) { table_freeze(&buffers); }
void buffers_thaw(void) { table_thaw(&buffers); }
