/* Sees the process's own allocations: malloc and its family when the ledger is preloaded, and
 * Python's allocator of small objects. */
#ifndef TFLEAK_HEAP_H
#define TFLEAK_HEAP_H

#include "context.h"

/* Set by a hook that records the allocation itself, so that it is counted once. */
extern THREAD_LOCAL bool heap_muted;

bool heap_is_watched(void);

/* Until this is called, as in a child that is not Python, every call only passes through.
 * Returns false if the ledger was not preloaded. */
EXPORT bool tfleak_watch_heap(void);
/* An address inside the library that really serves malloc. */
EXPORT void *tfleak_real_allocator(void);

#endif
