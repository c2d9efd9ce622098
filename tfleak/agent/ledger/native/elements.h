/* Finds the buffers in a dataset element, and passes them from holder to holder. */
#ifndef TFLEAK_ELEMENTS_H
#define TFLEAK_ELEMENTS_H

#include "abi.h"
#include "buffers.h"

/* `to` is NOBODY when the element leaves the pipeline. */
void element_deliver(const struct tensor_vector *element, int from, int to, bool from_keeps);
/* Gives a source the tensor that it slices. */
void element_claim(const struct tensor *tensor, int holder);

static inline bool stage_only_stores(const char *kind) {
    return strstr(kind, "Shuffle") || strstr(kind, "Cache") || strstr(kind, "Window") ||
           strstr(kind, "Prefetch") || strstr(kind, "Batch");
}

/* The elements that have left the last stage of any pipeline. */
EXPORT int64_t tfleak_elements_drawn(void);

#endif
