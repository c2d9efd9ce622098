/* Hooks the process's general allocators: malloc and its family, mmap, and Python's allocator of
 * small objects. */
#ifndef TFLEAK_MALLOC_HOOKS_H
#define TFLEAK_MALLOC_HOOKS_H

#include "thread_context.h"

/* A hook that records an allocation itself sets this, so that the allocation is counted once. */
extern THREAD_LOCAL bool heap_muted;

bool heap_is_watched(void);
void heap_hook_new_libraries(void);
/* Passes every call through, until the next tfleak_watch_heap. */
void heap_stop_watching(void);

/* Points every library's calls to malloc and its family at the ledger, for a process that did
 * not preload it. */
EXPORT void tfleak_interpose(void);
/* Starts recording. Until then, as in a child that is not Python, every call only passes
 * through. Returns false if the ledger is neither preloaded nor interposed. */
EXPORT bool tfleak_watch_heap(void);
/* Returns an address inside the library that really serves malloc. */
EXPORT void *tfleak_real_allocator(void);

#endif
