/* Finds TensorFlow's private functions by their mangled names, checks that the loaded version is
 * one that the ledger understands, and only then hooks it. The header of each hook links the
 * source of what it hooks. */
#include <dlfcn.h>

#include "cxx_calls.h"
#include "iterators.h"
#include "malloc_hooks.h"
#include "peaks.h"
#include "rebind.h"
#include "tensor_labels.h"
#include "tf_abi.h"
#include "tf_allocators.h"
#include "thread_context.h"
#include "xla_plans.h"

#define FRAMEWORK "libtensorflow_framework.so"
#define RUNTIME "libtensorflow_cc.so.2"
#define ITERATOR "_ZN10tensorflow4data19DatasetBaseIterator"
#define GET_NEXT ITERATOR "7GetNextEPNS0_15IteratorContextEPSt6vectorINS_6TensorESaIS5_EEPb"
#define INITIALIZE "_ZN10tensorflow4data12IteratorBase14InitializeBaseEPNS0_15IteratorContextEPKS1_"
/* These symbols moved from the namespace `tensorflow` to `tsl` in 2.11. */
#define MOVED(name) "_ZN3tsl" name, "_ZN10tensorflow" name
#define POOL "12BFCAllocator"
#define OLD_TRACE_NAME ITERATOR "16BuildTraceMeNameEv"
#define CACHE_KERNEL "_ZN10tensorflow12EagerContext16AddKernelToCacheEN3tsl9Fprint128E"
#define STRING_OWNER_VTABLE \
    "_ZTVN3tsl7tstring5ownerINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEEE"
#define ASYNC(name)                                           \
    "_ZN15stream_executor27GpuCudaMallocAsyncAllocator" name, \
        "_ZN10tensorflow27GpuCudaMallocAsyncAllocator" name
#define NEW_TENSOR(which, rest, old_rest)                                                     \
    "_ZN10tensorflow6Tensor" which "EPN3tsl9AllocatorENS_8DataTypeERKNS_11TensorShapeE" rest, \
        "_ZN10tensorflow6Tensor" which "EPNS_9AllocatorENS_8DataTypeERKNS_11TensorShapeE" old_rest
#define ADAPTER "_ZN15stream_executor18TfAllocatorAdapter8AllocateE"
#define ATTRIBUTES "20AllocationAttributesE"
#define ANNOTATION "8profiler27ScopedMemoryDebugAnnotation27ThreadMemoryDebugAnnotationEv"
#define VERBOSE "_ZNK3xla16BufferAssignment15ToVerboseStringB5cxx11E"
#define HOOK(function) ((void (*)(void))(function))

enum { MAX_BINDINGS = 40, MAX_INHERITED_METHODS = 4 };
/* A version is 100 times the major number plus the minor. These are finished releases. */
enum { OLDEST = 115, FIRST_OF_2 = 200, LAST_LEGACY = 201, LAST_UNCHECKED = 203 };
enum { FIRST_WITH_XLA = 215, LAST_WITH_XLA = 222 };

struct function {
    void *real; /* where to keep its address */
    void (*hook)(void);
    const char *names[3]; /* newest first */
    enum { REQUIRED, OPTIONAL } need;
};

struct tensorflow tensorflow;

DEFINE_RETURNING_ENTRY(hook_adapter_allocate);
DEFINE_RETURNING_ENTRY(hook_assign_buffers);
DEFINE_RETURNING_ENTRY(hook_cache_kernel);
DEFINE_RETURNING_ENTRY(hook_copy_slice);
DEFINE_RETURNING_ENTRY(hook_iterator_get_next);
DEFINE_RETURNING_ENTRY(hook_iterator_initialize);
DEFINE_RETURNING_ENTRY(hook_legacy_get_next);

/* Each list is hooked in order, so a destructor or a free comes before its constructor or
 * allocation. */
static const struct function allocators[] = {
    {&tensorflow.pool_destruct, HOOK(hook_pool_destruct), {MOVED(POOL "D2Ev")}, OPTIONAL},
    {&tensorflow.pool_destruct_whole, HOOK(hook_pool_destruct), {MOVED(POOL "D1Ev")}, OPTIONAL},
    {&tensorflow.pool_delete, HOOK(hook_pool_delete), {MOVED(POOL "D0Ev")}, OPTIONAL},
    {&tensorflow.pool_deallocate,
     HOOK(hook_pool_deallocate),
     {MOVED(POOL "13DeallocateRawEPv")},
     REQUIRED},
    {&tensorflow.pool_allocate,
     HOOK(hook_pool_allocate),
     {MOVED(POOL "11AllocateRawEmmRKNS_20AllocationAttributesE")},
     REQUIRED},
    {&tensorflow.pool_name,
     NULL,
     {MOVED(POOL "4NameB5cxx11Ev"), "_ZN10tensorflow" POOL "4NameEv"},
     REQUIRED},
    {&tensorflow.pool_stats, NULL, {MOVED(POOL "8GetStatsEv")}, OPTIONAL},
    {&tensorflow.pool_size_of,
     NULL,
     {"_ZNK3tsl" POOL "13AllocatedSizeEPKv", "_ZNK10tensorflow" POOL "13AllocatedSizeEPKv"},
     OPTIONAL},
    {&tensorflow.aligned_malloc,
     HOOK(hook_aligned_malloc),
     {"_ZN3tsl4port13AlignedMallocEmSt11align_val_t", MOVED("4port13AlignedMallocEmi")},
     REQUIRED},
    {&tensorflow.aligned_delete,
     HOOK(hook_aligned_delete),
     {"_ZN3tsl4port13AlignedDeleteEPvmSt11align_val_t"},
     OPTIONAL},
    {&tensorflow.aligned_new,
     HOOK(hook_aligned_new),
     {"_ZN3tsl4port10AlignedNewEmSt11align_val_t"},
     OPTIONAL},
    {&tensorflow.schedule,
     HOOK(hook_schedule),
     {MOVED("6thread10ThreadPool8ScheduleESt8functionIFvvEE")},
     OPTIONAL},
    {&tensorflow.cache_kernel,
     RETURNING_ENTRY(hook_cache_kernel),
     {CACHE_KERNEL "NS1_4core11RefCountPtrINS_15KernelAndDeviceEEE",
      CACHE_KERNEL "PNS_15KernelAndDeviceE"},
     OPTIONAL},
    {0},
};

/* The ledger can do without any of the next four lists. */
static const struct function async_pool[] = {
    {&tensorflow.async_name, NULL, {ASYNC("4NameB5cxx11Ev")}, REQUIRED},
    {&tensorflow.async_deallocate,
     HOOK(hook_async_deallocate),
     {ASYNC("13DeallocateRawEPv")},
     OPTIONAL},
    {&tensorflow.adapter_allocate,
     RETURNING_ENTRY(hook_adapter_allocate),
     {ADAPTER "imbl", ADAPTER "iybx"},
     OPTIONAL},
    {&tensorflow.async_allocate, HOOK(hook_async_allocate), {ASYNC("11AllocateRawEmm")}, OPTIONAL},
    {0},
};

static const struct function labels[] = {
    {&tensorflow.tensor_construct,
     HOOK(hook_tensor_construct),
     {NEW_TENSOR("C1", "", "")},
     OPTIONAL},
    {&tensorflow.tensor_construct,
     HOOK(hook_tensor_construct),
     {NEW_TENSOR("C2", "", "")},
     OPTIONAL},
    {&tensorflow.tensor_construct_with,
     HOOK(hook_tensor_construct_with),
     {NEW_TENSOR("C1", "RKNS1_" ATTRIBUTES, "RKNS_" ATTRIBUTES)},
     OPTIONAL},
    {&tensorflow.tensor_adopt,
     HOOK(hook_tensor_adopt),
     {"_ZN10tensorflow6TensorC1ENS_8DataTypeERKNS_11TensorShapeEPNS_12TensorBufferE"},
     OPTIONAL},
    {&tensorflow.dimension,
     NULL,
     {"_ZNK10tensorflow15TensorShapeBaseINS_11TensorShapeEE8dim_sizeEi"},
     OPTIONAL},
    {&tensorflow.annotation, NULL, {MOVED(ANNOTATION)}, OPTIONAL},
    {0},
};

static const struct function legacy_labels[] = {
    {&tensorflow.kernel_name, NULL, {"_ZNK10tensorflow8OpKernel4nameEv"}, REQUIRED},
    {&tensorflow.compute,
     HOOK(hook_compute),
     {"_ZN10tensorflow6Device7ComputeEPNS_8OpKernelEPNS_15OpKernelContextE"},
     OPTIONAL},
    {0},
};

static const struct function xla[] = {
    {&tensorflow.describe_assignment, NULL, {VERBOSE "m"}, OPTIONAL},
    {&tensorflow.describe_with_aliases, NULL, {VERBOSE "PKNS_9AliasInfoEm"}, OPTIONAL},
    {0},
};

static const struct function iterators[] = {
    {&tensorflow.iterator_destruct, HOOK(hook_iterator_destruct), {ITERATOR "D2Ev"}, REQUIRED},
    {&tensorflow.iterator_construct,
     HOOK(hook_iterator_construct),
     {ITERATOR "C2ERKNS1_10BaseParamsE"},
     REQUIRED},
    {&tensorflow.iterator_initialize,
     RETURNING_ENTRY(hook_iterator_initialize),
     {INITIALIZE, INITIALIZE "RKSs"},
     REQUIRED},
    {&tensorflow.iterator_get_next, RETURNING_ENTRY(hook_iterator_get_next), {GET_NEXT}, REQUIRED},
    {&tensorflow.iterator_trace_name,
     NULL,
     {ITERATOR "16BuildTraceMeNameB5cxx11Ev", OLD_TRACE_NAME},
     REQUIRED},
    {&tensorflow.copy_slice,
     RETURNING_ENTRY(hook_copy_slice),
     {"_ZN10tensorflow4data17MaybeCopySubSliceERKNS_6TensorEl"},
     OPTIONAL},
    {0},
};

static const struct function legacy_iterators[] = {
    {&tensorflow.iterator_get_next, RETURNING_ENTRY(hook_legacy_get_next), {GET_NEXT}, REQUIRED},
    {0},
};

static struct binding bindings[MAX_BINDINGS];
static size_t binding_count;
static bool hooked;

/* Resolves a symbol as the dynamic linker does for TensorFlow, where a preloaded allocator comes
 * first, and binds the hook if there is one. */
static void *bind_global(void *framework, const char *symbol, void (*hook)(void)) {
    void *address = dlsym(RTLD_DEFAULT, symbol);
    if (!address) address = dlsym(framework, symbol);
    if (address && hook)
        bindings[binding_count++] = (struct binding){symbol, hook, address, .optional = true};
    return address;
}

static void *loaded(const char *library) { return dlopen(library, RTLD_LAZY | RTLD_NOLOAD); }

/* Until the runtime had a library of its own, Python's module had copies of some of the framework's
 * functions, and every call went to those. A search of the module goes on into the framework. */
static void *find_framework(int version) {
    void *module = loaded(RUNTIME) ? NULL : loaded("_pywrap_tensorflow_internal.so");
    return module ?: loaded(version < FIRST_OF_2 ? FRAMEWORK ".1" : FRAMEWORK ".2");
}

static void *find_symbol(void *framework, const char *name) {
    void *address = dlsym(framework, name);
    void *runtime = address ? NULL : loaded(RUNTIME);
    return runtime ? dlsym(runtime, name) : address;
}

static bool find_globals(void *framework) {
    bool hooks_frees = !heap_is_watched();
    bind_global(framework, "free", hooks_frees ? HOOK(hook_free) : NULL);
    bind_global(framework, "realloc", hooks_frees ? HOOK(hook_realloc) : NULL);
    bind_global(framework, "_ZdlPvm", hooks_frees ? HOOK(hook_delete) : NULL);
    tensorflow.operator_delete =
        bind_global(framework, "_ZdlPv", hooks_frees ? HOOK(hook_delete) : NULL);
    tensorflow.release_gil =
        bind_global(framework, "PyEval_SaveThread", hooks_frees ? NULL : HOOK(hook_release_gil));
    return tensorflow.operator_delete != NULL;
}

static bool find_functions(void *framework, const struct function *function) {
    for (; function->real; function++) {
        const char *name = NULL;
        void *address = NULL;
        for (int i = 0; i < 3 && function->names[i] && !address; i++)
            address = find_symbol(framework, name = function->names[i]);
        if (!address && function->need == REQUIRED) return false;
        if (address) memcpy(function->real, &address, sizeof address);
        if (address && function->hook)
            bindings[binding_count++] = (struct binding){name, function->hook, address,
                                                         .optional = function->need == OPTIONAL};
    }
    return true;
}

/* XLA's function is found by the start of its name, since the rest includes the version of
 * Abseil. Its arguments cannot be checked, so only the releases that have been tried are hooked. */
static void find_optional_functions(void *framework, int version) {
    find_functions(framework, async_pool);
    find_functions(framework, labels);
    if (tensorflow.legacy) find_functions(framework, legacy_labels);
    if (!tensorflow.annotation) labels_find_annotation(framework);
    if (version < FIRST_WITH_XLA || version > LAST_WITH_XLA) return;
    find_functions(framework, xla);
    const char *name = imported_name("_ZN3xla14BufferAssigner3RunEPKNS_9HloModuleE");
    if (name && (tensorflow.describe_assignment || tensorflow.describe_with_aliases)) {
        const struct function run[] = {
            {&tensorflow.assign_buffers, RETURNING_ENTRY(hook_assign_buffers), {name}, OPTIONAL},
            {0}};
        find_functions(framework, run);
    }
}

/* Builds a tensor by hand and asks TensorFlow to read it back. Nothing is allocated, so the check
 * does not start TensorFlow's allocator before the job would. */
static bool layouts_match(void *framework) {
    void (*construct)(void *, int) = dlsym(framework, "_ZN10tensorflow6TensorC1ENS_8DataTypeE");
    void *(*data)(const void *) = dlsym(framework, "_ZNK10tensorflow6Tensor4dataEv");
    void **vtable = dlsym(framework, "_ZTV16TF_ManagedBuffer");
    void *root_buffer = dlsym(framework, "_ZN16TF_ManagedBuffer11root_bufferEv");
    if (!construct || !data || !vtable || !root_buffer) return false;
    float value = 0;
    struct tensor_buffer buffer[4] = {{.vtable = vtable + 2, .references = 1, .data = &value}};
    while ((void *)buffer_methods(buffer)->root_buffer != root_buffer)
        if (++tensorflow.inherited_methods > MAX_INHERITED_METHODS) return false;

    struct tensor tensors[8], untouched;
    memset(tensors, 0xA5, sizeof tensors);
    untouched = tensors[1];
    construct(tensors, DT_FLOAT);
    if (tensors->dtype != DT_FLOAT || tensors->count || tensors->buffer ||
        memcmp(&tensors[1], &untouched, sizeof untouched))
        return false;
    tensors->count = 1;
    tensors->buffer = buffer;
    return data(tensors) == &value;
}

/* Hooks TensorFlow, and must be called only once. Returns NULL, or else the reason why it could
 * not. The oldest versions export too little for the layout check, and are known by their
 * number. */
EXPORT const char *tfleak_hook_tensorflow(int version) {
    tensorflow.imported = true;
    tensorflow.legacy = version <= LAST_LEGACY;
    tensorflow.has_no_retry_flag = version <= LAST_UNCHECKED;
    tensorflow.inherited_methods = 2;
    void *framework = find_framework(version);
    if (version < OLDEST || !framework || !find_unwinder() || !find_globals(framework) ||
        !find_functions(framework, allocators) ||
        !find_functions(framework, tensorflow.legacy ? legacy_iterators : iterators))
        return "it lacks the functions that tfleak hooks";
    tensorflow.old_strings = dlsym(framework, OLD_TRACE_NAME) != NULL;
    tensorflow.shares_strings = dlsym(framework, STRING_OWNER_VTABLE) != NULL;
    if (version > LAST_UNCHECKED && !layouts_match(framework))
        return "its tensors are not laid out as tfleak expects";
    tensorflow.follows_views = version > LAST_UNCHECKED;
    find_optional_functions(framework, version);
    enum rebinding result = INTERRUPTED;
    while (result == INTERRUPTED) result = rebind(bindings, binding_count, IN_TENSORFLOW);
    hooked = result == DONE;
    return hooked ? NULL : "it was linked in a way that tfleak cannot hook";
}

/* Op libraries, such as tensorflow-io's, bring iterators of their own. */
EXPORT void tfleak_hook_new_libraries(void) {
    heap_hook_new_libraries();
    if (hooked) rebind(bindings, binding_count, IN_TENSORFLOW);
}
