/* NVML, which sees every card and every process whatever CUDA_VISIBLE_DEVICES says. */
#include <nvml.h>
#include <stdio.h>
#include <strings.h>

#include "simulator.h"

static nvmlDevice_t handle_of(int card) { return (nvmlDevice_t)(intptr_t)(card + 1); }

static int card_at(nvmlDevice_t handle) { return (int)(intptr_t)handle - 1; }

nvmlReturn_t nvmlInit(void) { return NVML_SUCCESS; }

nvmlReturn_t nvmlInitWithFlags(unsigned flags) { return NVML_SUCCESS; }

nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

const char *nvmlErrorString(nvmlReturn_t error) { return "refused by the simulated GPU"; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned room) {
    snprintf(version, room, "575.0.0");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount(unsigned *count) {
    *count = (unsigned)card_count();
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned index, nvmlDevice_t *handle) {
    if (index >= (unsigned)card_count()) return NVML_ERROR_INVALID_ARGUMENT;
    *handle = handle_of((int)index);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId(const char *wanted, nvmlDevice_t *handle) {
    for (int card = 0; card < card_count(); card++) {
        char id[NVML_DEVICE_PCI_BUS_ID_BUFFER_SIZE];
        card_bus_id(card, id, sizeof id);
        if (!strcasecmp(id, wanted)) return nvmlDeviceGetHandleByIndex((unsigned)card, handle);
    }
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t handle, char *name, unsigned room) {
    snprintf(name, room, CARD_NAME);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t handle, char *uuid, unsigned room) {
    if (room < UUID_TEXT_SIZE) return NVML_ERROR_INSUFFICIENT_SIZE;
    card_uuid_text(card_at(handle), uuid);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t handle, nvmlMemory_t *memory) {
    size_t used = bytes_in_use(card_at(handle));
    *memory = (nvmlMemory_t){.total = card_size(), .free = card_size() - used, .used = used};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t handle, nvmlMemory_v2_t *memory) {
    memory->total = card_size();
    memory->reserved = 0;
    memory->used = bytes_in_use(card_at(handle));
    memory->free = memory->total - memory->used;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t handle, unsigned *count,
                                                  nvmlProcessInfo_t *processes) {
    struct account accounts[MAX_PROCESSES];
    /* In a container NVML gives the host's pids. These are above any that Linux hands out. */
    int pid_offset = setting_or("SIMULATED_GPU_CONTAINER", 1) ? 1 << 22 : 0;
    unsigned room = processes ? *count : 0;
    *count = (unsigned)list_accounts(card_at(handle), accounts);
    if (*count > room) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) {
        processes[i] = (nvmlProcessInfo_t){
            .pid = (unsigned)(accounts[i].pid + pid_offset),
            .usedGpuMemory = accounts[i].bytes,
            .gpuInstanceId = UINT32_MAX, /* not under MIG */
            .computeInstanceId = UINT32_MAX,
        };
    }
    return NVML_SUCCESS;
}

/* XLA asks how the card is connected: by PCIe 4.0 x16, and by no NVLink. */
nvmlReturn_t nvmlDeviceGetCurrPcieLinkGeneration(nvmlDevice_t handle, unsigned *generation) {
    *generation = 4;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t handle, unsigned *lanes) {
    *lanes = 16;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t handle, int count, nvmlFieldValue_t *fields) {
    for (int i = 0; i < count; i++) {
        fields[i].nvmlReturn = NVML_SUCCESS;
        fields[i].valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        fields[i].value = (nvmlValue_t){0};
    }
    return NVML_SUCCESS;
}
