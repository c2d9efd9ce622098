/* Just enough of libnvidia-ml.so.1 for pynvml, for the machines that tests/simulated_gpu cannot
 * show. The macros choose one. A device has 16 GiB. Of device N, 5 + N GiB are in use; the first
 * has 3 GiB of that for the process whose pid is in the file $NVML_PID_FILE. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#ifndef PROCESSES
#define PROCESSES 1
#endif
#ifndef PROCESS_BYTES
#define PROCESS_BYTES (3ull << 30)
#endif

enum { NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7, GPU_IS_LOST = 15 };
enum { FIRST_INSTANCE = 100 };

struct memory {
    uint64_t total, free, used;
};
struct memory_v2 {
    unsigned version;
    uint64_t total, reserved, free, used;
};
struct process {
    uint32_t pid;
    uint64_t bytes;
    uint32_t gpu_instance, compute_instance;
#ifdef LONG_ENTRIES
    uint64_t protected_bytes;
#endif
};

/* A handle is 1 + a device's number, or FIRST_INSTANCE + a MIG instance's. */
static unsigned number_of(void *handle) {
    uintptr_t value = (uintptr_t)handle;
    return (unsigned)(value >= FIRST_INSTANCE ? value - FIRST_INSTANCE : value - 1);
}

static int refusal(void *handle) {
#ifdef MIG
    if ((uintptr_t)handle < FIRST_INSTANCE) return NO_PERMISSION;
#endif
    return !handle || !access("lost", F_OK) ? GPU_IS_LOST : 0;
}

int nvmlInitWithFlags(unsigned flags) {
#ifdef SLOW_START /* it starts only once the job has made this file */
    while (access("start", F_OK)) usleep(10000);
#endif
    return (int)flags;
}


int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int code) { return code ? "error" : "success"; }
int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 1;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    *handle = (void *)(uintptr_t)(index + 1);
    return 0;
}

int nvmlDeviceGetName(void *handle, char *name, unsigned size) {
    return !handle || snprintf(name, size, "Stand-in") < 0;
}

int nvmlDeviceGetUUID(void *handle, char *uuid, unsigned size) {
    const char *kind = (uintptr_t)handle >= FIRST_INSTANCE ? "MIG" : "GPU";
    return snprintf(uuid, size, "%s-%08x-0000-0000-0000-000000000000", kind,
                    0xA0 + number_of(handle)) < 0;
}

/* As a real driver does, the older call counts what the driver reserves as used. */
int nvmlDeviceGetMemoryInfo(void *handle, struct memory *memory) {
    *memory = (struct memory){16ull << 30, 0, (6ull + number_of(handle)) << 30};
    return refusal(handle);
}

#ifndef OLD_DRIVER
int nvmlDeviceGetMemoryInfo_v2(void *handle, struct memory_v2 *memory) {
    *memory = (struct memory_v2){memory->version, 16ull << 30, 1ull << 30, 0,
                                 (5ull + number_of(handle)) << 30};
#ifdef UNIFIED
    return NOT_SUPPORTED;
#endif
    return refusal(handle);
}
#endif

int nvmlDeviceGetComputeRunningProcesses_v2(void *handle, unsigned *count, struct process *found) {
    *count = number_of(handle) ? 0 : PROCESSES;
    if (refusal(handle) || !*count) return refusal(handle);
    if (!found) return TOO_SMALL;
    for (unsigned i = 0; i < *count; i++) found[i] = (struct process){.pid = 1, .bytes = 1 << 30};
    found->bytes = PROCESS_BYTES;
    FILE *file = fopen(getenv("NVML_PID_FILE"), "r");
    if (file) {
        if (fscanf(file, "%u", &found->pid) != 1) found->pid = 1;
        fclose(file);
    }
    return 0;
}

#ifndef OLD_DRIVER
int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, struct process *found) {
#ifdef LIST_REFUSED
    return NO_PERMISSION;
#endif
    return nvmlDeviceGetComputeRunningProcesses_v2(handle, count, found);
}
#endif

#ifdef MIG
int nvmlDeviceGetMigMode(void *handle, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return !handle;
}

int nvmlDeviceGetMaxMigDeviceCount(void *handle, unsigned *count) {
    *count = 7;
    return !handle;
}

int nvmlDeviceGetMigDeviceHandleByIndex(void *handle, unsigned index, void **instance) {
    *instance = (void *)(uintptr_t)(FIRST_INSTANCE + index);
    return handle && index < 2 ? 0 : NOT_FOUND;
}
#endif
