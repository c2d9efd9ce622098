/* Kernels do nothing, with one exception. The gradient of a sum or a mean gets a shape from
 * DynamicStitch on int32, which TensorFlow runs on the device, so no model trains without it. */
#include <cuda_runtime_api.h>
#include <string.h>

#include "simulator.h"

enum { MAX_STITCHES = 8, MAX_INLINE = 8 };

/* TensorFlow's GpuDeviceArrayStruct, of indices and of pointers. */
struct indices {
    int32_t count, few[MAX_INLINE], *many;
};
struct slices {
    int32_t count, *few[MAX_INLINE], **many;
};

static const void *stitches[MAX_STITCHES]; /* each library may have its own copy */
static int stitch_count;

void **__cudaRegisterFatBinary(void *image) {
    static void *module;
    return &module;
}

void __cudaRegisterFunction(void **module, const void *function, char *on_device,
                            const char *mangled_name) {
    if (strstr(mangled_name, "DynamicStitchKernelIiE") && stitch_count < MAX_STITCHES)
        stitches[stitch_count++] = function;
}

/* Slice N of the output is the input slice that index N names, unless that is negative. */
static void stitch(int32_t slice_length, int32_t output_length, const struct indices *indices,
                   const struct slices *slices, int32_t *output) {
    const int32_t *all_indices = indices->count > MAX_INLINE ? indices->many : indices->few;
    int32_t *const *all_slices = slices->count > MAX_INLINE ? slices->many : slices->few;
    for (int32_t n = 0; n * slice_length < output_length; n++) {
        int32_t index, *slice;
        copy(&index, &all_indices[n], sizeof index);
        if (index < 0) continue;
        copy(&slice, &all_slices[index], sizeof slice);
        copy(&output[n * slice_length], slice, (size_t)slice_length * sizeof *slice);
    }
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                             size_t shared, cudaStream_t stream) {
    for (int i = 0; i < stitch_count; i++) {
        if (stitches[i] != function) continue;
        stitch(*(int32_t *)arguments[0], *(int32_t *)arguments[1], arguments[2], arguments[3],
               *(int32_t **)arguments[4]);
    }
    return cudaSuccess;
}
