/* Hooks tf.data's iterators, to learn which stage each belongs to and what it passes to which.
 * The hooked class is DatasetBaseIterator:
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/core/framework/dataset.h
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/core/framework/dataset.cc */
#ifndef TFLEAK_ITERATORS_H
#define TFLEAK_ITERATORS_H

#include "holders.h"
#include "tf_abi.h"

void hook_iterator_construct(void *self, const void *params);
void *hook_iterator_initialize(struct result status, void *self, void *iterator_context,
                               const void *parent, const void *prefix);
void *hook_iterator_get_next(struct result status, void *self, void *iterator_context,
                             struct tensor_vector *element, bool *end);
void hook_iterator_destruct(void *self);
/* Hooks MaybeCopySubSlice, with which from_tensor_slices cuts each element.
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/core/data/dataset_utils.h */
void *hook_copy_slice(struct result slice, const struct tensor *whole, int64_t index);
void iterators_reset(void);
void iterators_lock_for_fork(void);
void iterators_unlock_after_fork(void);

/* Hooks GetNext up to TensorFlow 2.1. Those iterators have no names, and their constructors and
 * destructors are inlined, so a stage is known only by its path of types. */

void *hook_legacy_get_next(struct result status, void *self, void *iterator_context,
                           struct tensor_vector *element, bool *end);

#endif
