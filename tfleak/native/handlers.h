/* Counts the calls of handlers. A handler is a function of the user's that is called by a
 * library other than TensorFlow, such as a web server.
 *
 * Nothing is hooked for this. A thread that allocates is running, so its own frames can be read
 * then. A call has begun when the stack has a handler's frame that it lacked at the last scan. */
#ifndef TFLEAK_HANDLERS_H
#define TFLEAK_HANDLERS_H

#include "holders.h"

enum { MAX_HANDLERS = 256, CALLERS_SIZE = 1024 };

/* These are byte offsets, which differ by Python version. `HandlerLayout` in ledger/layouts.py
 * mirrors this, and links the sources. */
struct handler_layout {
    int64_t code_flags;
    int64_t frame_generator; /* in a frame; -1 where the frame is a part of its generator */
    int64_t
        frame_owner; /* in that case, a byte that says if the frame has moved into the generator */
    int64_t generator_frame;  /* in a generator: the frame, or else the pointer to it */
    int64_t collector_header; /* before a generator, in its block */
};

/* `HandlerReading` in ledger/handlers.py mirrors this. */
struct handler_reading {
    int64_t file, line;
    int64_t within; /* the handler that was running when a library called this one, or 0 */
    int64_t begun, ended, allocated, kept;
    int64_t last_line; /* the holder for which it last allocated */
    int64_t too_quick; /* its calls cannot be counted cheaply, so its counts are too low */
};

/* These two are tested whenever a Python object is allocated or freed. */
extern _Atomic int handlers_quick_checks_left, handlers_coroutines;
void handlers_quick_check(void);
void handlers_forget_coroutine(const void *block);

static inline void handlers_object_made(void) {
    if (atomic_load_explicit(&handlers_quick_checks_left, memory_order_relaxed) > 0)
        handlers_quick_check();
}

static inline void handlers_object_freed(const void *block) {
    if (atomic_load_explicit(&handlers_coroutines, memory_order_relaxed))
        handlers_forget_coroutine(block);
}

/* Charges the running handler for a block that was recorded for a line. This is also how a
 * handler is first found. */
void handlers_charge(int line, size_t bytes);
/* Turns counting on or off. It may be on only while the ledger sees every Python object freed. */
void handlers_set_counting(bool on);
void handlers_forget_parent(void);

EXPORT void tfleak_set_handler_layout(const struct handler_layout *layout);
/* Writes each handler's reading at its number in `out`, from 1, and returns the highest number.
 * The caller must hold the GIL. */
EXPORT int tfleak_read_handlers(struct handler_reading out[MAX_HANDLERS]);
/* Returns the ends of the paths of the library files that first called a handler, innermost
 * first. */
EXPORT const char *tfleak_callers_of(int handler);
/* Sleeps, and must be called without the GIL. It returns early at each of a handler's first
 * calls, and then ever more rarely, so that the agent can take a sample. */
EXPORT void tfleak_wait_for_wakeup(double seconds);
EXPORT void tfleak_wake_timer(void);
/* Keeps the sleeper from returning by itself for this long from now, so that it need not take the
 * GIL while steps keep coming. One sleep is prolonged to MAX_POSTPONED_SECONDS at most. */
EXPORT void tfleak_postpone_timer(double seconds);

#endif
