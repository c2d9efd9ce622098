/* Optional workspace on a GPU: cuDNN's scratch space, and the buffers of its autotuning. An op that
 * is refused these falls back to an algorithm that needs none. So they are not part of what a job
 * needs, and are counted apart from its tensors. */
#ifndef TFLEAK_WORKSPACE_H
#define TFLEAK_WORKSPACE_H

#include "abi.h"
#include "holders.h"

enum { MAX_WORKSPACE_BLOCKS = 64 };

/* Of one pool. An op frees its workspace before it returns, so few blocks are live at once. */
struct workspace {
    _Atomic bool was_requested;
    struct gauge bytes;
    struct workspace_block {
        _Atomic(const void *) address;
        size_t size;
    } blocks[MAX_WORKSPACE_BLOCKS];
};

/* `attributes` are the request's AllocationAttributes, or NULL if the allocator is not given them. */
bool request_is_optional(const void *attributes);

/* Returns false if there is no room to record the block, which then counts as a tensor. */
bool workspace_add(struct workspace *workspace, const void *address, size_t size);
/* Returns false if the block is not workspace. */
bool workspace_remove(struct workspace *workspace, const void *address);

/* For TfAllocatorAdapter::Allocate, through which autotuning and XLA reach a pool. */
void *hook_adapter_allocate(struct result result, void *adapter, int device, uint64_t size,
                            bool retry_on_failure, int64_t memory_space);

#endif
