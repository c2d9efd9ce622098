/* Finds the buffers in a dataset element. */
#ifndef TFLEAK_ELEMENTS_H
#define TFLEAK_ELEMENTS_H

#include "abi.h"
#include "buffers.h"

struct element_size {
    int64_t bytes;
    int64_t foreign_bytes; /* the part in memory that TensorFlow borrowed, as from NumPy */
};

struct element_size element_hand_over(const struct tensor_vector *element,
                                      struct handover handover);

#endif
