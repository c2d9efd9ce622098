/* cuDNN. Every graph has two engines. The first needs SIMULATED_GPU_WORKSPACE_MIB of workspace, and
 * wins the autotuning if it gets that. The second needs none. */
#include <cudnn_graph.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "simulator.h"

/* TensorFlow refuses another major version than it was built for, or an older minor one. */
static int version_part(libraryPropertyType which) {
    static const int last_of_8[] = {8, 9, 7};
    static const int newest[] = {CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL};
    return (WANTED_CUDNN == 8 ? last_of_8 : newest)[which];
}

cudnnStatus_t cudnnGetProperty(libraryPropertyType which, int *value) {
    *value = version_part(which);
    return CUDNN_STATUS_SUCCESS;
}

size_t cudnnGetVersion(void) {
    int major = version_part(MAJOR_VERSION) * (WANTED_CUDNN == 8 ? 1000 : 10000);
    return (size_t)(major + version_part(MINOR_VERSION) * 100 + version_part(PATCH_LEVEL));
}

size_t cudnnGetCudartVersion(void) { return CUDA_VERSION; }

const char *cudnnGetErrorString(cudnnStatus_t error) { return "refused by the simulated GPU"; }

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
    *handle = new_handle();
    return CUDNN_STATUS_SUCCESS;
}

/* TensorFlow 2.15 reads back the kind of arithmetic that it set. */
struct convolution {
    cudnnMathType_t math;
};

cudnnStatus_t cudnnCreateConvolutionDescriptor(struct convolution **convolution) {
    *convolution = calloc(1, sizeof **convolution);
    return *convolution ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_ALLOC_FAILED;
}

cudnnStatus_t cudnnDestroyConvolutionDescriptor(struct convolution *convolution) {
    free(convolution);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionMathType(struct convolution *convolution, cudnnMathType_t math) {
    convolution->math = math;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionMathType(struct convolution *convolution, cudnnMathType_t *math) {
    *math = convolution->math;
    return CUDNN_STATUS_SUCCESS;
}

enum { ENGINES = 2, USUAL_WORKSPACE_MIB = 512 };

/* Of an engine, its configuration or its plan. Other descriptors make no use of the field. */
struct descriptor {
    int64_t engine;
};

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t *descriptor) {
    *descriptor = calloc(1, sizeof(struct descriptor));
    return *descriptor ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_ALLOC_FAILED;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
    free(descriptor);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *elements) {
    struct descriptor *self = descriptor;
    if (name == CUDNN_ATTR_ENGINE_GLOBAL_INDEX)
        self->engine = *(const int64_t *)elements;
    else if (name == CUDNN_ATTR_ENGINECFG_ENGINE || name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)
        *self = **(struct descriptor *const *)elements;
    return CUDNN_STATUS_SUCCESS;
}

static int64_t number_for(const struct descriptor *self, cudnnBackendAttributeName_t name) {
    switch (name) {
    case CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE:
        if (self->engine != 0) return 0;
        return setting_or("SIMULATED_GPU_WORKSPACE_MIB", USUAL_WORKSPACE_MIB) * (int64_t)MIB;
    case CUDNN_ATTR_ENGINE_GLOBAL_INDEX: return self->engine;
    case CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT: return ENGINES;
    default: return 0;
    }
}

static int64_t write_plan(const struct descriptor *self, int64_t room, char *text) {
    char plan[64];
    int size = 1 + sprintf(plan, "{\"engine\": {\"engineId\": %d, \"knobChoices\": {}}}",
                           (int)self->engine);
    if (text && room >= size) memcpy(text, plan, (size_t)size);
    return size;
}

static int64_t list_engines(int64_t room, struct descriptor **configurations) {
    if (!configurations || !room) return ENGINES;
    int64_t count = room < ENGINES ? room : ENGINES;
    for (int64_t engine = 0; engine < count; engine++) configurations[engine]->engine = engine;
    return count;
}

/* Writes the attribute if there is room, and returns how many elements it has. Where the attribute
 * is a descriptor, the caller brings one to be filled in. */
static int64_t answer(const struct descriptor *self, cudnnBackendAttributeName_t name,
                      cudnnBackendAttributeType_t type, int64_t room, void *elements) {
    switch (name) {
    case CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION: return write_plan(self, room, elements);
    case CUDNN_ATTR_ENGINEHEUR_RESULTS: return list_engines(room, elements);
    case CUDNN_ATTR_ENGINECFG_ENGINE:
    case CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG:
        if (elements && room) **(struct descriptor **)elements = *self;
        return 1;
    default:
        if (type != CUDNN_TYPE_INT64 || !elements) return 0;
        *(int64_t *)elements = number_for(self, name);
        return 1;
    }
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t *count, void *elements) {
    int64_t found = answer(descriptor, name, type, room, elements);
    if (count) *count = found;
    return CUDNN_STATUS_SUCCESS;
}
