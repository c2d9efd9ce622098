/* Sees the process's own allocations: malloc and its family, mmap, and Python's allocator of small
 * objects. */
#ifndef TFLEAK_HEAP_H
#define TFLEAK_HEAP_H

#include "context.h"

/* Set by a hook that records the allocation itself, so that it is counted once. */
extern THREAD_LOCAL bool heap_muted;

bool heap_is_watched(void);
void heap_hook_new_libraries(void);
/* Until the next tfleak_watch_heap. */
void heap_rest(void);

/* In place of LD_PRELOAD: points every library's calls to malloc and its family at the ledger. */
EXPORT void tfleak_interpose(void);
/* Until this is called, as in a child that is not Python, every call only passes through.
 * Returns false if the ledger is neither preloaded nor interposed. */
EXPORT bool tfleak_watch_heap(void);
/* An address inside the library that really serves malloc. */
EXPORT void *tfleak_real_allocator(void);

#endif
