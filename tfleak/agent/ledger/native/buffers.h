/* The live buffers, each with its size and its holder. */
#ifndef TFLEAK_BUFFERS_H
#define TFLEAK_BUFFERS_H

#include "holders.h"

/* A buffer smaller than this is recorded with probability size / SAMPLE_BYTES, and then stands
 * for SAMPLE_BYTES. A 20 MiB holder of tiny elements is off by 1.4% (one standard deviation). */
enum { SAMPLE_BYTES = 4096 };

enum memory { HEAP, HOST_POOL, DEVICE_POOL };

/* How a stage passes a buffer to the stage that asked for it. */
struct handover {
    int from, to;
    bool from_keeps; /* a cache keeps whatever it hands out */
    bool shared;     /* something else refers to the buffer too */
    bool view;       /* the element is only a part of the buffer */
};

void buffer_allocated(const void *address, size_t size, enum memory memory);
/* Returns the bytes that were recorded for it, if any. */
size_t buffer_freed(const void *address);
/* Returns false when the buffer should have been recorded and was not: it is foreign memory. */
bool buffer_hand_over(const void *address, size_t size, struct handover handover);
/* The same for a block from malloc that an element owns; it is recorded on first sight. */
void buffer_hand_over_block(const void *address, size_t size, struct handover handover);
void buffers_freeze(void);
void buffers_thaw(void);

EXPORT int64_t tfleak_claim(const void *address, int holder);
EXPORT int64_t tfleak_dropped_buffers(void);

#endif
