/* Reads the running thread's own Python frames. It runs no Python, allocates nothing and needs no
 * GIL: a thread's frames cannot change while that thread is in here. */
#ifndef TFLEAK_PYTHON_H
#define TFLEAK_PYTHON_H

#include "holders.h"

/* Byte offsets, which differ by version. Mirrored by `Layout` in layouts.py. */
struct python_layout {
    int64_t thread_frame; /* in the thread state */
    int64_t cframe_frame; /* in what that points to; -1 where it points to the frame itself */
    int64_t frame_back, frame_code, frame_position;
    int64_t position_unit; /* bytes for each unit of the position; 0 where it is a pointer */
    int64_t code_instructions, code_filename;
    int64_t ascii_text, unicode_text; /* in a str */
};

struct text {
    const void *data;
    size_t length, width;
};

/* NULL on a thread with no Python, and whenever frames are not being read. */
const void *python_frame(void);
const void *python_caller(const void *frame);
/* NULL for one of the interpreter's own frames. */
const void *python_code(const void *frame);
int python_position(const void *frame, const void *code);
int python_line(const void *code, int position);
struct text python_filename(const void *code);

/* Returns the line that the caller's caller is on, for the loader to check, or -1. */
EXPORT int tfleak_read_frames(const struct python_layout *layout);
/* Before the interpreter shuts down: it frees the frames of threads that are still running. */
EXPORT void tfleak_stop_reading_frames(void);

#endif
