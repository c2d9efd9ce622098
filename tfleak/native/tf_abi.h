/* The little that the ledger knows of TensorFlow's objects, as libstdc++ lays them out on 64
 * bits. tf_hooks.c checks a tensor's layout against the loaded library before it installs any
 * hook. */
#ifndef TFLEAK_TF_ABI_H
#define TFLEAK_TF_ABI_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "cxx_calls.h"

enum { DT_FLOAT = 1, DT_STRING = 7, DT_VARIANT = 21 };

/* This is std::string. With libstdc++'s old ABI it is only `text`, which points just past a
 * `legacy_string`.
 * https://gcc.gnu.org/onlinedocs/libstdc++/manual/using_dual_abi.html */
struct cxx_string {
    char *text;
    size_t length;
    char small[16];
};

struct tensor_buffer;
/* These are the entries of TensorBuffer's vtable that follow those of its base class. */
struct tensor_buffer_methods {
    size_t (*size)(const struct tensor_buffer *);
    struct tensor_buffer *(*root_buffer)(struct tensor_buffer *);
};

/* This is TensorBuffer, and the next is Tensor, which begins with its TensorShapeRep.
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/core/framework/tensor.h
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/core/framework/tensor_shape.h */
struct tensor_buffer {
    void *const *vtable;
    _Atomic long references;
    void *data;
};

struct tensor {
    uint8_t dimensions[13], dtype, rank, representation;
    int64_t count;
    struct tensor_buffer *buffer;
};

/* This is std::vector<Tensor>, which is how tf.data passes an element. */
struct tensor_vector {
    struct tensor *begin, *end, *capacity;
};

/* This header comes just before the text of a std::string of the old ABI. */
struct legacy_string {
    size_t length, capacity;
    _Atomic int other_references;
};

/* Newer versions share a string's bytes through a reference-counted owner. */
struct string_owner {
    void *methods;
    _Atomic long references;
    struct string_link {
        void *ref, *unref;
        struct string_owner *owner;
    } link;
    const char *text; /* when what it owns is a std::string */
};

/* This is one tf.string, a TF_TString. The low two bits of `size` say which member of the union
 * is in use.
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/third_party/xla/third_party/tsl/tsl/platform/ctstring_internal.h */
struct tstring {
    size_t size;
    union {
        struct {
            size_t capacity;
            char *text;
        } large;
        struct {
            char *text;
            struct string_link *link;
        } view;
    };
};

/* This is one tf.variant. Its polymorphic value is in place if it fits, and on the heap if not.
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/core/framework/variant.h */
struct variant {
    union {
        void *on_heap;
        char in_place[56];
    };
    bool is_in_place;
};

/* This holds the addresses of TensorFlow's own functions, which the hooks call, and what
 * tf_hooks.c has found out about the version. */
struct tensorflow {
    void *(*aligned_malloc)(size_t size, size_t alignment);
    void *(*aligned_new)(size_t size, size_t alignment);
    void (*aligned_delete)(void *address, size_t size, size_t alignment);
    void *(*pool_allocate)(void *pool, size_t alignment, size_t size, const void *attributes);
    void (*pool_deallocate)(void *pool, void *address);
    void (*pool_destruct)(void *pool), (*pool_destruct_whole)(void *pool),
        (*pool_delete)(void *pool);
    void *(*pool_stats)(struct result stats, void *pool);
    void (*pool_name)(struct result name, void *pool);
    size_t (*pool_size_of)(void *pool, const void *address);
    /* These belong to the pool of cuda_malloc_async. */
    void *(*async_allocate)(void *pool, size_t alignment, size_t size);
    void (*async_deallocate)(void *pool, void *address);
    void (*async_name)(struct result name, void *pool);
    void *(*adapter_allocate)(struct result memory, void *adapter, int device, uint64_t size,
                              bool retry_on_failure, int64_t memory_space);
    void (*tensor_construct)(void *tensor, void *allocator, int dtype, const void *shape);
    void (*tensor_construct_with)(void *tensor, void *allocator, int dtype, const void *shape,
                                  const void *attributes);
    void (*tensor_adopt)(void *tensor, int dtype, const void *shape, struct tensor_buffer *buffer);
    int64_t (*dimension)(const void *shape, int index);
    const uintptr_t *(*annotation)(void);
    void (*compute)(void *device, void *kernel, void *context);
    const uintptr_t *(*kernel_name)(const void *kernel); /* a string of the old ABI */
    void *assign_buffers;
    void (*describe_assignment)(struct result text, void *assignment, size_t most);
    void (*describe_with_aliases)(struct result text, void *assignment, void *aliases, size_t most);
    void (*iterator_construct)(void *iterator, const void *params);
    void *(*iterator_initialize)(struct result status, void *iterator, void *context,
                                 const void *parent, const void *prefix); /* only 2.2 has that */
    void *(*iterator_get_next)(struct result status, void *iterator, void *context,
                               struct tensor_vector *element, bool *end);
    void (*iterator_destruct)(void *iterator);
    void (*iterator_trace_name)(struct result name, void *iterator);
    void *(*copy_slice)(struct result slice, const struct tensor *whole, int64_t index);
    void (*schedule)(void *pool, void *work);
    void *(*cache_kernel)(struct result, void *, void *, void *, void *); /* for any version */
    void *(*release_gil)(void);
    void (*operator_delete)(void *address);
    size_t inherited_methods; /* in a tensor buffer's vtable */
    _Atomic bool imported;
    bool legacy;            /* up to 2.1: no iterator's constructor is exported, and no tstring */
    bool old_strings;       /* up to 2.8: the old std::string */
    bool has_no_retry_flag; /* up to 2.3: a request's first attribute has the opposite sense */
    bool follows_views;     /* the layout check has found `root_buffer` */
    bool shares_strings;    /* without this, a view's `link` is not set */
};

extern struct tensorflow tensorflow;

static inline const struct tensor_buffer_methods *buffer_methods(
    const struct tensor_buffer *buffer) {
    return (const void *)(buffer->vtable + tensorflow.inherited_methods);
}

static inline void *real_get_next(struct result status, void *iterator, void *context,
                                  struct tensor_vector *element, bool *end) {
    return CALL_RETURNING(tensorflow.iterator_get_next, result_address(status), iterator, context,
                          element, end);
}

static inline void cxx_string_destroy(struct cxx_string *string) {
    struct legacy_string *shared = (struct legacy_string *)string->text - 1;
    if (!tensorflow.old_strings && string->text != string->small)
        tensorflow.operator_delete(string->text);
    else if (tensorflow.old_strings && shared->capacity && shared->other_references-- <= 0)
        tensorflow.operator_delete(shared);
}

#endif
