/* Finds the blocks of memory in a dataset element, and moves them from holder to holder. */
#ifndef TFLEAK_ELEMENTS_H
#define TFLEAK_ELEMENTS_H

#include "block_table.h"
#include "tf_abi.h"

/* Moves an element's blocks to the stage that asked for it. `to` is NO_HOLDER when the element
 * leaves the pipeline. */
void element_deliver(const struct tensor_vector *element, int from, int to, bool from_cache,
                     bool from_map);
/* Applies a transfer to the blocks of one tensor, however many references it has. Returns the
 * tensor's bytes. */
int64_t element_transfer(const struct tensor *tensor, struct transfer transfer);
/* Returns the bytes of a tensor, with the text of its strings. */
int64_t element_bytes(const struct tensor *tensor);
/* Charges a source stage for the tensor that it slices. */
void element_claim(const struct tensor *tensor, int holder);

/* Returns whether this kind of stage computes nothing, so that all it allocates is overhead. */
static inline bool stage_only_stores(const char *kind) {
    return strstr(kind, "Shuffle") || strstr(kind, "Cache") || strstr(kind, "Window") ||
           strstr(kind, "Prefetch") || strstr(kind, "Batch");
}

/* Returns how many elements have left the last stage of any pipeline. */
EXPORT int64_t tfleak_elements_drawn(void);

#endif
