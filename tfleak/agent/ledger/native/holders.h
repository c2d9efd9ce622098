/* The accounts that bytes are charged to: one for each pipeline stage. */
#ifndef TFLEAK_HOLDERS_H
#define TFLEAK_HOLDERS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum { NOBODY = 0, MAX_HOLDERS = 2048, KIND_SIZE = 40 };

/* A level, and the highest that it has been since it was last read. */
struct gauge {
    _Atomic int64_t now, peak;
};

struct holder {
    _Alignas(64) struct gauge bytes;
    struct gauge queued; /* elements taken in and not yet handed on */
    _Atomic int64_t received, received_bytes, received_foreign_bytes;
    _Atomic bool changed;
    struct gauge iterators;
    _Atomic int64_t iterators_made;
    /* Only for a stage that the agent did not name: its type, and the holder that feeds it or,
     * negated, the one that it feeds. */
    char kind[KIND_SIZE];
    int neighbour;
};

/* Mirrored by `Reading` in library.py. */
struct reading {
    int64_t holder, neighbour;
    int64_t bytes, peak_bytes, queued, peak_queued;
    int64_t received, received_bytes, received_foreign_bytes;
    int64_t iterators, peak_iterators, iterators_made;
    char kind[KIND_SIZE];
};

extern struct holder holders[MAX_HOLDERS];

void gauge_add(struct gauge *gauge, int64_t change);
/* Returns whether the peak was above the level, in which case the next reading will differ. */
bool gauge_read(struct gauge *gauge, int64_t *now, int64_t *peak);

void holder_add(int holder, struct gauge *gauge, int64_t change);
int holder_named(const char *name, size_t length);
int holder_unnamed(const char *kind, int neighbour);
void holders_freeze(void);
void holders_thaw(void);

EXPORT int tfleak_open_holder(const char *name);
EXPORT int tfleak_read_holders(struct reading *out);

#endif
