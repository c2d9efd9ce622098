/* Just enough of libnvidia-ml.so.1 for pynvml: one 16 GiB device with 5 GiB in use, 3 GiB of it by
 * the process whose pid is in the file $NVML_PID_FILE. With -DOLD_DRIVER there is no _v3 call. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

struct memory {
    uint64_t total, free, used;
};
struct process {
    uint32_t pid;
    uint64_t bytes;
    uint32_t gpu_instance, compute_instance;
};

int nvmlInitWithFlags(unsigned flags) { return (int)flags; }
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

int nvmlDeviceGetMemoryInfo(void *handle, struct memory *memory) {
    *memory = (struct memory){16ull << 30, 11ull << 30, 5ull << 30};
    return !handle;
}

#ifdef OLD_DRIVER
#define nvmlDeviceGetComputeRunningProcesses_v3 nvmlDeviceGetComputeRunningProcesses_v2
#endif
int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, struct process *found) {
    *count = 1;
    if (!found) return 7;
    *found = (struct process){.pid = 1, .bytes = 3ull << 30};
    FILE *file = fopen(getenv("NVML_PID_FILE"), "r");
    if (file) {
        if (fscanf(file, "%u", &found->pid) != 1) found->pid = 1;
        fclose(file);
    }
    return !handle;
}
