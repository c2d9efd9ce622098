#include "workspace.h"

#include "labels.h"
#include "table.h"
#include "unwinding.h"

/* The allocator of cuda_malloc_async takes no attributes, so its caller's wish is noted here. */
static THREAD_LOCAL bool adapter_will_not_retry;

static void restore_adapter(const bool *before) { adapter_will_not_retry = *before; }

void *hook_adapter_allocate(struct result result, void *adapter, int device, uint64_t size,
                            bool retry_on_failure, int64_t memory_space) {
    KEEP_UNTIL_LEAVING(bool, before, adapter_will_not_retry, restore_adapter);
    adapter_will_not_retry = !retry_on_failure;
    return CALL_RETURNING(tensorflow.adapter_allocate, result_address(result), adapter, device, size,
                          retry_on_failure, memory_space);
}

/* The attributes begin with whether to retry or, in old versions, whether not to. */
static bool will_not_retry(const void *attributes) {
    if (!attributes) return adapter_will_not_retry;
    return *(const bool *)attributes == tensorflow.says_no_retry;
}

/* cuFFT's scratch space is requested in the same way, but there is no transform without it.
 * See CufftScratchAllocator in tensorflow/core/kernels/fft_ops.cc. */
static bool is_in_fft(void) {
    char op[OP_SIZE] = {0};
    name_running_op(op);
    return strstr(op, "FFT") || strstr(op, "fft");
}

bool request_is_optional(const void *attributes) {
    return will_not_retry(attributes) && !is_in_fft();
}

bool workspace_add(struct workspace *workspace, const void *address, size_t size) {
    for (int i = 0; i < MAX_WORKSPACE_BLOCKS; i++) {
        struct workspace_block *block = &workspace->blocks[i];
        const void *empty = NULL;
        if (atomic_compare_exchange_strong(&block->address, &empty, address)) {
            block->size = size;
            gauge_add(&workspace->bytes, (int64_t)size);
            return true;
        }
    }
    return false;
}

bool workspace_remove(struct workspace *workspace, const void *address) {
    if (!address || !workspace->bytes.now) return false;
    for (int i = 0; i < MAX_WORKSPACE_BLOCKS; i++) {
        struct workspace_block *block = &workspace->blocks[i];
        if (block->address == address) {
            gauge_add(&workspace->bytes, -(int64_t)block->size);
            block->address = NULL;
            return true;
        }
    }
    return false;
}
