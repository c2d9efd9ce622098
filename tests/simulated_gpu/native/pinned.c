/* Pinned host memory. As with NVIDIA's driver, it is resident at once and counts as shared. */
#include <pthread.h>
#include <sys/mman.h>

#include "simulator.h"

enum { MAX_BLOCKS = 4096 };

static struct block {
    void *start;
    size_t size;
} blocks[MAX_BLOCKS];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

/* Puts `with` in the place of the block that starts there, and returns that block's size. */
static size_t exchange(const void *start, struct block with) {
    pthread_mutex_lock(&mutex);
    struct block *block = blocks;
    while (block->start != start)
        if (++block == blocks + MAX_BLOCKS) give_up("too many pinned blocks, or an unknown one");
    size_t size = block->size;
    *block = with;
    pthread_mutex_unlock(&mutex);
    return size;
}

CUresult cuMemHostAlloc(void **start, size_t size, unsigned flags) {
    *start = NULL;
    if (!size) return CUDA_SUCCESS;
    int kind = MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE;
    void *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, kind, -1, 0);
    if (mapped == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    exchange(NULL, (struct block){mapped, size});
    *start = mapped;
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *start) {
    if (start) munmap(start, exchange(start, (struct block){0}));
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *on_device, void *start, unsigned flags) {
    *on_device = (CUdeviceptr)start;
    return CUDA_SUCCESS;
}
