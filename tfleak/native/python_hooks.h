/* Does two things that the agent cannot do in Python without the job seeing it: keeping the GIL,
 * and hiding from tracers.
 *
 * The GIL is kept by hooking the interpreter's calls to pthreads. See take_gil and drop_gil:
 * https://github.com/python/cpython/blob/v3.12.0/Python/ceval_gil.c */
#ifndef TFLEAK_PYTHON_HOOKS_H
#define TFLEAK_PYTHON_HOOKS_H

#include "holders.h"

/* While this is on, no other thread can take the GIL from the calling one, which can still give
 * it up. Returns false where that cannot be done. */
EXPORT bool tfleak_keep_gil(bool on);
/* Also keeps other threads waiting, for a short time, when the calling thread does give up the
 * GIL, as TensorFlow does to read a tensor's shape. Call it after `tfleak_keep_gil` has returned
 * to Python. The next call of that function ends it. */
EXPORT void tfleak_reserve_gil(void);
void gil_forget_parent(void);

/* Returns a new built-in function that calls this Python function without the job's debugger,
 * tracer or profiler seeing it. With `may_defer`, the function is a listener, which may ask for
 * repeats of a call to be logged instead (see deferred_calls.h). */
EXPORT void *tfleak_hide_from_tracers(void *function, bool may_defer);

#endif
