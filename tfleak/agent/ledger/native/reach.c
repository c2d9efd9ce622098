#include "reach.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include "buffers.h"

/* These have not moved from Python 3.7 to 3.14, nor from NumPy 1 to 2. */
enum { TYPE_FLAGS = 168, TYPE_TRAVERSE = 184, HAS_GC = 1 << 14 };
enum { BYTEARRAY_DATA = 32, ARRAY_DATA = 16, ARRAY_BASE = 48 };
enum { LONGEST_CHAIN = 64, DEEPEST_UNTRACKED = 6, MOST_TENSORS = 500, UNSEEN = -4 };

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
    struct object **objects; /* all that the collector tracks */
    uint32_t *slots, mask;   /* from an address to 1 + its place among them */
    int32_t *outside;        /* the references to each that come from no tracked object */
    int32_t *parents;        /* a place, or ~anchor, or UNSEEN */
    int32_t *queue, queued, current;
    struct object *untracked[DEEPEST_UNTRACKED]; /* the way down from `current` */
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
    uint32_t index = (uint32_t)(table_hash((uintptr_t)object) >> 32) & walk->mask;
    while (walk->slots[index] && walk->objects[walk->slots[index] - 1] != object)
        index = (index + 1) & walk->mask;
    return &walk->slots[index];
}

static bool has_gc(const struct object *object) {
    return (uintptr_t)field(object->type, TYPE_FLAGS) & HAS_GC;
}

/* -1 for an object that the collector does not track. */
static int32_t place_of(struct walk *walk, const struct object *object) {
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
    int32_t place = walk->current;
    for (; place >= 0 && chain.length < LONGEST_CHAIN; place = walk->parents[place], chain.length++)
        walk->append(walk->request->found, walk->objects[place]);
    /* Among garbage the parents go round in a circle, so `outside` has each one's anchor by now. */
    chain.anchor = walk->outside[walk->current];
    walk->chains[walk->chain_count++] = chain;
}

static void weigh(struct walk *walk, uint64_t block, int64_t sharers) {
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
static int weigh_untracked(struct object *object, struct walk *walk);

static void weigh_within(struct object *object, struct walk *walk) {
    int64_t sharers = object->references ? object->references : 1;
    walk->untracked[walk->depth++] = object;
    weigh(walk, tfleak_block_of(object), sharers);
    if (object->type == walk->request->array_type) {
        struct object *base = field(object, ARRAY_BASE);
        if (base && base->type == object->type)
            weigh_untracked(base, walk);
        else
            weigh(walk, tfleak_block_at(field(object, ARRAY_DATA)), sharers);
    } else if (sharers == 1 &&
               (object->type == walk->dict_type || object->type == walk->tuple_type)) {
        traverse(object, weigh_untracked, walk);
    } else if (object->type == walk->bytearray_type) {
        weigh(walk, tfleak_block_at(field(object, BYTEARRAY_DATA)), sharers);
    }
    walk->depth--;
}

static int weigh_untracked(struct object *object, struct walk *walk) {
    /* What many refer to, such as None or a name, is nobody's leak. */
    if (object->references < 1000 && walk->depth < DEEPEST_UNTRACKED && place_of(walk, object) < 0)
        weigh_within(object, walk);
    return 0;
}

static void weigh_tracked(struct walk *walk, int32_t place) {
    struct object *object = walk->objects[walk->current = place];
    weigh(walk, tfleak_block_of(object), 1);
    if (object->type == walk->request->tensor_type &&
        ++walk->tensors_due == walk->tensors_per_chain) {
        write_chain(walk, (struct chain){.tensors = walk->tensors_due});
        walk->tensors_due = 0;
    }
}

static int subtract(struct object *object, struct walk *walk) {
    int32_t place = place_of(walk, object);
    if (place >= 0) walk->outside[place]--;
    return 0;
}

static void enqueue(struct walk *walk, int32_t place, int32_t parent) {
    if (place < 0 || walk->parents[place] != UNSEEN) return;
    walk->parents[place] = parent;
    walk->outside[place] = parent < 0 ? ~parent : walk->outside[parent];
    walk->queue[walk->queued++] = place;
}

static int follow(struct object *object, struct walk *walk) {
    int32_t place = place_of(walk, object);
    if (place >= 0) enqueue(walk, place, walk->current);
    return place < 0 ? weigh_untracked(object, walk) : 0;
}

static void drain(struct walk *walk, int32_t *done) {
    for (; *done < walk->queued; ++*done) {
        weigh_tracked(walk, walk->queue[*done]);
        traverse(walk->objects[walk->current], follow, walk);
    }
}

static int adopt(struct object *object, struct walk *walk) {
    int32_t place = place_of(walk, object);
    if (place >= 0 && walk->parents[place] == UNSEEN) walk->parents[place] = walk->current;
    return 0;
}

/* Only garbage refers to garbage, so following any referrer of each leads into a cycle. */
static void weigh_garbage(struct walk *walk, int32_t count) {
    int32_t garbage = 0;
    for (int32_t place = 0; place < count; place++)
        if (walk->parents[place] == UNSEEN) walk->queue[garbage++] = place;
    for (int32_t i = 0; i < garbage; i++) {
        walk->outside[walk->current = walk->queue[i]] = FROM_CYCLE;
        traverse(walk->objects[walk->current], adopt, walk);
    }
    for (int32_t i = 0; i < garbage; i++) {
        weigh_tracked(walk, walk->queue[i]);
        traverse(walk->objects[walk->current], weigh_untracked, walk);
    }
}

/* As the collector does: what is left of a reference count, once the references from tracked
 * objects are taken off, comes from a running frame or from native code. */
static void search(struct walk *walk, int32_t count) {
    int64_t tensors = 0;
    for (int32_t place = 0; place < count; place++) {
        struct object *object = walk->objects[place];
        *slot_of(walk, object) = (uint32_t)place + 1;
        /* Less the list's own. An immortal object's count is not a count. */
        walk->outside[place] =
            object->references > INT32_MAX ? INT32_MAX : (int32_t)object->references - 1;
        walk->parents[place] = UNSEEN;
        tensors += object->type == walk->request->tensor_type;
    }
    walk->tensors_per_chain = tensors / MOST_TENSORS + 1;
    for (int32_t place = 0; place < count; place++) traverse(walk->objects[place], subtract, walk);

    int32_t done = 0;
    const struct object *roots = walk->request->roots;
    for (int64_t i = 0; i < roots->length; i++)
        enqueue(walk, place_of(walk, roots->items[i]), ~FROM_ROOT);
    drain(walk, &done);
    for (int32_t place = 0; place < count; place++)
        if (walk->outside[place] > 0) enqueue(walk, place, ~FROM_NATIVE);
    drain(walk, &done);
    weigh_garbage(walk, count);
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
    /* Not from malloc, which would keep it. */
    void *memory = unhooked_pages(size);
    if (memory) {
        walk.objects = all->items;
        walk.slots = memory;
        walk.mask = (uint32_t)slots - 1;
        walk.outside = (int32_t *)walk.slots + slots;
        walk.parents = walk.outside + count;
        walk.queue = walk.parents + count;
        search(&walk, (int32_t)count);
        munmap(memory, size);
    }
    release(all);
    return memory ? walk.chain_count : -1;
}
