/* Tracks the memory that the job maps for itself, and charges holders for its resident pages.
 * Files on disk are left out. */
#ifndef TFLEAK_MAPPINGS_H
#define TFLEAK_MAPPINGS_H

#include "holders.h"

/* `Shared` in ledger/library.py mirrors this. */
struct shared_totals {
    int64_t mapped;   /* of the holders' bytes, those in shared mappings */
    int64_t detached; /* those in segments that were closed and never unlinked */
};

/* Call this after a successful mmap. `caller` is an address in the library that asked. */
void mapping_created(void *start, size_t size, int flags, int protection, int descriptor,
                     const void *caller);
/* Call this after an mprotect that has made the range accessible. Until then a reservation is
 * not scanned, because CUDA's driver reserves hundreds of GiB, which would take mincore a tenth
 * of a second. */
void mapping_made_accessible(void *start, size_t size);
/* Call this before munmap, because once the range is free another thread may be given it. */
void mapping_removed(void *start, size_t size);
/* Calls `remap`, and moves the record with the pages. */
void *mapping_moved(void *(*remap)(void *, size_t, size_t, int, ...), void *start, size_t size,
                    size_t new_size, int flags, void *wanted);
/* Does what tfleak_block_at does, for the mapping that starts here. */
uint64_t mapping_at(const void *start);
int64_t resident_between(uintptr_t start, uintptr_t end);

void mappings_reset(void);
void mappings_lock_for_fork(void);
void mappings_unlock_after_fork(bool in_child);

/* Asks the kernel about the mappings that may have changed, and brings their holders up to date. */
EXPORT void tfleak_update_mappings(struct shared_totals *totals);

#endif
