/* Two things that the agent cannot do in Python without the job seeing it. */
#ifndef TFLEAK_INTERPRETER_H
#define TFLEAK_INTERPRETER_H

#include "holders.h"

/* While it is on, no other thread can take the GIL from this one, though this one can still give it
 * up. Returns false where that cannot be done. */
EXPORT bool tfleak_keep_gil(bool on);
/* Nor will they take it when this one does give it up, as TensorFlow does to read a tensor's shape,
 * unless that lasts. Call it once `tfleak_keep_gil` has returned to Python. It ends with that. */
EXPORT void tfleak_reserve_gil(void);
void interpreter_forget_parent(void);

/* A new built-in function that calls this Python function, unseen by the job's debugger, tracer or
 * profiler. */
EXPORT void *tfleak_unseen(void *function);

#endif
