/* Labels a tensor with its op, shape, Keras layer and purpose, as far as those can be told while
 * it is being allocated. */
#ifndef TFLEAK_TENSOR_LABELS_H
#define TFLEAK_TENSOR_LABELS_H

#include "holders.h"
#include "tf_abi.h"

enum { MAX_RANK = 8, OP_SIZE = 200, NO_SHAPE = -1 };
/* A tensor's purpose mostly comes from a Python function that the agent has marked.
 * ledger/peaks.py mirrors these. */
enum purpose {
    NO_PURPOSE,
    LAYER,
    GRADIENT,
    OPTIMIZER,
    INITIAL_VALUE,
    OPTIMIZER_STATE,
    ELEMENT,
    NOT_A_TENSOR
};

/* `Label` in ledger/peaks.py mirrors this. It must have no padding, because it is hashed word by
 * word. */
struct label {
    int64_t size;
    int32_t holder, device;
    const void *layer;      /* the Keras layer that is being called */
    int16_t layer_is_inner; /* no frame of the user's is running inside that call */
    int16_t shaped_later;   /* it was allocated as bare bytes */
    int32_t purpose;
    int32_t dtype, rank;
    int64_t dimensions[MAX_RANK];
    char op[OP_SIZE];
};

/* These two fill in all but the size, holder and device. */
void label_new_tensor(struct label *label);
void label_element(struct label *label, const struct tensor *tensor);
void label_shape(struct label *label, const struct tensor *shape, int dtype);
/* Copies the name of the op that this thread is running, if it has one, into a zeroed buffer. */
void name_running_op(char op[OP_SIZE]);

void hook_tensor_construct(void *self, void *allocator, int dtype, const void *shape);
void hook_tensor_construct_with(void *self, void *allocator, int dtype, const void *shape,
                                const void *attributes);
/* Returns the AllocationAttributes of the tensor that this thread is constructing, or NULL. */
const void *pending_attributes(void);
/* Hooks Device::Compute, to learn the running op in versions that have no annotation. */
void hook_compute(void *device, void *kernel, void *kernel_context);
void labels_find_annotation(void *framework);

/* Gives a purpose to the tensors that are allocated while `code` runs. `self_at` is the offset
 * of a layer's `self` in the frame. The caller keeps `code` alive. */
EXPORT void tfleak_mark_code(const void *code, int purpose, int self_at, bool self_is_cell);

#endif
