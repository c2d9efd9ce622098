#include "holders.h"

#include <string.h>

#include "table.h"

struct holder holders[MAX_HOLDERS];
static _Atomic int last_holder;
static struct table by_name;

void gauge_add(struct gauge *gauge, int64_t change) {
    int64_t now = atomic_fetch_add_explicit(&gauge->now, change, memory_order_relaxed) + change;
    int64_t peak = atomic_load_explicit(&gauge->peak, memory_order_relaxed);
    while (now > peak && !atomic_compare_exchange_weak(&gauge->peak, &peak, now)) {}
}

bool gauge_read(struct gauge *gauge, int64_t *now, int64_t *peak) {
    *now = gauge->now;
    *peak = atomic_exchange(&gauge->peak, *now);
    if (*peak < *now) *peak = *now;
    return *peak > *now;
}

void holder_add(int holder, struct gauge *gauge, int64_t change) {
    if (holder == NOBODY) return;
    gauge_add(gauge, change);
    atomic_store_explicit(&holders[holder].changed, true, memory_order_release);
}

static uintptr_t fingerprint(const char *text, size_t length, uint64_t salt) {
    uint64_t hash = UINT64_C(0xCBF29CE484222325) + salt;
    for (size_t i = 0; i < length; i++) hash = (hash ^ (uint8_t)text[i]) * UINT64_C(0x100000001B3);
    return hash ? hash : 1;
}

static int open_holder(uintptr_t key, const char *kind, int neighbour) {
    uint64_t *entry = table_lock(&by_name, key, true);
    if (!entry) return NOBODY;
    if (!*entry) {
        int last = last_holder;
        while (last + 1 < MAX_HOLDERS &&
               !atomic_compare_exchange_weak(&last_holder, &last, last + 1)) {}
        if (last + 1 < MAX_HOLDERS) {
            *entry = (uint64_t)last + 1;
            memcpy(holders[*entry].kind, kind, strnlen(kind, KIND_SIZE - 1));
            holders[*entry].neighbour = neighbour;
        }
    }
    int holder = (int)*entry;
    table_unlock(&by_name, key);
    return holder;
}

int holder_named(const char *name, size_t length) {
    return (int)table_get(&by_name, fingerprint(name, length, 0));
}

int holder_unnamed(const char *kind, int neighbour) {
    return open_holder(fingerprint(kind, strlen(kind), (uint64_t)neighbour << 32), kind, neighbour);
}

int tfleak_open_holder(const char *name) {
    return open_holder(fingerprint(name, strlen(name), 0), "", NOBODY);
}

/* Writes the holders that changed since the last call, and returns how many. */
int tfleak_read_holders(struct reading *out) {
    int count = 0;
    for (int index = 1; index <= last_holder; index++) {
        struct holder *holder = &holders[index];
        if (!atomic_exchange(&holder->changed, false)) continue;
        struct reading *reading = &out[count++];
        reading->holder = index;
        reading->neighbour = holder->neighbour;
        memcpy(reading->kind, holder->kind, KIND_SIZE);
        bool fell = gauge_read(&holder->bytes, &reading->bytes, &reading->peak_bytes);
        fell |= gauge_read(&holder->queued, &reading->queued, &reading->peak_queued);
        fell |= gauge_read(&holder->iterators, &reading->iterators, &reading->peak_iterators);
        if (fell) holder->changed = true;
        reading->received = holder->received;
        reading->received_bytes = holder->received_bytes;
        reading->received_foreign_bytes = holder->received_foreign_bytes;
        reading->iterators_made = holder->iterators_made;
    }
    return count;
}

void holders_freeze(void) { table_freeze(&by_name); }
void holders_thaw(void) { table_thaw(&by_name); }
