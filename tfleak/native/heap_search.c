#include "heap_search.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>

#include "block_table.h"
#include "cpu_clock.h"
#include "object_liveness.h"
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
/* A unit of work is about one cache miss. Skipping a reference that was seen is far less. */
enum { UNITS_PER_CLOCK_CHECK = 2048, UNITS_PER_OBJECT = 4, SKIPS_PER_UNIT = 16 };
/* A search in slices has room for this many objects that the job makes meanwhile. */
enum { MORE_NEW_OBJECTS = 1 << 19 };
/* There is a slot for every object in the chains. Its low bits say that what should refer to the
 * object still does, and that the object's own references have been gone through. */
enum { CONFIRMATION_SLOTS = 1 << 18, MAX_CHAINS = 2048, CONFIRMED = 1, TRAVERSED = 2 };
enum { CHECKED_AT_END = INT32_MIN }; /* in `external_references`, once the anchors are copied */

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

/* What a search in slices needs besides. */
struct slices {
    const void **types;       /* of `objects`. NULL for one that is known to have died */
    uintptr_t *confirmations; /* a hash set of the addresses of the chains' objects */
    int64_t ends_at;          /* the CPU time at which this slice is over */
    int64_t wanted_bytes;     /* what the wanted holders had when the search began */
    int32_t units;            /* of work, since the clock was last read */
    int32_t first_checked, end_checked; /* the part of the queue that this slice has checked */
    bool has_references;                /* so it may not give way now */
};

struct walk {
    const struct search_request *request;
    struct chain *chains;
    struct position *chain_ends;
    int chain_count;
    bool has_failed;
    struct slices *slices;        /* NULL if the job stands still throughout */
    struct object **objects;      /* all that the collector tracks */
    int32_t count, capacity;
    uint32_t *slots, mask;        /* a hash table from an address to 1 + its index in `objects` */
    int32_t *external_references; /* the references to each that come from no tracked object */
    int32_t *parents;             /* an index, or ~anchor, or UNVISITED */
    int32_t *queue, queued;
    struct position at;
    int64_t bytes_due, bytes_per_chain, tensors_due, tensors_per_chain;
    const void *dict_type, *tuple_type, *bytearray_type, *capsule_type;
    struct object *(*call)(void *function, void *arguments);
    void (*release)(void *object);
    int (*append)(void *list, void *object);
    /* The rest is for the scan of native memory. `owners` is NULL if there is none. */
    struct pointer_scan scan;
    struct position *owners; /* of the extension objects that have pointers */
    int32_t owner_count;
    int64_t bytes_to_find; /* the scan ends when this reaches 0 */
    uintptr_t builtins_start, builtins_size; /* where the interpreter has its own types */
};

typedef int visitor(struct object *, void *state);

static void *field(const void *object, int offset) {
    return *(void *const *)((const char *)object + offset);
}

/* Visits what an object refers to. Returns 0, or the first other value that `visit` returns. */
static int traverse(struct object *object, visitor *visit, void *state) {
    int (*method)(struct object *, visitor *, void *);
    memcpy(&method, (const char *)object->type + TYPE_TRAVERSE, sizeof method);
    return method ? method(object, visit, state) : 0;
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

static void add_to_table(struct walk *walk, int32_t index) {
    *slot_of(walk, walk->objects[index]) = (uint32_t)index + 1;
    walk->parents[index] = UNVISITED;
}

/* Like index_of, but adds an object that the job has made between two slices. */
static int32_t find_or_add(struct walk *walk, struct object *object) {
    int32_t index = index_of(walk, object);
    if (!walk->slices) return index;
    if (index < 0) {
        /* A class may be static, and then has no links to read. */
        if (!has_gc(object) || is_class(object) || !object_is_tracked(object)) return -1;
        if (walk->count == walk->capacity) {
            walk->has_failed = true;
            return -1;
        }
        walk->objects[index = walk->count++] = object;
        add_to_table(walk, index);
    }
    /* A newer object may have taken the place of one that was listed and not yet visited. */
    if (walk->parents[index] == UNVISITED) walk->slices->types[index] = object->type;
    return index;
}

static int64_t wanted_bytes(const struct walk *walk) {
    int64_t bytes = 0;
    for (int holder = 0; holder < MAX_HOLDERS; holder++)
        if (walk->request->wanted[holder]) bytes += holders[holder].bytes.now;
    return bytes;
}

/* Counts work, and returns whether the search should give way to the job. */
static bool is_slice_over(struct walk *walk, int units) {
    struct slices *slices = walk->slices;
    if (!slices || slices->has_references) return false;
    if ((slices->units += units) < UNITS_PER_CLOCK_CHECK) return false;
    slices->units = 0;
    return cpu_nanoseconds() >= slices->ends_at;
}

/* Lets the job run. Any object may have died afterwards. */
static void give_way(struct walk *walk) {
    if (walk->has_failed) return;
    struct slices *slices = walk->slices;
    struct object *result = walk->call(walk->request->give_way, NULL);
    if (result) walk->release(result);
    walk->has_failed = !result;
    slices->first_checked = slices->end_checked = 0;
    slices->ends_at = cpu_nanoseconds() + walk->request->slice_nanoseconds;
    /* What grows meanwhile is sampled more thinly, so that the room for chains lasts. */
    int64_t growth = wanted_bytes(walk) / (slices->wanted_bytes + 1);
    walk->bytes_per_chain = walk->request->bytes_per_chain * (growth > 1 ? growth : 1);
}

/* Counts work, gives way if that is due, and returns whether the search can go on. */
static bool worked(int units, void *state) {
    struct walk *walk = state;
    if (is_slice_over(walk, units)) give_way(walk);
    return !walk->has_failed;
}

/* Forgets the type of each of these objects that has died. */
static void check_alive(struct walk *walk, const int32_t *indexes, int count) {
    struct sighting sightings[MAX_SIGHTINGS] = {0};
    const void **types = walk->slices->types;
    for (int i = 0; i < count; i++) {
        /* Objects that were added later are not in the collector's order, so these are hints. */
        int32_t index = indexes[i];
        sightings[i] = (struct sighting){
            walk->objects[index], types[index], index > 0 ? walk->objects[index - 1] : NULL,
            index + 1 < walk->count ? walk->objects[index + 1] : NULL};
    }
    uint64_t alive = objects_alive(sightings, count);
    for (int i = 0; i < count; i++)
        if (!(alive >> i & 1) || !sightings[i].type) types[indexes[i]] = NULL;
}

static bool is_alive(struct walk *walk, int32_t index) {
    if (!walk->slices) return true;
    check_alive(walk, &index, 1);
    return walk->slices->types[index];
}

/* Returns whether the object at a place in the queue is alive. It checks several at a time. */
static bool is_queued_alive(struct walk *walk, int32_t place, int32_t end) {
    struct slices *slices = walk->slices;
    if (!slices) return true;
    if (place < slices->first_checked || place >= slices->end_checked) {
        slices->first_checked = place;
        slices->end_checked = end - place > MAX_SIGHTINGS ? place + MAX_SIGHTINGS : end;
        check_alive(walk, walk->queue + place, slices->end_checked - place);
    }
    return slices->types[walk->queue[place]];
}

/* How far the visit of one object's references has come. */
struct traversal {
    struct walk *walk;
    visitor *visit;
    int64_t seen, to_skip;
};

static int visit_until_slice_is_over(struct object *object, void *state) {
    struct traversal *traversal = state;
    if (traversal->seen++ < traversal->to_skip) return 0;
    traversal->visit(object, traversal->walk);
    /* Most of a slice must not go to skipping, or a very long container would never be done. */
    bool has_advanced = traversal->seen - traversal->to_skip > traversal->to_skip / SKIPS_PER_UNIT;
    return has_advanced && is_slice_over(traversal->walk, 1);
}

/* Visits what a live, tracked object refers to. A long container takes several slices. */
static void traverse_tracked(struct walk *walk, int32_t index, visitor *visit) {
    struct object *object = walk->objects[walk->at.index = index];
    if (object == walk->request->found) return;
    if (!walk->slices) {
        traverse(object, visit, walk);
        return;
    }
    struct traversal traversal = {walk, visit, 0, 0};
    while (traverse(object, visit_until_slice_is_over, &traversal)) {
        give_way(walk);
        if (walk->has_failed || !is_alive(walk, index)) return;
        traversal = (struct traversal){walk, visit, .to_skip = traversal.seen};
    }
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

/* Notes a chain that ends at the current position. Its objects are listed when the search ends. */
static void write_chain(struct walk *walk, struct chain chain) {
    if (walk->chain_count == walk->request->room) {
        walk->has_failed |= walk->slices != NULL; /* the job has outgrown the sample */
        return;
    }
    /* Among garbage the parents form a cycle, so the anchor cannot be found by following them.
     * By now `external_references` holds each object's anchor instead. */
    chain.anchor = walk->external_references[walk->at.index];
    walk->chain_ends[walk->chain_count] = walk->at;
    walk->chains[walk->chain_count++] = chain;
}

/* Counts a block's bytes, and writes a chain each time that `bytes_per_chain` have been counted. */
static void count_bytes(struct walk *walk, int holder, int64_t bytes, bool is_native) {
    int64_t interval = walk->bytes_per_chain;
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
static int sample_untracked(struct object *object, void *state);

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

static int sample_untracked(struct object *object, void *state) {
    struct walk *walk = state;
    if (walk->slices) walk->slices->units++;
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

static int subtract_reference(struct object *object, void *state) {
    struct walk *walk = state;
    int32_t index = index_of(walk, object);
    if (index >= 0 && walk->parents[index] == UNVISITED) walk->external_references[index]--;
    return 0;
}

static void enqueue(struct walk *walk, int32_t index, int32_t parent) {
    if (index < 0 || walk->parents[index] != UNVISITED) return;
    walk->parents[index] = parent;
    walk->external_references[index] = parent < 0 ? ~parent : walk->external_references[parent];
    walk->queue[walk->queued++] = index;
}

static int visit_reference(struct object *object, void *state) {
    struct walk *walk = state;
    int32_t index = find_or_add(walk, object);
    if (index >= 0) enqueue(walk, index, walk->at.index);
    return index < 0 ? sample_untracked(object, walk) : 0;
}

typedef void action(struct walk *walk, int32_t index);

/* Does something with each live object in a part of the queue. The part may grow meanwhile. */
static void for_each_queued(struct walk *walk, int32_t first, const int32_t *end, action *act) {
    if (walk->slices) walk->slices->end_checked = 0; /* this part may have been refilled */
    for (int32_t place = first; place < *end && worked(UNITS_PER_OBJECT, walk); place++)
        if (is_queued_alive(walk, place, *end)) act(walk, walk->queue[place]);
}

static void visit_tracked(struct walk *walk, int32_t index) {
    sample_tracked(walk, index);
    traverse_tracked(walk, index, visit_reference);
}

static void visit_roots(struct walk *walk, const struct object *roots) {
    for (int64_t i = 0; i < roots->length; i++)
        enqueue(walk, find_or_add(walk, roots->items[i]), ~FROM_ROOT);
    int32_t end = walk->queued;
    for_each_queued(walk, 0, &end, visit_tracked);
}

/* Gets the roots and visits them in one slice, since some are copies that die with their list. */
static void visit_present_roots(struct walk *walk) {
    give_way(walk);
    struct object *roots = walk->has_failed ? NULL : walk->call(walk->request->get_roots, NULL);
    if (!roots) {
        walk->has_failed = true;
        return;
    }
    walk->slices->has_references = true;
    visit_roots(walk, roots);
    for (int64_t i = 0; i < roots->length; i++) {
        int32_t index = index_of(walk, roots->items[i]);
        if (index >= 0 && roots->items[i]->references == 1) walk->slices->types[index] = NULL;
    }
    walk->release(roots);
    walk->slices->has_references = false;
    give_way(walk);
}

/* Lists the objects that have not been visited in the queue's free part, and returns their end. */
static int32_t list_unvisited(struct walk *walk) {
    int32_t end = walk->queued;
    for (int32_t index = 0; index < walk->count; index++)
        if (walk->parents[index] == UNVISITED) walk->queue[end++] = index;
    return end;
}

static void read_reference_count(struct walk *walk, int32_t index) {
    uint32_t references = walk->objects[index]->references;
    int32_t own = walk->slices ? 0 : 1; /* the one from the list of all objects */
    /* An immortal object's count means nothing. */
    walk->external_references[index] =
        references > INT32_MAX ? INT32_MAX : (int32_t)references - own;
}

static void subtract_references(struct walk *walk, int32_t index) {
    traverse_tracked(walk, index, subtract_reference);
}

/* This works as the collector does, on the objects that the roots do not lead to. What is left of a
 * reference count, once the references from those are subtracted, comes from a running frame or
 * from native code. See subtract_refs:
 * https://github.com/python/cpython/blob/v3.12.0/Modules/gcmodule.c */
static void visit_from_native_code(struct walk *walk) {
    int32_t first = walk->queued, end = list_unvisited(walk);
    for_each_queued(walk, first, &end, read_reference_count);
    for_each_queued(walk, first, &end, subtract_references);
    for (int32_t place = first; place < end; place++)
        if (walk->external_references[walk->queue[place]] > 0)
            enqueue(walk, walk->queue[place], ~FROM_NATIVE);
    for_each_queued(walk, first, &walk->queued, visit_tracked);
}

static int set_parent(struct object *object, void *state) {
    struct walk *walk = state;
    int32_t index = index_of(walk, object);
    if (index >= 0 && walk->parents[index] == UNVISITED) walk->parents[index] = walk->at.index;
    return 0;
}

static void link_garbage(struct walk *walk, int32_t index) {
    traverse_tracked(walk, index, set_parent);
}

static void sample_piece_of_garbage(struct walk *walk, int32_t index) {
    sample_tracked(walk, index);
    traverse_tracked(walk, index, sample_untracked);
}

/* Only garbage refers to garbage, so following any referrer of each leads into a cycle. */
static void sample_garbage(struct walk *walk) {
    int32_t first = walk->queued, end = list_unvisited(walk);
    for (int32_t place = first; place < end; place++)
        walk->external_references[walk->queue[place]] = FROM_CYCLE;
    for_each_queued(walk, first, &end, link_garbage);
    for_each_queued(walk, first, &end, sample_piece_of_garbage);
}

static void search(struct walk *walk) {
    int64_t tensors = 0;
    for (int32_t index = 0; index < walk->count && worked(1, walk); index++) {
        add_to_table(walk, index);
        const void *type = walk->slices ? walk->slices->types[index] : walk->objects[index]->type;
        tensors += type == walk->request->tensor_type;
    }
    walk->tensors_per_chain = tensors / MAX_TENSOR_CHAINS + 1;

    if (walk->slices)
        visit_present_roots(walk);
    else
        visit_roots(walk, walk->request->roots);
    int32_t after_roots = 0;
    while (after_roots < walk->queued && walk->parents[walk->queue[after_roots]] < 0) after_roots++;
    for_each_queued(walk, after_roots, &walk->queued, visit_tracked);
    if (!walk->has_failed) visit_from_native_code(walk);
    if (!walk->has_failed) sample_garbage(walk);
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
    int32_t index = (int32_t)*slot_of(walk, tracked) - 1;
    if (index < 0 || !is_alive(walk, index)) return NOT_A_TYPE;
    if (!is_class(tracked)) return NOT_A_TYPE;
    struct object instance = {.type = type};
    return has_gc(&instance) ? 0 : extension_struct_size(walk, &instance);
}

/* Looks behind the extension objects for what the search has not found. Returns whether the scan
 * ran, and had no gaps. */
static bool run_and_close_scan(struct walk *walk) {
    if (!walk->owners) return false;
    struct scan_goal goal = {wants_block, sample_native_block, hidden_object_size, worked, walk};
    bool is_worth_it = walk->bytes_to_find >= LEAST_WORTH_A_SCAN && !walk->has_failed;
    if (is_worth_it) pointer_scan_run(&walk->scan, &goal);
    pointer_scan_close(&walk->scan);
    munmap(walk->owners, MAX_OWNERS * sizeof *walk->owners);
    return is_worth_it && !walk->scan.has_gaps;
}

/* Does what is_alive does, but asks the kernel only once. Many chains have the same objects. */
static bool is_alive_at_end(struct walk *walk, int32_t index) {
    if (walk->external_references[index] == CHECKED_AT_END) return true;
    if (!is_alive(walk, index)) return false;
    walk->external_references[index] = CHECKED_AT_END;
    return true;
}

static uintptr_t *confirmation_of(struct walk *walk, const struct object *object) {
    uintptr_t *slots = walk->slices->confirmations, address = (uintptr_t)object;
    uint32_t slot = (uint32_t)(table_hash(address) >> 32) % CONFIRMATION_SLOTS;
    while (slots[slot] && (slots[slot] & ~(uintptr_t)(CONFIRMED | TRAVERSED)) != address)
        slot = (slot + 1) % CONFIRMATION_SLOTS;
    return &slots[slot];
}

/* Confirms an object of a chain, which the current object refers to. If it is untracked, this goes
 * on as sample_contents does. */
static int confirm(struct object *object, void *state) {
    struct walk *walk = state;
    uintptr_t *confirmation = confirmation_of(walk, object);
    if (!*confirmation || *confirmation & CONFIRMED) return 0;
    int32_t index = index_of(walk, object);
    if (index >= 0 && walk->slices->types[index]) {
        if (walk->parents[index] == walk->at.index) *confirmation |= CONFIRMED;
        return 0;
    }
    *confirmation |= CONFIRMED;
    if (object->type == walk->dict_type || object->type == walk->tuple_type)
        traverse(object, confirm, walk);
    else if (object->type == walk->request->array_type && field(object, ARRAY_BASE))
        confirm(field(object, ARRAY_BASE), walk);
    return 0;
}

/* A collection stops tracking a tuple or dict that has only plain values. So the last tracked
 * objects of a chain are taken for untracked ones, for as long as they seem to have died. */
static void start_at_live_object(struct walk *walk, struct position *end) {
    while (end->depth < MAX_UNTRACKED_DEPTH && walk->parents[end->index] >= 0 &&
           !is_alive_at_end(walk, end->index)) {
        memmove(end->untracked + 1, end->untracked, (size_t)end->depth++ * sizeof *end->untracked);
        end->untracked[0] = walk->objects[end->index];
        end->index = walk->parents[end->index];
    }
}

static void add_to_confirmations(struct walk *walk, const struct position *end) {
    for (int i = 0; i < end->depth; i++)
        *confirmation_of(walk, end->untracked[i]) = (uintptr_t)end->untracked[i];
    int32_t index = end->index;
    for (int length = 0; index >= 0 && length < MAX_CHAIN_LENGTH; length++) {
        *confirmation_of(walk, walk->objects[index]) = (uintptr_t)walk->objects[index];
        index = walk->parents[index];
    }
}

/* Returns whether a tracked object of a chain still leads to the next. That is the only proof that
 * an untracked object is alive, and that a tracked one is not a newer object in its place. */
static bool still_leads_to(struct walk *walk, int32_t index, const struct object *next) {
    if (!walk->slices) return true;
    if (!is_alive_at_end(walk, index)) return false;
    uintptr_t *confirmation = confirmation_of(walk, walk->objects[index]);
    if (!(*confirmation & TRAVERSED)) {
        *confirmation |= TRAVERSED;
        traverse(walk->objects[walk->at.index = index], confirm, walk);
    }
    return *confirmation_of(walk, next) & CONFIRMED;
}

/* Appends a chain's objects to `found`. Returns false if it had to stop at a broken link. */
static bool list_chain(struct walk *walk, struct chain *chain, const struct position *end) {
    for (int i = end->depth - 1; i >= 0; i--, chain->length++) {
        if (!still_leads_to(walk, end->index, end->untracked[i])) return false;
        walk->append(walk->request->found, end->untracked[i]);
    }
    int32_t index = end->index;
    if (!is_alive_at_end(walk, index)) return false;
    while (true) {
        walk->append(walk->request->found, walk->objects[index]);
        int32_t parent = walk->parents[index];
        if (++chain->length == MAX_CHAIN_LENGTH) return true;
        /* Garbage hangs on a cycle. What has no parent was only moved by the job meanwhile. */
        if (parent < 0) return parent != UNVISITED || !walk->slices;
        if (!still_leads_to(walk, parent, walk->objects[index])) return false;
        index = parent;
    }
}

static void list_chains(struct walk *walk) {
    if (walk->slices) give_way(walk);
    if (walk->has_failed) return;
    for (int chain = 0; walk->slices && chain < walk->chain_count; chain++) {
        start_at_live_object(walk, &walk->chain_ends[chain]);
        add_to_confirmations(walk, &walk->chain_ends[chain]);
    }
    for (int chain = 0; chain < walk->chain_count; chain++)
        if (!list_chain(walk, &walk->chains[chain], &walk->chain_ends[chain]))
            walk->chains[chain].anchor = FROM_GONE;
}

/* Returns the next part of a block of memory. */
static void *take(char **memory, size_t size) {
    *memory += size;
    return *memory - size;
}

/* Maps the tables in one block. Returns it and sets its size, or returns NULL. This does not use
 * malloc, which would keep the memory afterwards. Pages that are not used cost nothing. */
static void *map_tables(struct walk *walk, size_t *size) {
    size_t capacity = (size_t)walk->capacity, slots = 1024;
    while (slots < capacity + capacity / (walk->slices ? 8 : 2)) slots *= 2;
    size_t ends_size = MAX_CHAINS * sizeof *walk->chain_ends;
    size_t pointers = walk->slices ? 2 * capacity + CONFIRMATION_SLOTS : 0;
    *size = ends_size + pointers * sizeof(void *) + (slots + 3 * capacity) * sizeof(int32_t);
    char *memory = unhooked_pages(*size), *rest = memory;
    if (!memory) return NULL;
    walk->chain_ends = take(&rest, ends_size);
    if (walk->slices) {
        walk->objects = take(&rest, capacity * sizeof(void *));
        walk->slices->types = take(&rest, capacity * sizeof(void *));
        walk->slices->confirmations = take(&rest, CONFIRMATION_SLOTS * sizeof(void *));
    }
    walk->slots = take(&rest, slots * sizeof(int32_t));
    walk->mask = (uint32_t)slots - 1;
    walk->external_references = take(&rest, capacity * sizeof(int32_t));
    walk->parents = take(&rest, capacity * sizeof(int32_t));
    walk->queue = take(&rest, capacity * sizeof(int32_t));
    return memory;
}

/* Copies the objects' addresses and types from the list of them all, and lets go of the objects. */
static void begin_slices(struct walk *walk, struct object *all) {
    for (int32_t index = 0; index < walk->count; index++) {
        struct object *object = walk->objects[index] = all->items[index];
        walk->slices->types[index] = object->type;
        walk->release(object);
    }
    all->length = 0;
    /* This fails on Python 3.7, and where a process may not read itself through the kernel. */
    struct sighting known = {.object = all, .type = all->type};
    walk->has_failed = !objects_alive(&known, 1);
    walk->release(all);
    walk->slices->wanted_bytes = wanted_bytes(walk);
    give_way(walk);
}

int tfleak_search_heap(struct search_request *request, struct chain *chains) {
    struct slices slices = {0};
    struct walk walk = {.request = request,
                        .chains = chains,
                        .slices = request->give_way ? &slices : NULL,
                        .bytes_per_chain = request->bytes_per_chain,
                        .dict_type = dlsym(RTLD_DEFAULT, "PyDict_Type"),
                        .tuple_type = dlsym(RTLD_DEFAULT, "PyTuple_Type"),
                        .bytearray_type = dlsym(RTLD_DEFAULT, "PyByteArray_Type"),
                        .capsule_type = dlsym(RTLD_DEFAULT, "PyCapsule_Type"),
                        .call = dlsym(RTLD_DEFAULT, "PyObject_CallObject"),
                        .release = dlsym(RTLD_DEFAULT, "Py_DecRef"),
                        .append = dlsym(RTLD_DEFAULT, "PyList_Append")};
    if (!walk.call || !walk.release || !walk.append || request->room > MAX_CHAINS) return -1;
    struct object *all = walk.call(request->get_objects, NULL);
    if (!all) return -1;
    walk.objects = all->items;
    walk.count = (int32_t)all->length;
    walk.capacity = walk.slices ? walk.count + MORE_NEW_OBJECTS : walk.count;
    size_t size;
    void *tables = map_tables(&walk, &size);
    if (!tables) {
        walk.release(all);
        return -1;
    }
    if (walk.slices) begin_slices(&walk, all);
    open_scan(&walk);
    search(&walk);
    write_sought_chains(&walk);
    request->is_complete = run_and_close_scan(&walk);
    list_chains(&walk);
    munmap(tables, size);
    if (!walk.slices) walk.release(all);
    return walk.has_failed ? -1 : walk.chain_count;
}
