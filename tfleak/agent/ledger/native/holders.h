/* The accounts that bytes are charged to: one for each pipeline stage and each line. */
#ifndef TFLEAK_HOLDERS_H
#define TFLEAK_HOLDERS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

/* Stages are numbered up from POOL_BOOKKEEPING, and lines up from MAX_STAGES. */
enum { NOBODY = 0, IMPORTS = 1, POOL_BOOKKEEPING = 2, MAX_STAGES = 2048, MAX_HOLDERS = 8192 };
/* The first of each takes all for which there is no number left. */
enum { OTHER_STAGES = POOL_BOOKKEEPING + 1, OTHER_LINES = MAX_STAGES };
enum { KIND_SIZE = 40, PATH_DEPTH = 4, MAX_DEVICES = 16 };
enum key_space { NAME_KEYS, FILE_KEYS, PATH_KEYS, PREFIX_KEYS, RESERVE_KEYS };

/* A level, and the highest that it has been since it was last read. */
struct gauge {
    _Atomic int64_t now, peak;
};

struct place {
    int32_t file, line;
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
    struct gauge iterators;
    _Atomic int64_t iterators_made;
    /* For a stage that the agent did not name: its type, and the holder that feeds it or,
     * negated, the one that it feeds. */
    char kind[KIND_SIZE];
    int neighbour;
    /* For a line: its path, innermost first; the parts of `bytes` that are tensors' data, and that
     * TensorFlow allocated for anything else; and the kernels that it added to the eager cache. */
    struct place path[PATH_DEPTH];
    _Atomic int64_t tensor_bytes, framework_bytes, kernels;
    _Atomic int64_t room;     /* in its mappings, and not resident */
    _Atomic int64_t detached; /* of `bytes`: in segments that it has closed and not unlinked */
    const void *_Atomic reserver; /* for a library's own pool, which has no path: an address in it */
    _Atomic int64_t device_bytes[MAX_DEVICES]; /* beside `bytes`, which is on the host */
};

/* Mirrored by `Reading` in library.py. */
struct reading {
    int64_t holder, neighbour;
    int64_t bytes, peak_bytes, peak_together, overhead, queued, peak_queued;
    int64_t received, received_bytes, received_foreign_bytes;
    int64_t iterators, peak_iterators, iterators_made;
    int64_t tensor_bytes, framework_bytes, kernels, room, detached, reserver;
    int64_t on_devices, device_bytes[MAX_DEVICES];
    char kind[KIND_SIZE];
    struct place path[PATH_DEPTH];
};

extern struct holder holders[MAX_HOLDERS];
extern struct table holder_keys;
/* Between two blocks of `tfleak.watch()`, every hook only passes its call on. */
extern _Atomic bool ledger_rests;
/* It was loaded into a running process, so some pools and iterators are older than it. */
extern _Atomic bool ledger_came_late;

static inline bool resting(void) {
    return atomic_load_explicit(&ledger_rests, memory_order_relaxed);
}

static inline bool is_stage(int holder) { return holder > POOL_BOOKKEEPING && holder < MAX_STAGES; }

static inline bool is_line(int holder) { return holder >= MAX_STAGES; }

static inline bool starts_with(const char *text, const char *start) {
    return !strncmp(text, start, strlen(start));
}

uintptr_t fingerprint(const void *data, size_t size, uint64_t salt);
/* The next number after *last, or 0 once they have reached `limit`. */
int take_number(_Atomic int *last, int limit);

/* Returns the new level. */
int64_t gauge_add(struct gauge *gauge, int64_t change);
/* Returns whether the peak was above the level, in which case the next reading will differ. */
bool gauge_read(struct gauge *gauge, int64_t *now, int64_t *peak);

void holder_add(int holder, struct gauge *gauge, int64_t change);
void holder_changed(int holder);
int holder_named(const char *name, size_t length);
int holder_unnamed(const char *kind, int neighbour);
int holder_of_path(const struct place path[PATH_DEPTH]);
int holder_of_reserve(const void *caller);
void holders_forget(void);
int64_t bytes_beside_lines(void);

EXPORT int tfleak_open_holder(const char *name, int leader);
/* For a line that may have had nothing to read yet. */
EXPORT const struct place *tfleak_path_of(int holder);
EXPORT int64_t tfleak_line_bytes(void);
/* So that the next reading has every line. */
EXPORT void tfleak_touch_lines(void);
/* Writes up to `room` of the holders that changed since the last call, and returns how many. */
EXPORT int tfleak_read_holders(struct reading *out, int room);

#endif
