/* Finds the native blocks that Python objects own, by following every word that could be a pointer,
 * as LeakSanitizer does.
 * https://github.com/google/sanitizers/wiki/AddressSanitizerLeakSanitizerDesignDocument
 *
 * The scan is breadth first from all the objects at once, so a block that several of them lead to
 * goes to the nearest. Other threads may free or unmap a block at any moment, so a block is only
 * ever read through the kernel, which returns an error where a load would crash. */
#ifndef TFLEAK_POINTER_SCAN_H
#define TFLEAK_POINTER_SCAN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* This is set if glibc serves malloc, and so each block's size is in the word before it. */
extern _Atomic bool malloc_is_glibc;

struct pointer_scan {
    struct candidate *queue;
    uintptr_t *visited; /* a hash set of addresses */
    uintptr_t *targets; /* the starts of the large blocks that are looked for, in order */
    int32_t queued, visited_count, target_count;
    int process_id;
    int reads;      /* since the clock was last read */
    int new_reads; /* since the goal was last told of them */
    bool has_gaps; /* it ran out of room or time, or cannot tell where small blocks end */
};

enum { NOT_A_TYPE = -1 };

/* What a scan looks for. A block is packed as by tfleak_block_at. */
struct scan_goal {
    bool (*wants)(uint64_t block, void *state);
    /* Gets each wanted block once, with the owner that led to it. Returns false to end the scan. */
    bool (*found)(uint64_t block, int32_t owner, void *state);
    /* Gets a word that may be the type of an object. Returns the size of such an object if only the
     * scan can find its pointers, 0 for any other type, or NOT_A_TYPE. */
    int64_t (*hidden_object_size)(const void *type, void *state);
    /* Gets the work done since its last call, in units of about one cache miss. It may let the job
     * run. Returns false to end the scan. */
    bool (*worked)(int units, void *state);
    void *state;
};

/* Returns false if there is no memory, or the kernel does not let a process read itself. */
bool pointer_scan_open(struct pointer_scan *scan);
void pointer_scan_close(struct pointer_scan *scan);

/* Leaves a block out of the scan, because its keeper is already known. */
void pointer_scan_exclude(struct pointer_scan *scan, uintptr_t address);
/* Queues the words of a live object, from offset `first` up to `end`. Returns false if none of them
 * can be a pointer. */
bool pointer_scan_add_object(struct pointer_scan *scan, const void *object, size_t first,
                             size_t end, int32_t owner);
/* Follows the queued words, and the words in the blocks that they lead to. */
void pointer_scan_run(struct pointer_scan *scan, const struct scan_goal *goal);

#endif
