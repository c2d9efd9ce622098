#include "heap_search.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>

#include "block_table.h"
#include "pointer_scan.h"

/* These offsets in PyTypeObject, PyByteArrayObject and NumPy's PyArrayObject have not moved from
 * Python 3.7 to 3.14, nor from NumPy 1 to 2.
 * https://github.com/python/cpython/blob/v3.12.0/Include/cpython/object.h */
enum { TYPE_SIZE = 32, TYPE_DEALLOC = 48, TYPE_FLAGS = 168, TYPE_TRAVERSE = 184, TYPE_BASE = 256 };
enum { HAS_GC = 1 << 14, IS_METATYPE_BIT = 31, OBJECT_HEADER = 16 };
enum { BYTEARRAY_DATA = 32, ARRAY_DATA = 16, ARRAY_BASE = 48 };
enum { MAX_CHAIN_LENGTH = 64, MAX_UNTRACKED_DEPTH = 6, MAX_TENSOR_CHAINS = 500, UNVISITED = -4 };
enum { MAX_OWNERS = 1 << 17 };
/* Native memory is scanned if this many bytes have no keeper, until a twentieth of all is left. */
enum { LEAST_WORTH_A_SCAN = 4 << 20, LEFT_UNFOUND_DIVISOR = 20 };

struct object {
    uint32_t references, other;
    const void *type;
    int64_t length;        /* of a list */
    struct object **items; /* the same */
};

/* Where the search is: a tracked object, and the untracked ones on the way down from it. */
struct position {
    int32_t index, depth;
    struct object *untracked[MAX_UNTRACKED_DEPTH];
};

struct walk {
    const struct search_request *request;
    struct chain *chains;
    int chain_count;
    struct object **objects;      /* all that the collector tracks */
    uint32_t *slots, mask;        /* a hash table from an address to 1 + its index in `objects` */
    int32_t *external_references; /* the references to each that come from no tracked object */
    int32_t *parents;             /* an index, or ~anchor, or UNVISITED */
    int32_t *queue, queued;
    struct position at;
    int64_t bytes_due, tensors_due, tensors_per_chain;
    const void *dict_type, *tuple_type, *bytearray_type, *capsule_type;
    int (*append)(void *list, void *object);
    /* The rest is for the scan of native memory. `owners` is NULL if there is none. */
    struct pointer_scan scan;
    struct position *owners; /* of the extension objects that have pointers */
    int32_t owner_count;
    int64_t bytes_to_find; /* the scan ends when this reaches 0 */
    uintptr_t builtins_start, builtins_size; /* where the interpreter has its own types */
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

static bool is_class(const struct object *object) {
    return (uintptr_t)field(object->type, TYPE_FLAGS) >> IS_METATYPE_BIT & 1;
}

/* Returns an object's index in `objects`, or -1 if the collector does not track it. */
static int32_t index_of(struct walk *walk, const struct object *object) {
    return has_gc(object) ? (int32_t)*slot_of(walk, object) - 1 : -1;
}

/* Returns the start of the recorded block that an object is in, or NULL. */
static const void *start_of(const void *object) {
    if (!has_gc(object)) return object;
    /* The collector's header, and a managed dict's, come first. */
    for (int header = 16; header <= 32; header += 8)
        if (tfleak_block_at((const char *)object - header)) return (const char *)object - header;
    return NULL;
}

uint64_t tfleak_block_of(const void *object) {
    const void *start = start_of(object);
    return start ? tfleak_block_at(start) : 0;
}

static void write_chain(struct walk *walk, struct chain chain) {
    if (walk->chain_count == walk->request->room) return;
    for (int i = walk->at.depth - 1; i >= 0; i--, chain.length++)
        walk->append(walk->request->found, walk->at.untracked[i]);
    int32_t index = walk->at.index;
    for (; index >= 0 && chain.length < MAX_CHAIN_LENGTH;
         index = walk->parents[index], chain.length++)
        walk->append(walk->request->found, walk->objects[index]);
    /* Among garbage the parents form a cycle, so the anchor cannot be found by following them.
     * By now `external_references` holds each object's anchor instead. */
    chain.anchor = walk->external_references[walk->at.index];
    walk->chains[walk->chain_count++] = chain;
}

/* Counts a block's bytes, and writes a chain each time that `bytes_per_chain` have been counted. */
static void count_bytes(struct walk *walk, int holder, int64_t bytes, bool is_native) {
    int64_t interval = walk->request->bytes_per_chain;
    walk->bytes_due += bytes;
    if (walk->bytes_due < interval) return;
    write_chain(walk, (struct chain){.holder = holder,
                                     .bytes = walk->bytes_due - walk->bytes_due % interval,
                                     .is_native = is_native});
    walk->bytes_due %= interval;
}

/* Returns whether the scan of native memory looks for a holder's blocks. It leaves out
 * TensorFlow's, because any of its objects leads to its context, and so to all its caches. */
static bool is_scanned_for(const struct walk *walk, int number) {
    const struct holder *holder = &holders[number];
    return walk->request->wanted[number] &&
           holder->tensor_bytes + holder->framework_bytes <= holder->bytes.now / 2;
}

/* Counts the current object's share of the block that starts at an address. */
static void sample_block(struct walk *walk, const void *address, int64_t sharers) {
    uint64_t block = address ? tfleak_block_at(address) : 0;
    int holder = block_holder(block);
    if (!block || !walk->request->wanted[holder]) return;
    count_bytes(walk, holder, block_bytes(block) / sharers, false);
    if (walk->owners && is_scanned_for(walk, holder)) {
        pointer_scan_exclude(&walk->scan, (uintptr_t)address);
        walk->bytes_to_find -= block_bytes(block) / sharers;
    }
}

/* Returns the size of the C struct that an extension module defines for an object, or 0 if the
 * object is of a type whose references the search follows by itself. */
static int64_t extension_struct_size(const struct walk *walk, const struct object *object) {
    const void *type = object->type;
    if (type == walk->request->array_type || type == walk->request->tensor_type) return 0;
    /* A class owns no data, and its many fields lead to stale words. */
    if (is_class(object)) return 0;
    /* All classes that are written in Python have the same tp_dealloc. */
    const void *python_dealloc = field(walk->request->python_class, TYPE_DEALLOC);
    while (field(type, TYPE_DEALLOC) == python_dealloc && field(type, TYPE_BASE))
        type = field(type, TYPE_BASE);
    bool is_builtin = (uintptr_t)type - walk->builtins_start < walk->builtins_size;
    if (is_builtin && type != walk->capsule_type) return 0;
    return (int64_t)field(type, TYPE_SIZE);
}

/* Gives the scan the pointers in the current object, if it is an extension's. */
static void add_pointers(struct walk *walk, const struct object *object) {
    if (!walk->owners) return;
    int64_t size = extension_struct_size(walk, object);
    if (size <= OBJECT_HEADER) return;
    if (walk->owner_count == MAX_OWNERS) {
        walk->scan.has_gaps = true;
        return;
    }
    if (pointer_scan_add_object(&walk->scan, object, OBJECT_HEADER, (size_t)size,
                                walk->owner_count))
        walk->owners[walk->owner_count++] = walk->at;
}

/* Whatever refers to an untracked object gets its share of it. */
static int sample_untracked(struct object *object, struct walk *walk);

static void sample_contents(struct object *object, struct walk *walk) {
    int64_t sharers = object->references ? object->references : 1;
    walk->at.untracked[walk->at.depth++] = object;
    sample_block(walk, start_of(object), sharers);
    add_pointers(walk, object);
    if (object->type == walk->request->array_type) {
        struct object *base = field(object, ARRAY_BASE);
        if (base) sample_untracked(base, walk);
        if (!base || base->type != object->type)
            sample_block(walk, field(object, ARRAY_DATA), sharers);
    } else if (sharers == 1 &&
               (object->type == walk->dict_type || object->type == walk->tuple_type)) {
        traverse(object, sample_untracked, walk);
    } else if (object->type == walk->bytearray_type) {
        sample_block(walk, field(object, BYTEARRAY_DATA), sharers);
    }
    walk->at.depth--;
}

static int sample_untracked(struct object *object, struct walk *walk) {
    /* An object that many refer to, such as None or a name, is nobody's leak. */
    if (object->references < 1000 && walk->at.depth < MAX_UNTRACKED_DEPTH &&
        index_of(walk, object) < 0)
        sample_contents(object, walk);
    return 0;
}

static void sample_tracked(struct walk *walk, int32_t index) {
    struct object *object = walk->objects[walk->at.index = index];
    sample_block(walk, start_of(object), 1);
    add_pointers(walk, object);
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
    if (index >= 0) enqueue(walk, index, walk->at.index);
    return index < 0 ? sample_untracked(object, walk) : 0;
}

static void drain_queue(struct walk *walk, int32_t *done) {
    for (; *done < walk->queued; ++*done) {
        sample_tracked(walk, walk->queue[*done]);
        traverse(walk->objects[walk->at.index], visit_reference, walk);
    }
}

static int set_parent(struct object *object, struct walk *walk) {
    int32_t index = index_of(walk, object);
    if (index >= 0 && walk->parents[index] == UNVISITED) walk->parents[index] = walk->at.index;
    return 0;
}

/* Only garbage refers to garbage, so following any referrer of each leads into a cycle. */
static void sample_garbage(struct walk *walk, int32_t count) {
    int32_t garbage = 0;
    for (int32_t index = 0; index < count; index++)
        if (walk->parents[index] == UNVISITED) walk->queue[garbage++] = index;
    for (int32_t i = 0; i < garbage; i++) {
        walk->external_references[walk->at.index = walk->queue[i]] = FROM_CYCLE;
        traverse(walk->objects[walk->at.index], set_parent, walk);
    }
    for (int32_t i = 0; i < garbage; i++) {
        sample_tracked(walk, walk->queue[i]);
        traverse(walk->objects[walk->at.index], sample_untracked, walk);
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

static void write_sought_chains(struct walk *walk) {
    for (int64_t i = 0; i < walk->request->sought_count; i++) {
        uint32_t slot = *slot_of(walk, walk->request->sought[i]);
        walk->at = (struct position){.index = (int32_t)slot - 1};
        if (slot) write_chain(walk, (struct chain){0});
    }
}

static int note_if_builtins(struct dl_phdr_info *library, size_t size, void *state) {
    (void)size;
    struct walk *walk = state;
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        uintptr_t start = library->dlpi_addr + segment->p_vaddr;
        if (segment->p_type == PT_LOAD && (uintptr_t)walk->dict_type - start < segment->p_memsz) {
            walk->builtins_start = start;
            walk->builtins_size = segment->p_memsz;
            return 1;
        }
    }
    return 0;
}

/* Prepares the scan of native memory, if there is enough to look for and it can be done. */
static void open_scan(struct walk *walk) {
    int64_t bytes = 0;
    for (int holder = 0; holder < MAX_HOLDERS; holder++)
        if (is_scanned_for(walk, holder)) bytes += holders[holder].bytes.now;
    walk->bytes_to_find = bytes - bytes / LEFT_UNFOUND_DIVISOR;
    if (walk->bytes_to_find < LEAST_WORTH_A_SCAN || !pointer_scan_open(&walk->scan)) return;
    dl_iterate_phdr(note_if_builtins, walk);
    walk->owners = unhooked_pages(MAX_OWNERS * sizeof *walk->owners);
    if (!walk->owners) pointer_scan_close(&walk->scan);
}

static bool wants_block(uint64_t block, void *walk) {
    return is_scanned_for(walk, block_holder(block));
}

static bool sample_native_block(uint64_t block, int32_t owner, void *state) {
    struct walk *walk = state;
    walk->at = walk->owners[owner];
    count_bytes(walk, block_holder(block), block_bytes(block), true);
    walk->bytes_to_find -= block_bytes(block);
    return walk->bytes_to_find > 0;
}

/* An extension need not tell the collector of a reference to an object that has no part in cycles.
 * A protobuf message refers to its arena in that way. */
static int64_t hidden_object_size(const void *type, void *state) {
    struct walk *walk = state;
    if ((uintptr_t)type - walk->builtins_start < walk->builtins_size) return 0;
    /* The word may be anything, so it is read through only if it is a tracked object. */
    const struct object *tracked = type;
    if (!*slot_of(walk, tracked)) return NOT_A_TYPE;
    if (!is_class(tracked)) return NOT_A_TYPE;
    struct object instance = {.type = type};
    return has_gc(&instance) ? 0 : extension_struct_size(walk, &instance);
}

/* Looks behind the extension objects for what the search has not found. Returns whether the scan
 * ran, and had no gaps. */
static bool run_and_close_scan(struct walk *walk) {
    if (!walk->owners) return false;
    struct scan_goal goal = {wants_block, sample_native_block, hidden_object_size, walk};
    bool is_worth_it = walk->bytes_to_find >= LEAST_WORTH_A_SCAN;
    if (is_worth_it) pointer_scan_run(&walk->scan, &goal);
    pointer_scan_close(&walk->scan);
    munmap(walk->owners, MAX_OWNERS * sizeof *walk->owners);
    return is_worth_it && !walk->scan.has_gaps;
}

int tfleak_search_heap(struct search_request *request, struct chain *chains) {
    struct object *(*call)(void *, void *) = dlsym(RTLD_DEFAULT, "PyObject_CallObject");
    void (*release)(void *) = dlsym(RTLD_DEFAULT, "Py_DecRef");
    struct walk walk = {.request = request,
                        .chains = chains,
                        .dict_type = dlsym(RTLD_DEFAULT, "PyDict_Type"),
                        .tuple_type = dlsym(RTLD_DEFAULT, "PyTuple_Type"),
                        .bytearray_type = dlsym(RTLD_DEFAULT, "PyByteArray_Type"),
                        .capsule_type = dlsym(RTLD_DEFAULT, "PyCapsule_Type"),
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
        open_scan(&walk);
        search(&walk, (int32_t)count);
        write_sought_chains(&walk);
        request->is_complete = run_and_close_scan(&walk);
        munmap(memory, size);
    }
    release(all);
    return memory ? walk.chain_count : -1;
}
