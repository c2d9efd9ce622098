/* Keeps track of the stage or line for which each thread is working, which is charged for what
 * the thread allocates. */
#ifndef TFLEAK_THREAD_CONTEXT_H
#define TFLEAK_THREAD_CONTEXT_H

#include "cxx_calls.h"
#include "hash_table.h"
#include "holders.h"

struct context {
    int stage;                 /* the stage at work, or NO_HOLDER */
    bool on_background_thread; /* the thread belongs to the stage, but is outside its GetNext */
    bool starts_source;        /* the stage is a source, and is making its first element */
    const void *outer_frame;   /* the Python frame that was already running when the stage began */
};

extern THREAD_LOCAL struct context context;

/* Makes this thread work for a stage. Returns the previous context, for the caller to restore. */
struct context context_enter(int stage);
static inline void context_restore(const struct context *before) { context = *before; }
/* Returns the context to restore once an element has gone to the stage `downstream`. A thread
 * that was working for no stage must be that stage's own background thread, so what it does next is
 * that stage's work. */
struct context context_after(struct context before, int downstream);

/* Returns the holder to charge for what this thread allocates now. That is the user's line if
 * Python is running, or else the stage at work, or else the user's line that last went to wait
 * for TensorFlow. */
int context_holder(void);
/* Returns what context_holder would if no stage were at work. */
int context_line(void);

/* Writes the innermost stage that each thread is inside, and returns how many it wrote. */
EXPORT int tfleak_stages_at_work(int *out, int room);
void context_forget_parent(void);
void context_reset_line(void);

/* This is std::function<void()>. See `_Function_base` in libstdc++'s bits/std_function.h. */
struct closure {
    void *state[2];
    bool (*manage)(void *to, const void *from, int operation);
    void (*invoke)(const void *state);
};

/* These hook ThreadPool::Schedule, PyEval_SaveThread and EagerContext::AddKernelToCache.
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/third_party/xla/third_party/tsl/tsl/platform/threadpool.h
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/core/common_runtime/eager/context.h */
void hook_schedule(void *pool, struct closure *work);
void *hook_release_gil(void);
void *hook_cache_kernel(struct result kernel, void *a, void *b, void *c, void *d);

#endif
