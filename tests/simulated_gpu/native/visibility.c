/* CUDA_VISIBLE_DEVICES: indices or prefixes of UUIDs, up to the first entry that names no card. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "simulator.h"

static int cards[MAX_CARDS], count;

/* CUDA counts from the fastest card and NVML along the bus, so the two need not agree. */
static int card_with_index(int index) {
    const char *order = getenv("CUDA_DEVICE_ORDER");
    bool by_bus = order && !strcmp(order, "PCI_BUS_ID");
    return getenv("SIMULATED_GPU_FASTEST_LAST") && !by_bus ? card_count() - 1 - index : index;
}

static int card_with_prefix(const char *prefix, size_t length) {
    int found = -1;
    for (int card = 0; card < card_count(); card++) {
        char uuid[UUID_TEXT_SIZE];
        card_uuid_text(card, uuid);
        if (strncmp(uuid, prefix, length)) continue;
        if (found >= 0) return -1;
        found = card;
    }
    return found;
}

static int card_named(const char *entry, size_t length) {
    if (!strncmp(entry, "GPU-", 4)) return card_with_prefix(entry, length);
    char *end;
    long index = strtol(entry, &end, 10);
    bool is_index = length && end == entry + length && index >= 0 && index < card_count();
    return is_index ? card_with_index((int)index) : -1;
}

static bool is_listed(int card) {
    for (int ordinal = 0; ordinal < count; ordinal++)
        if (cards[ordinal] == card) return true;
    return false;
}

static void read_variable(void) {
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    if (!entry) {
        for (; count < card_count(); count++) cards[count] = card_with_index(count);
        return;
    }
    while (*entry) {
        size_t length = strcspn(entry, ",");
        int card = card_named(entry, length);
        if (card < 0 || is_listed(card)) return;
        cards[count++] = card;
        entry += length + (entry[length] == ',');
    }
}

/* The variable is read at the first use, so a job can still set it after importing TensorFlow. */
int visible_count(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_variable);
    return count;
}

int card_of(int ordinal) {
    if (ordinal < 0 || ordinal >= visible_count()) give_up("no such device");
    return cards[ordinal];
}
