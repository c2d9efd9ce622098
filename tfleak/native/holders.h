/* Keeps the account of each holder. A holder is what bytes are charged to: a pipeline stage, or
 * a line of the user's code with its callers. */
#ifndef TFLEAK_HOLDERS_H
#define TFLEAK_HOLDERS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

/* Stages are numbered up from POOL_BOOKKEEPING, and lines up from MAX_STAGES. */
enum { NO_HOLDER = 0, IMPORTS = 1, POOL_BOOKKEEPING = 2, MAX_STAGES = 2048, MAX_HOLDERS = 8192 };
/* These two take the bytes of the stages and lines for which no number is left. */
enum { OTHER_STAGES = POOL_BOOKKEEPING + 1, OTHER_LINES = MAX_STAGES };
enum { KIND_SIZE = 40, PATH_DEPTH = 4, MAX_DEVICES = 16 };
enum key_space { NAME_KEYS, FILE_KEYS, PATH_KEYS, PREFIX_KEYS, RESERVE_KEYS };

/* A gauge has a level, and the highest that the level has been since it was last read. */
struct gauge {
    _Atomic int64_t now, peak;
};

struct place {
    int32_t file, line;
};

/* These are the ways in which a stage keeps the elements that it takes in. */
enum storage { STORES_NOTHING, STORES_IN_ORDER, STORES_GROUPS, STORES_AT_RANDOM, STORES_FOR_GOOD };

/* This counts the views that a stage has kept, and their parents. See views.h. */
struct view_counts {
    _Atomic int64_t pinned, pinned_bytes; /* the parents that it is charged for now */
    _Atomic int64_t used_bytes;           /* of the views that it keeps now */
    /* These are totals since the start. The last counts a parent once for each element. */
    _Atomic int64_t parents, parent_bytes, view_bytes, parent_bytes_by_view;
    _Atomic int maker; /* the stage that sliced the latest parent of at least the mean size */
};

struct holder {
    _Alignas(64) struct gauge bytes;
    _Atomic int64_t overhead; /* a stage's bookkeeping, beside the data of its elements */
    /* One call of the user's can build several datasets, whose peaks need not coincide. The first
     * of them is the leader, and has the sum of their bytes. */
    int leader;
    struct gauge together;
    _Atomic bool changed;
    _Atomic bool only_stores; /* what it allocates for itself is all bookkeeping */
    struct gauge queued;      /* elements taken in and not yet handed on */
    _Atomic int64_t received, received_bytes, received_foreign_bytes;
    _Atomic enum storage storage;
    struct view_counts views;
    struct gauge iterators;
    _Atomic int64_t iterators_made;
    /* These two identify a stage that the agent did not name. `kind` is its type. `neighbour` is
     * the holder that feeds it or, negated, the one that it feeds. */
    char kind[KIND_SIZE];
    int neighbour;
    /* The rest are for a line. `path` is innermost first. `tensor_bytes` is the part of `bytes`
     * that is tensors' data, and `framework_bytes` the part that TensorFlow allocated for
     * anything else. `kernels` counts those that the line added to the eager cache. */
    struct place path[PATH_DEPTH];
    _Atomic int64_t tensor_bytes, framework_bytes, kernels;
    _Atomic int64_t coarse_bytes; /* the part of `bytes` that was sampled with detail off */
    _Atomic int64_t room; /* the bytes of its mappings that are not resident */
    _Atomic int64_t
        detached; /* the part of `bytes` in shared memory that is closed but not unlinked */
    const void *_Atomic reserver; /* an address in the library, if this is a library's own pool */
    _Atomic int64_t device_bytes[MAX_DEVICES]; /* beside `bytes`, which is on the host */
};

/* `Reading` in ledger/library.py mirrors this. */
struct reading {
    int64_t holder, neighbour;
    int64_t bytes, peak_bytes, peak_together, overhead, queued, peak_queued;
    int64_t received, received_bytes, received_foreign_bytes;
    int64_t pinned, pinned_bytes, parents, parent_bytes, view_bytes, parent_bytes_by_view;
    int64_t used_bytes, view_maker;
    int64_t iterators, peak_iterators, iterators_made;
    int64_t tensor_bytes, framework_bytes, coarse_bytes, kernels, room, detached, reserver;
    int64_t on_devices, device_bytes[MAX_DEVICES];
    char kind[KIND_SIZE];
    struct place path[PATH_DEPTH];
};

extern struct holder holders[MAX_HOLDERS];
extern struct table holder_keys;
/* This is set between two blocks of `tfleak.watch()`. Every hook then only passes its call on. */
extern _Atomic bool ledger_idle;
/* This is set if the ledger was loaded into a running process, whose pools and iterators may be
 * older than it. */
extern _Atomic bool ledger_loaded_late;

static inline bool ledger_is_idle(void) {
    return atomic_load_explicit(&ledger_idle, memory_order_relaxed);
}

static inline bool is_stage(int holder) { return holder > POOL_BOOKKEEPING && holder < MAX_STAGES; }

static inline bool is_line(int holder) { return holder >= MAX_STAGES; }

static inline bool starts_with(const char *text, const char *start) {
    return !strncmp(text, start, strlen(start));
}

/* Returns a hash (FNV-1a) that is never 0, for use as a table's key. */
uintptr_t fingerprint(const void *data, size_t size, uint64_t salt);
/* Increments *last and returns it, or returns 0 once the numbers have reached `limit`. */
int take_number(_Atomic int *last, int limit);

/* Returns the new level. */
int64_t gauge_add(struct gauge *gauge, int64_t change);
/* Reads a gauge and resets its peak. Returns whether the peak was above the level, in which case
 * the next reading will differ. */
bool gauge_read(struct gauge *gauge, int64_t *now, int64_t *peak);

void holder_add(int holder, struct gauge *gauge, int64_t change);
void holder_changed(int holder);
int holder_find_by_name(const char *name, size_t length);
/* These three return the holder with this identity, which they create if need be. */
int holder_for_unnamed_stage(const char *kind, int neighbour);
int holder_for_path(const struct place path[PATH_DEPTH]);
int holder_for_reservation(const void *caller);
void holders_reset(void);
int64_t non_line_bytes(void);

/* Creates the holder for the datasets of this name. Returns NO_HOLDER if there is no room. */
EXPORT int tfleak_open_holder(const char *name, int leader);
/* Returns a line's path, even if the line has not been in a reading yet. */
EXPORT const struct place *tfleak_path_of(int holder);
EXPORT int64_t tfleak_line_bytes(void);
/* Makes the next reading include every line. */
EXPORT void tfleak_mark_lines_changed(void);
/* Writes up to `room` of the holders that changed since the last call, and returns how many. */
EXPORT int tfleak_read_holders(struct reading *out, int room);

#endif
