#include "tensor_labels.h"

#include <dlfcn.h>

#include "cxx_calls.h"
#include "hash_table.h"
#include "python_frames.h"
#include "source_lines.h"

enum { MAX_MARKS = 64, CELL_VALUE = 16, LOWEST_ADDRESS = 1 << 16 };

static struct mark {
    const void *code;
    int purpose, self_at;
    bool self_is_cell;
} marks[MAX_MARKS];
static _Atomic int mark_count;
static _Atomic uint64_t mark_filter;

struct pending {
    const void *shape, *attributes;
    int dtype;
};

static THREAD_LOCAL struct pending pending;
static THREAD_LOCAL const void *running_kernel;

/* Before the annotation had a function, it was a thread-local variable. */
static struct tls_index {
    size_t module, offset;
} annotation_index;
static const uintptr_t *(*tls_address)(struct tls_index *);

static void restore_pending(const struct pending *before) { pending = *before; }
static void restore_kernel(const void *const *before) { running_kernel = *before; }

void hook_tensor_construct(void *self, void *allocator, int dtype, const void *shape) {
    SCOPE_GUARD(struct pending, before, pending, restore_pending);
    pending = (struct pending){shape, NULL, dtype};
    tensorflow.tensor_construct(self, allocator, dtype, shape);
}

void hook_tensor_construct_with(void *self, void *allocator, int dtype, const void *shape,
                                const void *attributes) {
    SCOPE_GUARD(struct pending, before, pending, restore_pending);
    pending = (struct pending){shape, attributes, dtype};
    tensorflow.tensor_construct_with(self, allocator, dtype, shape, attributes);
}

const void *pending_attributes(void) { return pending.attributes; }

void hook_compute(void *device, void *kernel, void *kernel_context) {
    SCOPE_GUARD(const void *, before, running_kernel, restore_kernel);
    running_kernel = kernel;
    tensorflow.compute(device, kernel, kernel_context);
}

void labels_find_annotation(void *framework) {
    char *variable = dlsym(framework, "_ZN10tensorflow27ScopedMemoryDebugAnnotation11annotation_E");
    char *block = NULL;
    if (!variable || dlinfo(framework, RTLD_DI_TLS_MODID, &annotation_index.module) ||
        dlinfo(framework, RTLD_DI_TLS_DATA, &block) || !block)
        return;
    annotation_index.offset = (size_t)(variable - block);
    /* A variable at a larger offset belongs to another library. */
    if (annotation_index.offset < LOWEST_ADDRESS)
        tls_address = dlsym(RTLD_DEFAULT, "__tls_get_addr");
}

/* TensorFlow notes the running op in a MemoryDebugAnnotation. That begins with a C string, or
 * with a string_view's length and text.
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/third_party/xla/third_party/tsl/tsl/profiler/lib/scoped_memory_debug_annotation.h */
void name_running_op(char op[OP_SIZE]) {
    const uintptr_t *words = NULL;
    if (tensorflow.annotation)
        words = tensorflow.annotation();
    else if (tls_address)
        words = tls_address(&annotation_index);
    else if (running_kernel)
        words = tensorflow.kernel_name(running_kernel);
    if (!words || !words[0]) return;
    bool is_view = words[0] < LOWEST_ADDRESS;
    const char *text = (const char *)(is_view ? words[1] : words[0]);
    memcpy(op, text, strnlen(text, is_view && words[0] < OP_SIZE ? words[0] : OP_SIZE - 1));
}

/* A tensor begins with its shape. */
void label_shape(struct label *label, const struct tensor *shape, int dtype) {
    label->dtype = dtype;
    label->rank = shape && tensorflow.dimension && shape->rank <= MAX_RANK ? shape->rank : NO_SHAPE;
    for (int i = 0; i < label->rank; i++) label->dimensions[i] = tensorflow.dimension(shape, i);
}

static uint64_t filter_bit(const void *code) {
    return UINT64_C(1) << (table_hash((uintptr_t)code) >> 58);
}

static const struct mark *find_mark(const void *code) {
    if (!(mark_filter & filter_bit(code))) return NULL;
    for (int i = mark_count - 1; i >= 0; i--)
        if (marks[i].code == code) return &marks[i];
    return NULL;
}

static const void *read_self(const void *frame, const struct mark *mark) {
    const void *self =
        (const void *)((uintptr_t)pointer_at(frame, mark->self_at) & ~(uintptr_t)REFERENCE_TAGS);
    return self && mark->self_is_cell ? pointer_at(self, CELL_VALUE) : self;
}

/* An eager op has only its type for a name, so the stack must say what it is for. */
static void read_stack(struct label *label) {
    bool met_user_frame = false;
    const void *frame = python_frame();
    for (int depth = 0; frame && depth < MAX_STACK_DEPTH; depth++) {
        const struct mark *mark = find_mark(python_code(frame));
        if (mark && mark->purpose != LAYER) {
            if (!label->purpose || mark->purpose == OPTIMIZER_STATE) label->purpose = mark->purpose;
            if (label->purpose != INITIAL_VALUE) return;
        } else if (mark && !label->layer) {
            label->layer = read_self(frame, mark);
            label->layer_is_inner = !met_user_frame;
        }
        met_user_frame = met_user_frame || frame_is_users(frame);
        frame = python_caller(frame);
    }
}

void label_new_tensor(struct label *label) {
    name_running_op(label->op);
    label_shape(label, pending.shape, pending.dtype);
    read_stack(label);
}

void label_element(struct label *label, const struct tensor *tensor) {
    label->purpose = ELEMENT;
    label_shape(label, tensor, tensor->dtype);
}

/* Its callers hold the GIL, so it needs no lock. */
void tfleak_mark_code(const void *code, int purpose, int self_at, bool self_is_cell) {
    if (mark_count == MAX_MARKS || find_mark(code)) return;
    marks[mark_count] = (struct mark){code, purpose, self_at, self_is_cell};
    mark_count++;
    mark_filter |= filter_bit(code);
}
