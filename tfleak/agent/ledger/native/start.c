/* Checks that the loaded TensorFlow is one that the ledger understands, and only then hooks it. */
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "abi.h"
#include "allocators.h"
#include "buffers.h"
#include "iterators.h"
#include "rebind.h"

#define ITERATOR "_ZN10tensorflow4data19DatasetBaseIterator"
#define POOL "_ZN3tsl12BFCAllocator"
#define STRING_OWNER_VTABLE \
    "_ZTVN3tsl7tstring5ownerINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEEE"
#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define HOOK(function) ((void (*)(void))(function))

struct tensorflow tensorflow;

static const struct {
    void *real;
    void (*hook)(void);
    const char *names[2]; /* newest first */
} functions[] = {
    {&tensorflow.aligned_malloc, HOOK(hook_aligned_malloc),
     {"_ZN3tsl4port13AlignedMallocEmSt11align_val_t", "_ZN3tsl4port13AlignedMallocEmi"}},
    {&tensorflow.pool_allocate, HOOK(hook_pool_allocate),
     {POOL "11AllocateRawEmmRKNS_20AllocationAttributesE"}},
    {&tensorflow.pool_deallocate, HOOK(hook_pool_deallocate), {POOL "13DeallocateRawEPv"}},
    {&tensorflow.pool_name, NULL, {POOL "4NameB5cxx11Ev"}},
    {&tensorflow.iterator_destruct, HOOK(hook_iterator_destruct), {ITERATOR "D2Ev"}},
    {&tensorflow.iterator_construct, HOOK(hook_iterator_construct),
     {ITERATOR "C2ERKNS1_10BaseParamsE"}},
    {&tensorflow.iterator_initialize, HOOK(hook_iterator_initialize),
     {"_ZN10tensorflow4data12IteratorBase14InitializeBaseEPNS0_15IteratorContextEPKS1_"}},
    {&tensorflow.iterator_get_next, HOOK(hook_iterator_get_next),
     {ITERATOR "7GetNextEPNS0_15IteratorContextEPSt6vectorINS_6TensorESaIS5_EEPb"}},
    {&tensorflow.iterator_trace_name, NULL, {ITERATOR "16BuildTraceMeNameB5cxx11Ev"}},
};

/* The ways to free memory come first. A build need not use them all. */
enum { RELEASES = 4 };
static struct binding bindings[RELEASES + LENGTH(functions)] = {
    {.symbol = "free", .hook = HOOK(hook_free)},
    {.symbol = "realloc", .hook = HOOK(hook_realloc)},
    {.symbol = "_ZdlPv", .hook = HOOK(hook_delete)},
    {.symbol = "_ZdlPvm", .hook = HOOK(hook_delete)},
};
static size_t binding_count = RELEASES;
static unsigned long long libraries_seen;

/* As the dynamic linker resolves it for TensorFlow: a preloaded allocator comes first. */
static void *resolve(void *framework, const char *symbol) {
    void *address = dlsym(RTLD_DEFAULT, symbol);
    return address ? address : dlsym(framework, symbol);
}

static bool find_functions(void *framework) {
    for (size_t i = 0; i < LENGTH(functions); i++) {
        const char *name = functions[i].names[0];
        void *address = dlsym(framework, name);
        if (!address && (name = functions[i].names[1])) address = dlsym(framework, name);
        if (!address) return false;
        memcpy(functions[i].real, &address, sizeof address);
        if (functions[i].hook)
            bindings[binding_count++] = (struct binding){name, functions[i].hook, address, 0};
    }
    for (size_t i = 0; i < RELEASES; i++) bindings[i].real = resolve(framework, bindings[i].symbol);
    tensorflow.operator_delete = resolve(framework, "_ZdlPv");
    tensorflow.shares_strings = dlsym(framework, STRING_OWNER_VTABLE) != NULL;
    return tensorflow.operator_delete != NULL;
}

/* Builds a tensor by hand and asks TensorFlow to read it back. Nothing is allocated, so the check
 * does not start TensorFlow's allocator before the job would. */
static bool layouts_match(void *framework) {
    void (*construct)(void *, int) = dlsym(framework, "_ZN10tensorflow6TensorC1ENS_8DataTypeE");
    void *(*data)(const void *) = dlsym(framework, "_ZNK10tensorflow6Tensor4dataEv");
    void **vtable = dlsym(framework, "_ZTV16TF_ManagedBuffer");
    void *root_buffer = dlsym(framework, "_ZN16TF_ManagedBuffer11root_bufferEv");
    if (!construct || !data || !vtable || !root_buffer) return false;
    const struct tensor_buffer_methods *methods = (const void *)(vtable + 2);
    if ((void *)methods->root_buffer != root_buffer) return false;

    struct tensor tensors[8], untouched;
    memset(tensors, 0xA5, sizeof tensors);
    untouched = tensors[1];
    construct(tensors, DT_FLOAT);
    if (tensors->dtype != DT_FLOAT || tensors->count || tensors->buffer ||
        memcmp(&tensors[1], &untouched, sizeof untouched))
        return false;
    float value = 0;
    struct tensor_buffer buffers[4] = {{.methods = methods, .references = 1, .data = &value}};
    tensors->count = 1;
    tensors->buffer = buffers;
    return data(tensors) == &value;
}

static void before_fork(void) {
    iterators_freeze();
    holders_freeze();
    buffers_freeze();
}

static void after_fork(void) {
    buffers_thaw();
    holders_thaw();
    iterators_thaw();
}

/* Returns NULL once the hooks are in, or else why they are not. Call it once. */
EXPORT const char *tfleak_start(void) {
    void *framework = dlopen("libtensorflow_framework.so.2", RTLD_LAZY | RTLD_NOLOAD);
    if (!framework || !find_functions(framework)) return "it lacks the functions that tfleak hooks";
    if (!layouts_match(framework)) return "its tensors are not laid out as tfleak expects";
    rebind(bindings, binding_count, false);
    for (size_t i = RELEASES; i < binding_count; i++)
        if (!bindings[i].uses) return "it was linked in a way that tfleak cannot hook";
    pthread_atfork(before_fork, after_fork, after_fork);
    libraries_seen = libraries_loaded();
    return rebind(bindings, binding_count, true) ? NULL : "the system forbids hooking it";
}

/* Op libraries, such as tensorflow-io's, bring iterators of their own. */
EXPORT void tfleak_hook_new_libraries(void) {
    unsigned long long loaded = libraries_loaded();
    if (loaded != libraries_seen) rebind(bindings, binding_count, true);
    libraries_seen = loaded;
}
