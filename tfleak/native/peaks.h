/* Records what was live at the peak of the host, and of each device. It counts tensors, and
 * other blocks only if they are large. */
#ifndef TFLEAK_PEAKS_H
#define TFLEAK_PEAKS_H

#include "tensor_labels.h"

enum { MAX_PARTS = 8192 };
/* This holder is charged for what a pool hands out beyond the request. */
enum { ROUNDING_HOLDER = POOL_BOOKKEEPING };

/* A part is the tensors that have one label. If the label's size is 0, it is all of a holder's
 * unlabelled tensors, or all its other blocks. */
struct part {
    int64_t bytes;
    struct label label;
};

/* This lists what was live at one moment. `bytes` includes the parts for which there was no
 * room. `Moment` in ledger/peaks.py mirrors it. */
struct moment {
    int64_t bytes, count;
    struct part parts[MAX_PARTS];
};

/* Devices are counted from 1, and 0 is the host. */
void peak_add(int device, int holder, int64_t change);
void peak_add_block(int holder, int64_t change);
/* These two return false if they have counted nothing, and the caller must then use `peak_add`. */
bool peak_add_labelled(const void *address, const struct label *label);
bool peak_take_labelled(const void *address);

void hook_tensor_adopt(void *self, int dtype, const void *shape, struct tensor_buffer *buffer);

void peak_read_now(int device, struct moment *out);
void peaks_reset(void);
void peaks_lock_for_fork(void);
void peaks_unlock_after_fork(void);

EXPORT int64_t tfleak_peak_bytes(int device);
/* Lowers the peak from `from` to `to`, unless it has risen meanwhile. The next moment above `to`
 * then becomes the peak. */
EXPORT void tfleak_lower_peak(int device, int64_t from, int64_t to);
/* Returns the highest level since the last call. */
EXPORT int64_t tfleak_recent_peak_bytes(int device);
/* Returns what was live at the peak. The result is valid until the next call. */
EXPORT const struct moment *tfleak_peak(int device);

#endif
