/* Memory that the job maps for itself, charged by its resident pages. Files on disk are left out. */
#ifndef TFLEAK_MAPPINGS_H
#define TFLEAK_MAPPINGS_H

#include "holders.h"

/* Mirrored by `Shared` in library.py. */
struct shared_totals {
    int64_t mapped;   /* of the holders' bytes, those in shared mappings */
    int64_t detached; /* those in segments that were closed and never unlinked */
};

/* After a successful mmap. `caller` is an address in the library that asked. */
void mapping_made(void *start, size_t size, int flags, int protection, int descriptor,
                  const void *caller);
/* After an mprotect that has made the range accessible. Until then a reservation is not scanned:
 * CUDA's driver reserves hundreds of GiB, which would take mincore a tenth of a second. */
void mapping_opened(void *start, size_t size);
/* Before munmap: once the range is free, another thread may be given it. */
void mapping_gone(void *start, size_t size);
/* Calls `remap`, and moves the record with the pages. */
void *mapping_moved(void *(*remap)(void *, size_t, size_t, int, ...), void *start, size_t size,
                    size_t new_size, int flags, void *wanted);
/* As tfleak_block_at, for the mapping that starts here. */
uint64_t mapping_at(const void *start);
int64_t resident_between(uintptr_t start, uintptr_t end);

void mappings_forget(void);
void mappings_freeze(void);
void mappings_thaw(bool in_child);

/* Asks the kernel about those that may have changed, and brings their holders up to date. */
EXPORT void tfleak_weigh_mappings(struct shared_totals *totals);

#endif
