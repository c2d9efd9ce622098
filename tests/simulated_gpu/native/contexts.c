/* Each device has one context, which takes some of its memory. Each thread has a current one. */
#include <pthread.h>
#include <sys/mman.h>

#include "simulator.h"

#define CONTEXT_SIZE (100 * MIB)
#define RESERVATION_SIZE (200 * 1024 * MIB)

static struct CUctx_st {
    bool is_active;
} contexts[MAX_CARDS];
static __thread CUcontext current;

CUcontext context_of(int ordinal) { return &contexts[ordinal]; }

int current_ordinal(void) { return current ? (int)(current - contexts) : 0; }

/* NVIDIA's driver reserves large ranges of addresses, which the host never touches. */
static void reserve_addresses(void) {
    if (mmap(NULL, RESERVATION_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED)
        give_up("no room for the driver's reservation");
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    if (device < 0 || device >= visible_count()) return CUDA_ERROR_INVALID_DEVICE;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, reserve_addresses);
    *context = context_of(device);
    pthread_mutex_lock(&mutex);
    bool is_active = contexts[device].is_active || charge(card_of(device), CONTEXT_SIZE);
    contexts[device].is_active = is_active;
    pthread_mutex_unlock(&mutex);
    return is_active ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = contexts[device].is_active;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    current = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = current;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    *device = current_ordinal();
    return CUDA_SUCCESS;
}
