#include "elements.h"

#include <string.h>

enum { STRING_FORM_BITS = 2, STRING_LARGE = 1, STRING_VIEW = 3, MAX_DEPTH = 3, MAX_SIBLINGS = 64 };

/* What a variant holds begins with a vtable pointer; the value follows. */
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
    struct handover handover;
    struct element_size size;
};

static void walk_tensors(const struct tensor *begin, const struct tensor *end, bool shared,
                         int depth, struct walk *walk);

/* The Itanium ABI puts the type_info before the vtable's first entry, and its name second in it. */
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
        walk_tensors(&ragged->values, &ragged->values + 1, shared, depth, walk);
        walk_tensors(ragged->splits.begin, ragged->splits.end, shared, depth, walk);
    }
}

static void walk_string(const struct tstring *string, struct handover handover, struct walk *walk) {
    size_t form = string->size % (1 << STRING_FORM_BITS), size;
    const void *block;
    if (form == STRING_LARGE) {
        block = string->large.text;
        size = string->large.capacity + 1;
    } else if (form == STRING_VIEW && tensorflow.shares_strings && string->view.link) {
        const struct string_owner *owner = string->view.link->owner;
        if (!owner || &owner->link != string->view.link) return;
        handover.shared |= owner->references > 1;
        block = owner; /* the bytes are freed with it */
        size = string->size >> STRING_FORM_BITS;
    } else {
        return;
    }
    walk->size.bytes += (int64_t)size;
    buffer_hand_over_block(block, size, handover);
}

/* An element such as (x, x) refers to one buffer twice, and still has it to itself. */
static bool shared_beyond(const struct tensor *begin, const struct tensor *end,
                          struct tensor_buffer *buffer) {
    long others = atomic_load_explicit(&buffer->references, memory_order_relaxed);
    if (others == 1 || end - begin > MAX_SIBLINGS) return others > 1;
    for (const struct tensor *tensor = begin; tensor < end; tensor++)
        others -= tensor->buffer == buffer;
    return others > 0;
}

static void walk_tensors(const struct tensor *begin, const struct tensor *end, bool shared,
                         int depth, struct walk *walk) {
    for (const struct tensor *tensor = begin; tensor < end; tensor++) {
        struct tensor_buffer *buffer = tensor->buffer;
        if (!buffer || !buffer->data) continue;
        struct tensor_buffer *root = buffer->methods->root_buffer(buffer);
        size_t size = buffer->methods->size(buffer);
        struct handover handover = walk->handover;
        handover.view = root != buffer;
        handover.shared = shared || shared_beyond(begin, end, buffer) ||
                          (handover.view && root->references > 1);
        walk->size.bytes += (int64_t)size;
        if (!buffer_hand_over(root->data, size, handover)) walk->size.foreign_bytes += (int64_t)size;

        if (tensor->dtype == DT_STRING && size == (size_t)tensor->count * sizeof(struct tstring)) {
            for (int64_t i = 0; i < tensor->count; i++)
                walk_string((const struct tstring *)buffer->data + i, handover, walk);
        } else if (tensor->dtype == DT_VARIANT && depth < MAX_DEPTH &&
                   size == (size_t)tensor->count * sizeof(struct variant)) {
            for (int64_t i = 0; i < tensor->count; i++)
                walk_variant((const struct variant *)buffer->data + i, handover.shared, depth + 1,
                             walk);
        }
    }
}

struct element_size element_hand_over(const struct tensor_vector *element,
                                      struct handover handover) {
    struct walk walk = {.handover = handover};
    walk_tensors(element->begin, element->end, false, 0, &walk);
    return walk.size;
}
