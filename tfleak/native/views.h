/* Charges the parent of a view to the stage that keeps the view.
 *
 * An aligned slice along a tensor's first axis is a view: it shares the buffer of its parent, and
 * keeps all of that alive. See `SubBuffer` and `MaybeCopySubSlice`.
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/core/framework/tensor.cc
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/core/data/dataset_utils.cc
 *
 * A parent is followed only if it is itself passing through the pipeline. One that belongs to a
 * cache, a source or a constant outlives its views, and stays with its owner. */
#ifndef TFLEAK_VIEWS_H
#define TFLEAK_VIEWS_H

#include "block_table.h"
#include "tf_abi.h"

/* Notes that `source` has begun to slice these tensors, as an input of the flat_map or interleave
 * `outer`, and has made the element `first`. They stay with their holder until the input closes. */
void views_open_input(const struct tensor *begin, const struct tensor *end,
                      const struct tensor_vector *first, int source, int outer);
/* Moves each tensor of an input that is being closed to the stage that keeps its views. */
void views_close_input(const struct tensor *begin, const struct tensor *end);
/* Notes where the views in an element have gone, and moves the parents that should follow. */
void views_deliver(const struct tensor_vector *element, struct transfer transfer, bool from_map);
/* Stops following a parent or a view, given the address of its TensorBuffer. */
void views_forget(const void *buffer);

/* This has the record of each parent and view that is followed. Lock it before `live_blocks`. */
extern struct table view_records;

#endif
