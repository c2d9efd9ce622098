/* Tells whether there is still a Python object at an address, for a search that lets the job run
 * and keeps no reference meanwhile. The caller holds the GIL.
 *
 * It works for the objects that the garbage collector tracks, from Python 3.8. Each is linked to
 * two neighbours, and its links are cleared before it is freed. The memory may have been unmapped
 * since, so it is read through the kernel.
 * https://github.com/python/cpython/blob/v3.12.0/Include/internal/pycore_gc.h */
#ifndef TFLEAK_OBJECT_LIVENESS_H
#define TFLEAK_OBJECT_LIVENESS_H

#include <stdbool.h>
#include <stdint.h>

/* An object as it was last seen. The two neighbours only spare two reads, if they are unchanged. */
struct sighting {
    const void *object, *type;
    const void *previous, *next; /* in the collector's list, or NULL */
};

enum { MAX_SIGHTINGS = 64 };

/* Returns a mask with a bit for each sighting at whose address there is a live object of its type.
 * That may be a newer object than the one that was seen. */
uint64_t objects_alive(const struct sighting *sightings, int count);

/* Returns whether the collector tracks a live object. Its type must support collection. */
bool object_is_tracked(const void *object);

#endif
