#include "elements.h"

#include "malloc_hooks.h"
#include "thread_context.h"
#include "views.h"

enum { STRING_FORM_BITS = 2, STRING_LARGE = 1, STRING_VIEW = 3, MAX_DEPTH = 3, MAX_SIBLINGS = 64 };

/* The value in a variant follows a vtable pointer. These are Variant::Value<Tensor> and
 * Variant::Value<RaggedTensorVariant>.
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/core/kernels/ragged_tensor_variant.h */
struct held_tensor {
    void *methods;
    struct tensor tensor;
};

struct held_ragged {
    void *methods;
    struct tensor values;
    struct tensor_vector splits;
};

struct walk {
    struct transfer transfer;
    int64_t bytes;
    int64_t foreign_bytes; /* the part in memory that the ledger did not see allocated */
};

enum { LARGEST_BUFFER_OBJECT = 96 };

static _Atomic int64_t drawn;

static size_t capacity_bytes(const struct tensor_vector *vector) {
    return (size_t)(vector->capacity - vector->begin) * sizeof(struct tensor);
}

static void walk_tensors(const struct tensor *begin, const struct tensor *end, bool shared,
                         int depth, struct walk *walk);

/* The Itanium C++ ABI puts a pointer to the type_info before the vtable's first entry. The name
 * is the type_info's second word.
 * https://itanium-cxx-abi.github.io/cxx-abi/abi.html#rtti */
static const char *type_name(const void *object) {
    const char *const *type_info = (*(const char *const *const *const *)object)[-1];
    return type_info ? type_info[1] : "";
}

/* Ragged and sparse elements travel as variants. */
static void walk_variant(const struct variant *variant, bool shared, int depth, struct walk *walk) {
    const void *held = variant->is_in_place ? variant->in_place : variant->on_heap;
    if (!held) return;
    const char *type = type_name(held);
    if (!strcmp(type, "N10tensorflow7Variant5ValueINS_6TensorEEE")) {
        const struct held_tensor *plain = held;
        walk_tensors(&plain->tensor, &plain->tensor + 1, shared, depth, walk);
    } else if (!strcmp(type, "N10tensorflow7Variant5ValueINS_19RaggedTensorVariantEEE")) {
        const struct held_ragged *ragged = held;
        struct transfer transfer = walk->transfer;
        transfer.shared = shared;
        block_transfer_overhead(ragged, SAMPLE_BYTES, transfer);
        block_transfer_overhead(ragged->splits.begin, capacity_bytes(&ragged->splits), transfer);
        walk_tensors(&ragged->values, &ragged->values + 1, shared, depth, walk);
        walk_tensors(ragged->splits.begin, ragged->splits.end, shared, depth, walk);
    }
}

static void walk_string(const struct tstring *string, struct transfer transfer, struct walk *walk) {
    size_t form = string->size % (1 << STRING_FORM_BITS), size;
    const void *block;
    if (form == STRING_LARGE) {
        block = string->large.text;
        size = string->large.capacity + 1;
    } else if (form == STRING_VIEW && tensorflow.shares_strings && string->view.link) {
        const struct string_owner *owner = string->view.link->owner;
        if (!owner || &owner->link != string->view.link) return;
        transfer.shared |= owner->references > 1;
        /* If malloc is hooked, the text's own block is known. Otherwise only the freeing of the
         * owner will be seen, and the text is freed with it. */
        block = heap_is_watched() ? (const void *)string->view.text : owner;
        if (heap_is_watched() && owner->text != string->view.text) return;
        size = (string->size >> STRING_FORM_BITS) + 1;
    } else {
        return;
    }
    walk->bytes += (int64_t)size;
    block_transfer_string(block, size, transfer);
}

/* 1.15 keeps a std::string of the old ABI: shared text, after its length, capacity and count. */
static void walk_legacy_string(const char *text, struct transfer transfer, struct walk *walk) {
    const struct legacy_string *string = (const struct legacy_string *)text - 1;
    if (!string->capacity) return;
    transfer.shared |= string->other_references > 0;
    walk->bytes += (int64_t)string->capacity;
    block_transfer(string, 0, transfer);
}

/* An element such as (x, x) refers to one buffer twice, and still has it to itself. */
static bool is_shared_outside_element(const struct tensor *begin, const struct tensor *end,
                                      struct tensor_buffer *buffer) {
    long others = atomic_load_explicit(&buffer->references, memory_order_relaxed);
    if (others == 1 || end - begin > MAX_SIBLINGS) return others > 1;
    for (const struct tensor *tensor = begin; tensor < end; tensor++)
        others -= tensor->buffer == buffer;
    return others > 0;
}

/* Returns whether a buffer that the ledger lacks was only skipped while detail was off. The coarse
 * samples then stand for it. TensorFlow allocates the data of each `Buffer<T>` itself.
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/core/framework/tensor.cc */
static bool was_skipped(struct tensor_buffer *root) {
    return heap_is_watched() && !ledger_loaded_late &&
           buffer_methods(root)->size(root) < COARSE_BYTES && strstr(type_name(root), "6BufferI");
}

static void walk_data(const struct tensor *tensor, struct transfer transfer, int depth,
                      struct walk *walk) {
    struct tensor_buffer *buffer = tensor->buffer;
    struct tensor_buffer *root = buffer_methods(buffer)->root_buffer(buffer);
    size_t size = buffer_methods(buffer)->size(buffer);
    transfer.view = root != buffer;
    transfer.shared |= transfer.view && root->references > 1;
    if (tensor->dtype == DT_VARIANT) {
        block_transfer_overhead(root->data, SAMPLE_BYTES, transfer);
    } else {
        walk->bytes += (int64_t)size;
        if (!block_transfer(root->data, size, transfer) && !was_skipped(root))
            walk->foreign_bytes += (int64_t)size;
    }

    bool strings = tensor->dtype == DT_STRING;
    if (tensorflow.legacy) {
        for (size_t i = 0; strings && i < size / sizeof(char *); i++)
            walk_legacy_string(((const char **)buffer->data)[i], transfer, walk);
    } else if (strings && size == (size_t)tensor->count * sizeof(struct tstring)) {
        for (int64_t i = 0; i < tensor->count; i++)
            walk_string((const struct tstring *)buffer->data + i, transfer, walk);
    } else if (tensor->dtype == DT_VARIANT && depth < MAX_DEPTH &&
               size == (size_t)tensor->count * sizeof(struct variant)) {
        for (int64_t i = 0; i < tensor->count; i++)
            walk_variant((const struct variant *)buffer->data + i, transfer.shared, depth + 1,
                         walk);
    }
}

static void walk_tensors(const struct tensor *begin, const struct tensor *end, bool shared,
                         int depth, struct walk *walk) {
    for (const struct tensor *tensor = begin; tensor < end; tensor++) {
        struct tensor_buffer *buffer = tensor->buffer;
        if (!buffer || !buffer->data) continue;
        struct transfer transfer = walk->transfer;
        transfer.shared = shared || is_shared_outside_element(begin, end, buffer);
        block_transfer_overhead(buffer, LARGEST_BUFFER_OBJECT, transfer);
        transfer.tensor = tensor;
        walk_data(tensor, transfer, depth, walk);
    }
}

int64_t element_transfer(const struct tensor *tensor, struct transfer transfer) {
    struct walk walk = {.transfer = transfer};
    walk_data(tensor, transfer, 0, &walk);
    if (transfer.refused && walk.foreign_bytes) *transfer.refused = true;
    return walk.bytes;
}

int64_t element_bytes(const struct tensor *tensor) {
    bool refused = false;
    if (tensor->dtype == DT_STRING)
        return element_transfer(tensor, (struct transfer){.refused = &refused});
    return (int64_t)buffer_methods(tensor->buffer)->size(tensor->buffer);
}

void element_deliver(const struct tensor_vector *element, int from, int to, bool from_cache,
                     bool from_map) {
    struct walk walk = {.transfer = {from, to ? to : context_line(), .from_cache = from_cache}};
    views_deliver(element, walk.transfer, from_map);
    walk_tensors(element->begin, element->end, false, 0, &walk);
    block_transfer_overhead(element->begin, capacity_bytes(element), walk.transfer);
    if (to == NO_HOLDER) {
        atomic_fetch_add_explicit(&drawn, 1, memory_order_relaxed);
        return;
    }
    struct holder *holder = &holders[to];
    atomic_fetch_add_explicit(&holder->received, 1, memory_order_relaxed);
    atomic_fetch_add_explicit(&holder->received_bytes, walk.bytes, memory_order_relaxed);
    if (walk.foreign_bytes) holder->received_foreign_bytes += walk.foreign_bytes;
    holder_changed(to);
}

void element_claim(const struct tensor *tensor, int holder) {
    struct walk walk = {.transfer = {.to = holder, .claiming = true}};
    walk_tensors(tensor, tensor + 1, false, 0, &walk);
}

int64_t tfleak_elements_drawn(void) { return drawn; }
