#include "heap_search.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include "block_table.h"

/* These offsets in PyTypeObject, PyByteArrayObject and NumPy's PyArrayObject have not moved from
 * Python 3.7 to 3.14, nor from NumPy 1 to 2.
 * https://github.com/python/cpython/blob/v3.12.0/Include/cpython/object.h */
enum { TYPE_FLAGS = 168, TYPE_TRAVERSE = 184, HAS_GC = 1 << 14 };
enum { BYTEARRAY_DATA = 32, ARRAY_DATA = 16, ARRAY_BASE = 48 };
enum { MAX_CHAIN_LENGTH = 64, MAX_UNTRACKED_DEPTH = 6, MAX_TENSOR_CHAINS = 500, UNVISITED = -4 };

struct object {
    uint32_t references, other;
    const void *type;
    int64_t length;        /* of a list */
    struct object **items; /* the same */
};

struct walk {
    const struct search_request *request;
    struct chain *chains;
    int chain_count;
    struct object **objects;      /* all that the collector tracks */
    uint32_t *slots, mask;        /* a hash table from an address to 1 + its index in `objects` */
    int32_t *external_references; /* the references to each that come from no tracked object */
    int32_t *parents;             /* an index, or ~anchor, or UNVISITED */
    int32_t *queue, queued, current;
    struct object *untracked[MAX_UNTRACKED_DEPTH]; /* the way down from `current` */
    int depth;
    int64_t bytes_due, tensors_due, tensors_per_chain;
    const void *dict_type, *tuple_type, *bytearray_type;
    int (*append)(void *list, void *object);
};

typedef int visitor(struct object *, struct walk *);

static void *field(const void *object, int offset) {
    return *(void *const *)((const char *)object + offset);
}

static void traverse(struct object *object, visitor *visit, struct walk *walk) {
    int (*method)(struct object *, visitor *, struct walk *);
    memcpy(&method, (const char *)object->type + TYPE_TRAVERSE, sizeof method);
    if (method && object != walk->request->found) method(object, visit, walk);
}

static uint32_t *slot_of(struct walk *walk, const struct object *object) {
    uint32_t slot = (uint32_t)(table_hash((uintptr_t)object) >> 32) & walk->mask;
    while (walk->slots[slot] && walk->objects[walk->slots[slot] - 1] != object)
        slot = (slot + 1) & walk->mask;
    return &walk->slots[slot];
}

static bool has_gc(const struct object *object) {
    return (uintptr_t)field(object->type, TYPE_FLAGS) & HAS_GC;
}

/* Returns an object's index in `objects`, or -1 if the collector does not track it. */
static int32_t index_of(struct walk *walk, const struct object *object) {
    return has_gc(object) ? (int32_t)*slot_of(walk, object) - 1 : -1;
}

uint64_t tfleak_block_of(const void *object) {
    if (!has_gc(object)) return tfleak_block_at(object);
    uint64_t block = 0; /* the collector's header, and a managed dict's, come first */
    for (int header = 16; header <= 32 && !block; header += 8)
        block = tfleak_block_at((const char *)object - header);
    return block;
}

static void write_chain(struct walk *walk, struct chain chain) {
    if (walk->chain_count == walk->request->room) return;
    for (int i = walk->depth - 1; i >= 0; i--, chain.length++)
        walk->append(walk->request->found, walk->untracked[i]);
    int32_t index = walk->current;
    for (; index >= 0 && chain.length < MAX_CHAIN_LENGTH;
         index = walk->parents[index], chain.length++)
        walk->append(walk->request->found, walk->objects[index]);
    /* Among garbage the parents form a cycle, so the anchor cannot be found by following them.
     * By now `external_references` holds each object's anchor instead. */
    chain.anchor = walk->external_references[walk->current];
    walk->chains[walk->chain_count++] = chain;
}

/* Counts a block's bytes, and writes a chain each time that `bytes_per_chain` have been counted. */
static void sample_block(struct walk *walk, uint64_t block, int64_t sharers) {
    int holder = block_holder(block);
    if (!block || !walk->request->wanted[holder]) return;
    int64_t interval = walk->request->bytes_per_chain;
    walk->bytes_due += block_bytes(block) / sharers;
    if (walk->bytes_due < interval) return;
    write_chain(walk, (struct chain){.holder = holder,
                                     .bytes = walk->bytes_due - walk->bytes_due % interval});
    walk->bytes_due %= interval;
}

/* Whatever refers to an untracked object gets its share of it. */
static int sample_untracked(struct object *object, struct walk *walk);

static void sample_contents(struct object *object, struct walk *walk) {
    int64_t sharers = object->references ? object->references : 1;
    walk->untracked[walk->depth++] = object;
    sample_block(walk, tfleak_block_of(object), sharers);
    if (object->type == walk->request->array_type) {
        struct object *base = field(object, ARRAY_BASE);
        if (base && base->type == object->type)
            sample_untracked(base, walk);
        else
            sample_block(walk, tfleak_block_at(field(object, ARRAY_DATA)), sharers);
    } else if (sharers == 1 &&
               (object->type == walk->dict_type || object->type == walk->tuple_type)) {
        traverse(object, sample_untracked, walk);
    } else if (object->type == walk->bytearray_type) {
        sample_block(walk, tfleak_block_at(field(object, BYTEARRAY_DATA)), sharers);
    }
    walk->depth--;
}

static int sample_untracked(struct object *object, struct walk *walk) {
    /* An object that many refer to, such as None or a name, is nobody's leak. */
    if (object->references < 1000 && walk->depth < MAX_UNTRACKED_DEPTH &&
        index_of(walk, object) < 0)
        sample_contents(object, walk);
    return 0;
}

static void sample_tracked(struct walk *walk, int32_t index) {
    struct object *object = walk->objects[walk->current = index];
    sample_block(walk, tfleak_block_of(object), 1);
    if (object->type == walk->request->tensor_type &&
        ++walk->tensors_due == walk->tensors_per_chain) {
        write_chain(walk, (struct chain){.tensors = walk->tensors_due});
        walk->tensors_due = 0;
    }
}

static int subtract_reference(struct object *object, struct walk *walk) {
    int32_t index = index_of(walk, object);
    if (index >= 0) walk->external_references[index]--;
    return 0;
}

static void enqueue(struct walk *walk, int32_t index, int32_t parent) {
    if (index < 0 || walk->parents[index] != UNVISITED) return;
    walk->parents[index] = parent;
    walk->external_references[index] = parent < 0 ? ~parent : walk->external_references[parent];
    walk->queue[walk->queued++] = index;
}

static int visit_reference(struct object *object, struct walk *walk) {
    int32_t index = index_of(walk, object);
    if (index >= 0) enqueue(walk, index, walk->current);
    return index < 0 ? sample_untracked(object, walk) : 0;
}

static void drain_queue(struct walk *walk, int32_t *done) {
    for (; *done < walk->queued; ++*done) {
        sample_tracked(walk, walk->queue[*done]);
        traverse(walk->objects[walk->current], visit_reference, walk);
    }
}

static int set_parent(struct object *object, struct walk *walk) {
    int32_t index = index_of(walk, object);
    if (index >= 0 && walk->parents[index] == UNVISITED) walk->parents[index] = walk->current;
    return 0;
}

/* Only garbage refers to garbage, so following any referrer of each leads into a cycle. */
static void sample_garbage(struct walk *walk, int32_t count) {
    int32_t garbage = 0;
    for (int32_t index = 0; index < count; index++)
        if (walk->parents[index] == UNVISITED) walk->queue[garbage++] = index;
    for (int32_t i = 0; i < garbage; i++) {
        walk->external_references[walk->current = walk->queue[i]] = FROM_CYCLE;
        traverse(walk->objects[walk->current], set_parent, walk);
    }
    for (int32_t i = 0; i < garbage; i++) {
        sample_tracked(walk, walk->queue[i]);
        traverse(walk->objects[walk->current], sample_untracked, walk);
    }
}

/* This works as the collector does. What is left of a reference count, once the references from
 * tracked objects are subtracted, comes from a running frame or from native code. See
 * subtract_refs:
 * https://github.com/python/cpython/blob/v3.12.0/Modules/gcmodule.c */
static void search(struct walk *walk, int32_t count) {
    int64_t tensors = 0;
    for (int32_t index = 0; index < count; index++) {
        struct object *object = walk->objects[index];
        *slot_of(walk, object) = (uint32_t)index + 1;
        /* Leave out the reference from `objects` itself. An immortal object's count means
         * nothing. */
        walk->external_references[index] =
            object->references > INT32_MAX ? INT32_MAX : (int32_t)object->references - 1;
        walk->parents[index] = UNVISITED;
        tensors += object->type == walk->request->tensor_type;
    }
    walk->tensors_per_chain = tensors / MAX_TENSOR_CHAINS + 1;
    for (int32_t index = 0; index < count; index++)
        traverse(walk->objects[index], subtract_reference, walk);

    int32_t done = 0;
    const struct object *roots = walk->request->roots;
    for (int64_t i = 0; i < roots->length; i++)
        enqueue(walk, index_of(walk, roots->items[i]), ~FROM_ROOT);
    drain_queue(walk, &done);
    for (int32_t index = 0; index < count; index++)
        if (walk->external_references[index] > 0) enqueue(walk, index, ~FROM_NATIVE);
    drain_queue(walk, &done);
    sample_garbage(walk, count);
}

int tfleak_search_heap(const struct search_request *request, struct chain *chains) {
    struct object *(*call)(void *, void *) = dlsym(RTLD_DEFAULT, "PyObject_CallObject");
    void (*release)(void *) = dlsym(RTLD_DEFAULT, "Py_DecRef");
    struct walk walk = {.request = request,
                        .chains = chains,
                        .dict_type = dlsym(RTLD_DEFAULT, "PyDict_Type"),
                        .tuple_type = dlsym(RTLD_DEFAULT, "PyTuple_Type"),
                        .bytearray_type = dlsym(RTLD_DEFAULT, "PyByteArray_Type"),
                        .append = dlsym(RTLD_DEFAULT, "PyList_Append")};
    struct object *all = call && release && walk.append ? call(request->get_objects, NULL) : NULL;
    if (!all) return -1;
    size_t count = (size_t)all->length, slots = 1024;
    while (slots < count + count / 2) slots *= 2;
    size_t size = (slots + 3 * count) * sizeof(uint32_t);
    /* Do not use malloc, which would keep the memory afterwards. */
    void *memory = unhooked_pages(size);
    if (memory) {
        walk.objects = all->items;
        walk.slots = memory;
        walk.mask = (uint32_t)slots - 1;
        walk.external_references = (int32_t *)walk.slots + slots;
        walk.parents = walk.external_references + count;
        walk.queue = walk.parents + count;
        search(&walk, (int32_t)count);
        munmap(memory, size);
    }
    release(all);
    return memory ? walk.chain_count : -1;
}
