#include "iterators.h"

#include <dlfcn.h>

#include "elements.h"
#include "libc_compat.h"
#include "thread_context.h"
#include "views.h"

enum { UNRESOLVED = -1, MAX_ITERATORS = 1 << 20, MAX_UNNAMED_RUN = 16, RECENT_BITS = 10 };
enum { MAX_INNER_STAGES = 32 }; /* between a source and the flat_map that it is an input of */

struct tensor_range {
    const struct tensor *begin, *end;
};

struct iterator {
    _Atomic(const void *) self;
    _Atomic(struct iterator *) parent; /* the one that asks this one for elements */
    struct iterator *next_unused;
    uintptr_t id; /* TensorFlow's own id, which is a second key for an adopted iterator */
    _Atomic int holder;
    _Atomic int input; /* for an unnamed one, the nearest named stage that feeds it */
    _Atomic bool started;
    _Atomic bool counted; /* in its holder's `iterators` */
    _Atomic int64_t queued;
    struct tensor_range sliced; /* a source's tensors, if it is an input of a flat_map */
    bool queues, is_cache, is_map;
    char kind[KIND_SIZE];
};

/* Records are reused and never unmapped, so a parent that is gone can miscount but not crash. */
static struct iterator *records, *unused;
static size_t records_taken;
static pthread_mutex_t records_lock = PTHREAD_MUTEX_INITIALIZER;
static struct table by_address;
static _Atomic(struct iterator *)
    recent[1 << RECENT_BITS]; /* a cache that spares most elements a lock */

/* These are the tensors that this thread has seen a source slice for its first element. */
static THREAD_LOCAL struct tensor_range first_sliced;

static struct iterator *take_record(void) {
    pthread_mutex_lock(&records_lock);
    if (!records) records = unhooked_pages(MAX_ITERATORS * sizeof *records);
    struct iterator *record = unused;
    if (record)
        unused = record->next_unused;
    else if (records && records_taken < MAX_ITERATORS)
        record = &records[records_taken++];
    pthread_mutex_unlock(&records_lock);
    return record;
}

static void return_record(struct iterator *record) {
    pthread_mutex_lock(&records_lock);
    record->next_unused = unused;
    unused = record;
    pthread_mutex_unlock(&records_lock);
}

static struct iterator *find_iterator(const void *self) {
    _Atomic(struct iterator *) *slot = &recent[table_hash((uintptr_t)self) >> (64 - RECENT_BITS)];
    struct iterator *iterator = *slot;
    if (self && iterator && iterator->self == self) return iterator;
    return *slot = (struct iterator *)(uintptr_t)table_get(&by_address, (uintptr_t)self);
}

/* The trace name reads "Iterator::Root::Shuffle#name=NAME,shapes=...". Where TensorFlow merged
 * stages, NAME is "fused(a,b)", and the first of them stands for all. Before 2.7 there is none. */
static void parse_trace_name(struct iterator *iterator, const char *trace_name) {
    const char *fields = strchrnul(trace_name, '#');
    const char *kind = fields;
    while (kind > trace_name && kind[-1] != ':') kind--;
    size_t length = strcspn(kind, "[#");
    if (length >= KIND_SIZE) length = KIND_SIZE - 1;
    memcpy(iterator->kind, kind, length);
    iterator->kind[length] = '\0';
    iterator->is_cache = starts_with(kind, "MemoryCache");
    iterator->is_map = !strcmp(iterator->kind, "Map") || starts_with(kind, "ParallelMap");
    iterator->queues = starts_with(kind, "Shuffle") || starts_with(kind, "Prefetch") ||
                       starts_with(kind, "ParallelMap");

    const char *name = starts_with(fields, "#name=") ? fields + strlen("#name=") : "";
    while (starts_with(name, "fused(")) name += strlen("fused(");
    int holder = holder_find_by_name(name, strcspn(name, ",)#"));
    if (!holder) holder = UNRESOLVED;
    /* The root holds nothing, though some versions give it the name of the last stage. */
    if (!strcmp(iterator->kind, "Root")) holder = NO_HOLDER;
    iterator->holder = holder;
}

static bool insert_if_absent(uintptr_t key, struct iterator *iterator) {
    uint64_t *entry = table_lock(&by_address, key, true);
    if (!entry) return false;
    bool is_first = !*entry;
    if (is_first) *entry = (uintptr_t)iterator;
    table_unlock(&by_address, key);
    return is_first;
}

static struct iterator *track(const void *self, const char *trace_name) {
    struct iterator *iterator = take_record();
    if (!iterator) return NULL;
    iterator->id = 0;
    iterator->parent = NULL;
    iterator->input = NO_HOLDER;
    iterator->counted = iterator->started = false;
    iterator->queued = 0;
    iterator->sliced = (struct tensor_range){0};
    parse_trace_name(iterator, trace_name);
    if (!insert_if_absent((uintptr_t)self, iterator)) {
        return_record(iterator);
        return NULL;
    }
    iterator->self = self;
    return iterator;
}

/* Until the derived constructor runs, BuildTraceMeName reaches only the base class's methods, so
 * it takes no lock and reads no half-built state. */
void hook_iterator_construct(void *self, const void *params) {
    tensorflow.iterator_construct(self, params);
    if (ledger_is_idle()) return;
    struct cxx_string trace_name;
    CALL_RETURNING(tensorflow.iterator_trace_name, &trace_name, self);
    track(self, trace_name.text);
    cxx_string_destroy(&trace_name);
}

static enum storage storage_of(const struct iterator *iterator) {
    if (iterator->is_cache) return STORES_FOR_GOOD;
    if (starts_with(iterator->kind, "Shuffle")) return STORES_AT_RANDOM;
    if (iterator->queues) return STORES_IN_ORDER;
    if (strstr(iterator->kind, "Window") || strstr(iterator->kind, "Batch")) return STORES_GROUPS;
    return STORES_NOTHING;
}

/* Counts an iterator for its holder. A stage may be several nested iterators, as a cache is, and
 * then only the outermost counts. */
static void count_iterator(struct iterator *iterator, int holder) {
    struct iterator *parent = iterator->parent;
    if (holder == NO_HOLDER || (parent && parent->holder == holder)) return;
    iterator->counted = true;
    holders[holder].only_stores = stage_only_stores(iterator->kind);
    holders[holder].storage = storage_of(iterator);
    holders[holder].iterators_made++;
    holder_add(holder, &holders[holder].iterators, +1);
}

static void set_parent(struct iterator *iterator, struct iterator *parent) {
    iterator->parent = parent;
    int holder = iterator->holder;
    if (holder <= NO_HOLDER) return;
    count_iterator(iterator, holder);
    for (int i = 0; i < MAX_UNNAMED_RUN && parent && parent->holder == UNRESOLVED; i++) {
        parent->input = holder;
        parent = parent->parent;
    }
}

void *hook_iterator_initialize(struct result status, void *self, void *iterator_context,
                               const void *parent, const void *prefix) {
    struct iterator *iterator = find_iterator(self);
    if (iterator) set_parent(iterator, find_iterator(parent));
    return CALL_RETURNING(tensorflow.iterator_initialize, result_address(status), self,
                          iterator_context, parent, prefix);
}

static uintptr_t number_after(const char *text, const char *field) {
    const char *found = strstr(text, field);
    return found ? leading_number(found + strlen(field)) : 0;
}

/* An iterator begins with a vtable, which is in a library. dladdr is slow, so it is asked once. */
static bool is_an_iterator(const void *self) {
    static _Atomic int answer;
    Dl_info library;
    if (!answer) answer = dladdr(*(void *const *)self, &library) ? 1 : -1;
    return answer > 0;
}

/* Starts to track an iterator that is older than the ledger, provided that its parent is
 * tracked. Calling BuildTraceMeName here is safe, because TensorFlow's profiler does so at the
 * same point. */
static struct iterator *adopt(void *self) {
    if (!ledger_loaded_late || !is_an_iterator(self)) return NULL;
    struct cxx_string name;
    CALL_RETURNING(tensorflow.iterator_trace_name, &name, self);
    uintptr_t id = number_after(name.text, ",id="),
              parent_id = number_after(name.text, ",parent_id=");
    struct iterator *parent = (struct iterator *)(uintptr_t)table_get(&by_address, parent_id);
    struct iterator *iterator = id && (parent || !parent_id) ? track(self, name.text) : NULL;
    cxx_string_destroy(&name);
    if (!iterator) return NULL;
    set_parent(iterator, parent);
    if (insert_if_absent(id, iterator)) iterator->id = id;
    return iterator;
}

/* Returns an iterator's holder. An unnamed iterator is identified by its input, which exists by
 * the time of its first element. A source has no input, and is identified by the stage that it
 * feeds. */
static int resolve_holder(struct iterator *iterator) {
    if (!iterator) return NO_HOLDER;
    int holder = iterator->holder;
    if (holder != UNRESOLVED) return holder;
    struct iterator *parent = iterator->parent;
    int neighbour = iterator->input;
    /* A positive neighbour is the holder that feeds this one. A negated one is fed by it. */
    if (neighbour == NO_HOLDER && parent && parent->holder > NO_HOLDER) neighbour = -parent->holder;
    /* A cache is two nested iterators, and one stage. */
    bool is_inner = starts_with(iterator->kind, "MemoryCacheImpl");
    int resolved = is_inner ? context.stage : holder_for_unnamed_stage(iterator->kind, neighbour);
    if (!atomic_compare_exchange_strong(&iterator->holder, &holder, resolved)) return holder;
    if (!is_inner) count_iterator(iterator, resolved);
    return resolved;
}

static void count_queued(struct iterator *iterator, int holder, int change) {
    if (!iterator || !iterator->queues) return;
    atomic_fetch_add_explicit(&iterator->queued, change, memory_order_relaxed);
    holder_add(holder, &holders[holder].queued, change);
}

static void deliver(struct iterator *iterator, const struct tensor_vector *element) {
    struct iterator *parent = iterator->parent;
    int from = resolve_holder(iterator), to = resolve_holder(parent);
    if (from == to) return;
    count_queued(iterator, from, -1);
    count_queued(parent, to, +1);
    element_deliver(element, from, to, iterator->is_cache, iterator->is_map);
}

/* Returns the flat_map or interleave of which this iterator is an input, or NO_HOLDER. */
static int outer_stage(struct iterator *iterator) {
    struct iterator *outer = iterator->parent;
    for (int i = 0; outer && i < MAX_INNER_STAGES; i++, outer = outer->parent) {
        bool interleaves = strstr(outer->kind, "Interleave") && !strstr(outer->kind, "Directed");
        if (interleaves || starts_with(outer->kind, "FlatMap")) return resolve_holder(outer);
    }
    return NO_HOLDER;
}

/* This is the only moment at which a source shows its data, wherever that came from. It slices
 * each tensor of a vector in turn, which its dataset keeps until the iterator has been destroyed.
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/core/kernels/data/tensor_slice_dataset_op.cc */
void *hook_copy_slice(struct result slice, const struct tensor *whole, int64_t index) {
    if (context.starts_source && context.stage) {
        if (whole != first_sliced.end) first_sliced.begin = whole;
        first_sliced.end = whole + 1;
    }
    return CALL_RETURNING(tensorflow.copy_slice, result_address(slice), whole, index);
}

/* Accounts for a source's data, once it has made its first element. */
static void start_source(struct iterator *iterator, int holder,
                         const struct tensor_vector *element) {
    struct tensor_range sliced = first_sliced;
    first_sliced = (struct tensor_range){0};
    int outer = outer_stage(iterator);
    if (outer != NO_HOLDER) {
        iterator->sliced = sliced;
        views_open_input(sliced.begin, sliced.end, element, holder, outer);
    }
    for (const struct tensor *whole = sliced.begin; whole < sliced.end; whole++)
        element_claim(whole, holder);
}

/* If the status were ever returned in a register, the call would still pass through. On x86-64
 * `self` would be some other argument, and would not be found. */
void *hook_iterator_get_next(struct result status, void *self, void *iterator_context,
                             struct tensor_vector *element, bool *end) {
    struct iterator *iterator = NULL;
    if (!ledger_is_idle()) {
        iterator = find_iterator(self);
        if (!iterator) iterator = adopt(self);
    }
    if (!iterator) return real_get_next(status, self, iterator_context, element, end);
    int holder = resolve_holder(iterator);
    SCOPE_GUARD(struct context, before, context_enter(holder), context_restore);
    if (!atomic_load_explicit(&iterator->started, memory_order_relaxed)) {
        iterator->started = true;
        context.starts_source = starts_with(iterator->kind, "TensorSlice");
    }
    void *result = real_get_next(status, self, iterator_context, element, end);
    if (context.starts_source) start_source(iterator, holder, element);
    before = context_after(before, resolve_holder(iterator->parent));
    context = before;
    /* GetNext leaves the element empty at the end of the data and after most errors. */
    if (element->begin != element->end) deliver(iterator, element);
    return result;
}

void hook_iterator_destruct(void *self) {
    struct iterator *iterator =
        (struct iterator *)(uintptr_t)table_take(&by_address, (uintptr_t)self);
    if (iterator) {
        iterator->self = NULL;
        table_take(&by_address, iterator->id);
        views_close_input(iterator->sliced.begin, iterator->sliced.end);
        int holder = iterator->holder;
        if (holder > NO_HOLDER) {
            holder_add(holder, &holders[holder].queued, -iterator->queued);
            if (iterator->counted) holder_add(holder, &holders[holder].iterators, -1);
        }
        return_record(iterator);
    }
    tensorflow.iterator_destruct(self);
}

static void chain_record(struct slot slot, void *chain) {
    struct iterator *iterator = (struct iterator *)(uintptr_t)slot.value;
    if (slot.key != (uintptr_t)iterator->self) return;
    iterator->self = NULL;
    iterator->next_unused = *(struct iterator **)chain;
    *(struct iterator **)chain = iterator;
}

void iterators_reset(void) {
    struct iterator *chain = NULL;
    table_clear(&by_address, chain_record, &chain);
    while (chain) {
        struct iterator *next = chain->next_unused;
        return_record(chain);
        chain = next;
    }
}

void iterators_lock_for_fork(void) {
    pthread_mutex_lock(&records_lock);
    table_lock_all(&by_address);
}

void iterators_unlock_after_fork(void) {
    table_unlock_all(&by_address);
    pthread_mutex_unlock(&records_lock);
}

/* The rest of this file is for TensorFlow up to 2.1. */

enum { PREFIX_METHOD = 5, MAX_PREFIX = 1024 };

/* Returns the holder for a legacy iterator's prefix, such as
 * "Iterator::Model::Interleave::Shuffle". The root holds nothing, and the caller has dropped any
 * index, such as "[3]". */
static int holder_of_prefix(const char *prefix, size_t length) {
    uintptr_t key = fingerprint(prefix, length, PREFIX_KEYS);
    int holder = (int)table_get(&holder_keys, key);
    if (holder) return holder;
    const char *colon = memrchr(prefix, ':', length);
    if (!colon || colon == prefix) return NO_HOLDER;
    int parent = holder_of_prefix(prefix, (size_t)(colon - 1 - prefix));
    char kind[KIND_SIZE] = "";
    size_t size = (size_t)(prefix + length - colon - 1);
    memcpy(kind, colon + 1, size < KIND_SIZE ? size : KIND_SIZE - 1);
    /* A cache is two nested iterators, and one stage. */
    bool inner = parent && starts_with(kind, "MemoryCache") &&
                 starts_with(holders[parent].kind, "MemoryCache");
    /* The neighbour is negated to say that it is downstream. */
    holder = inner ? parent : holder_for_unnamed_stage(kind, -parent);
    holders[holder].only_stores = holder && stage_only_stores(kind);
    holder_changed(holder);
    uint64_t *entry = table_lock(&holder_keys, key, true);
    if (entry) {
        *entry = (uint64_t)holder;
        table_unlock(&holder_keys, key);
    }
    return holder;
}

static int legacy_holder(void *iterator) {
    /* prefix() returns a reference to a string of the old ABI, which is one pointer. */
    const char *const *(*prefix_of)(void *) = (*(void ***)iterator)[PREFIX_METHOD];
    char prefix[MAX_PREFIX];
    size_t length = 0;
    bool in_index = false;
    for (const char *next = *prefix_of(iterator); *next && length < MAX_PREFIX; next++) {
        in_index |= *next == '[';
        if (!in_index) prefix[length++] = *next;
        in_index &= *next != ']';
    }
    return holder_of_prefix(prefix, length);
}

void *hook_legacy_get_next(struct result status, void *self, void *iterator_context,
                           struct tensor_vector *element, bool *end) {
    /* `legacy_holder` stores the downstream holder negated. */
    int from = legacy_holder(self), to = -holders[from].neighbour;
    SCOPE_GUARD(struct context, before, context_enter(from), context_restore);
    bool is_inner = from == before.stage && !before.on_background_thread;
    void *result = real_get_next(status, self, iterator_context, element, end);
    before = context_after(before, to);
    context = before;
    if (from && !is_inner && element->begin != element->end && !*end)
        element_deliver(element, from, to, starts_with(holders[from].kind, "MemoryCache"), false);
    return result;
}
