/* Handles for objects that have no state. Each is unique, and knows its device. */
#include <stdatomic.h>

#include "simulator.h"

enum { ALIGNMENT = 16, FIRST = 1024 }; /* CUDA gives small values a meaning, as default streams */

void *new_handle(void) {
    static atomic_uintptr_t next = FIRST;
    return (void *)((next++ * MAX_CARDS + current_ordinal()) * ALIGNMENT);
}

int ordinal_of_handle(const void *handle) {
    uintptr_t number = (uintptr_t)handle / ALIGNMENT;
    return number < FIRST ? current_ordinal() : (int)(number % MAX_CARDS);
}
