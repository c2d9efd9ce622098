/* Reads the running thread's own Python frames. It runs no Python, allocates nothing and needs
 * no GIL, because a thread's frames cannot change while that thread is in here. */
#ifndef TFLEAK_PYTHON_FRAMES_H
#define TFLEAK_PYTHON_FRAMES_H

#include "holders.h"

/* These are byte offsets, which differ by Python version. `Layout` in ledger/layouts.py mirrors
 * this, and links the sources. */
struct python_layout {
    int64_t thread_frame; /* in the thread state */
    int64_t cframe_frame; /* in what that points to; -1 where it points to the frame itself */
    int64_t frame_back, frame_code, frame_position;
    int64_t position_unit; /* bytes for each unit of the position; 0 where it is a pointer */
    int64_t code_instructions, code_filename;
    int64_t ascii_text, unicode_text; /* in a str */
};

/* These are the characters of a Python str, each of `width` bytes. */
struct text {
    const void *data;
    size_t length, width;
};

/* Returns this thread's innermost frame. That is NULL on a thread with no Python, and whenever
 * frames are not being read. */
const void *python_frame(void);
/* Does the same in less time, for a thread that holds the GIL. */
const void *python_frame_under_gil(void);
/* Does the same, given the running thread's own PyThreadState. */
const void *python_frame_of(const void *thread);
int python_line(const void *code, int position);

/* The functions below are inline, because they run for every frame of every recorded block. */
extern struct python_layout python_layout;
extern const void *python_code_type;

/* These are offsets and bits in PyObject and PyASCIIObject.
 * https://github.com/python/cpython/blob/v3.12.0/Include/cpython/unicodeobject.h */
enum { OBJECT_TYPE = 8, STR_LENGTH = 16, STR_STATE = 32, STR_COMPACT = 1 << 5, STR_ASCII = 1 << 6 };
/* From 3.14 a frame's references have tags in their low bits. */
enum { REFERENCE_TAGS = 3 };

static inline const void *pointer_at(const void *object, int64_t offset) {
    return *(const void *const *)((const char *)object + offset);
}

static inline const void *python_caller(const void *frame) {
    return pointer_at(frame, python_layout.frame_back);
}

/* Returns a frame's code object, or NULL for one of the interpreter's own frames. */
static inline const void *python_code(const void *frame) {
    uintptr_t code =
        (uintptr_t)pointer_at(frame, python_layout.frame_code) & ~(uintptr_t)REFERENCE_TAGS;
    return code && pointer_at((void *)code, OBJECT_TYPE) == python_code_type ? (void *)code : NULL;
}

static inline int python_position(const void *frame, const void *code) {
    if (python_layout.position_unit)
        return *(const int *)((const char *)frame + python_layout.frame_position) *
               (int)python_layout.position_unit;
    const char *first = (const char *)code + python_layout.code_instructions;
    return (int)((const char *)pointer_at(frame, python_layout.frame_position) - first);
}

static inline struct text python_text(const char *name) {
    unsigned state = name ? (uint8_t)name[STR_STATE] : 0;
    if (!(state & STR_COMPACT)) return (struct text){"<>", 2, 1}; /* a subclass of str */
    return (struct text){
        name + (state & STR_ASCII ? python_layout.ascii_text : python_layout.unicode_text),
        (size_t)pointer_at(name, STR_LENGTH), state >> 2 & 7};
}

static inline struct text python_filename(const void *code) {
    return python_text(pointer_at(code, python_layout.code_filename));
}

/* `co_name` follows `co_filename` in every version.
 * https://github.com/python/cpython/blob/v3.12.0/Include/cpython/code.h */
static inline struct text python_function_name(const void *code) {
    return python_text(pointer_at(code, python_layout.code_filename + (int64_t)sizeof(void *)));
}

/* Starts reading frames. Returns the line that the caller's caller is on, for the loader to
 * check, or -1. */
EXPORT int tfleak_start_reading_frames(const struct python_layout *layout);
/* Call this before the interpreter shuts down, which frees the frames of threads that are still
 * running. */
EXPORT void tfleak_stop_reading_frames(void);

#endif
