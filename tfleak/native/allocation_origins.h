/* Remembers the libraries' Python frames under which the largest allocations of a peak were made.
 * A peak can be over long before the next sample, so they are copied as the block is allocated. */
#ifndef TFLEAK_ALLOCATION_ORIGINS_H
#define TFLEAK_ALLOCATION_ORIGINS_H

#include "tensor_labels.h"

/* Copying the frames takes far less time than writing to this many bytes does. */
enum { LEAST_WITH_ORIGIN = 1 << 20 };
enum { ORIGIN_DEPTH = 48, ORIGIN_FILE_SIZE = 240, ORIGIN_FUNCTION_SIZE = 60 };

/* ledger/peaks.py mirrors these two. Their text is in code points, and ends with a 0. */
struct origin_frame {
    int32_t line;
    uint32_t file[ORIGIN_FILE_SIZE], function[ORIGIN_FUNCTION_SIZE];
};

struct origin {
    struct label label;
    int64_t depth;
    struct origin_frame frames[ORIGIN_DEPTH]; /* innermost first, up to the user's line */
};

/* Copies the frames from this one of the running thread's out to the user's nearest line. */
void origin_copy_frames(const void *frame, struct origin *origin);
/* Notes this thread's frames for an allocation that has raised the peak. Of a holder's blocks that
 * are not tensors, only the largest is remembered. */
void origin_note(const struct label *label);
void origins_reset(void);

/* Returns the origin of a peak's part, or NULL. The result is valid until the next call. */
EXPORT const struct origin *tfleak_origin_of(const struct label *label);

#endif
