#include "views.h"

#include "elements.h"

/* Smaller parents are not worth a record each. An element with more tensors is not searched. */
enum { SMALLEST_PARENT = 2 * SAMPLE_BYTES, MAX_TENSORS = 256 };
enum { SIZE_BITS = 34, STAGE_BITS = 11, REFERENCE_BITS = 6 };

/* This is what the table records of one parent. A view that a stage keeps has a record too, with
 * only its bytes and its keeper. */
struct parent {
    uint64_t bytes : SIZE_BITS;   /* with the text of its strings */
    uint64_t maker : STAGE_BITS;  /* the stage that slices it */
    uint64_t keeper : STAGE_BITS; /* of the stages that its views have reached, the slowest */
    uint64_t is_open : 1;         /* the maker still has it, so the keeper is not charged yet */
    uint64_t is_view : 1;
    uint64_t references : REFERENCE_BITS; /* before the maker's first view */
};
_Static_assert(MAX_STAGES <= 1 << STAGE_BITS, "a stage fits in a parent");
_Static_assert(sizeof(struct parent) == sizeof(uint64_t), "a parent is one table value");

struct table view_records;

static struct parent unpack(uint64_t value) {
    struct parent parent;
    memcpy(&parent, &value, sizeof parent);
    return parent;
}

static void store_and_unlock(const void *root, uint64_t *entry, struct parent parent) {
    memcpy(entry, &parent, sizeof parent);
    table_unlock(&view_records, (uintptr_t)root);
}

/* Returns the buffer that owns a tensor's data. Variants are not followed, and have none. */
static struct tensor_buffer *root_of(const struct tensor *tensor) {
    struct tensor_buffer *buffer = tensor->buffer;
    if (!buffer || !buffer->data || tensor->dtype == DT_VARIANT) return NULL;
    return buffer_methods(buffer)->root_buffer(buffer);
}

/* Returns a tensor that covers all of this one's root buffer. */
static struct tensor whole_of(const struct tensor *tensor) {
    struct tensor whole = {.dtype = tensor->dtype, .buffer = root_of(tensor)};
    if (whole.dtype == DT_STRING) {
        size_t size = buffer_methods(whole.buffer)->size(whole.buffer);
        whole.count = (int64_t)(size / sizeof(struct tstring));
    }
    return whole;
}

/* Returns how many of the references to a root buffer come from these tensors. */
static long references_from(const struct tensor *begin, const struct tensor *end,
                            const struct tensor_buffer *root) {
    long references = 0;
    for (const struct tensor *tensor = begin; tensor < end; tensor++) {
        if (root_of(tensor) != root) continue;
        /* Copies of one view share its single reference to the root. */
        const struct tensor *first = begin;
        while (first->buffer != tensor->buffer) first++;
        references += tensor->buffer == root || first == tensor;
    }
    return references;
}

/* Returns whether nothing but this element keeps a root buffer alive. */
static bool is_only_referrer(const struct tensor_vector *element, struct tensor_buffer *root) {
    long references = root->references;
    if (references == 1) return true;
    if (references > element->end - element->begin) return false;
    return references == references_from(element->begin, element->end, root);
}

static bool is_first_with_its_root(const struct tensor *begin, const struct tensor *tensor) {
    struct tensor_buffer *root = root_of(tensor);
    while (root_of(begin) != root) begin++;
    return begin == tensor;
}

/* Adds a parent or a view to its keeper's counts, or with a negative `sign` removes it. */
static void count_kept(struct parent parent, int sign) {
    if (parent.is_open || parent.keeper == NO_HOLDER) return;
    struct view_counts *counts = &holders[parent.keeper].views;
    if (parent.is_view) {
        counts->used_bytes += sign * (int64_t)parent.bytes;
    } else {
        counts->pinned += sign;
        counts->pinned_bytes += sign * (int64_t)parent.bytes;
    }
    holder_changed(parent.keeper);
}

/* Starts to follow a tensor's root, unless it is small or not free to move. If a later stage slices
 * a view again, that stage becomes the maker, because only copying there would free the root. */
static void follow(const struct tensor *tensor, struct transfer trial, struct parent parent) {
    struct tensor whole = whole_of(tensor);
    bool is_refused = false;
    trial.refused = &is_refused;
    int64_t bytes = element_transfer(&whole, trial);
    if (is_refused || bytes < SMALLEST_PARENT || bytes >> SIZE_BITS) return;
    if (!block_mark_for_views(whole.buffer)) return;
    uint64_t *entry = table_lock(&view_records, (uintptr_t)whole.buffer, true);
    if (!entry) return;
    parent.bytes = (uint64_t)bytes;
    struct parent earlier = unpack(*entry);
    if (earlier.maker == parent.maker)
        parent = earlier;
    else
        count_kept(earlier, -1);
    store_and_unlock(whole.buffer, entry, parent);
}

static void move_parent(const struct tensor *tensor, int from, int to) {
    struct tensor whole = whole_of(tensor);
    element_transfer(&whole, (struct transfer){.from = from, .to = to});
}

void views_open_input(const struct tensor *begin, const struct tensor *end,
                      const struct tensor_vector *first, int source, int outer) {
    if (!tensorflow.follows_views || end - begin > MAX_TENSORS) return;
    for (const struct tensor *tensor = begin; tensor < end; tensor++) {
        struct tensor_buffer *root = root_of(tensor);
        if (!root) continue;
        long references = root->references - references_from(first->begin, first->end, root);
        if (references >> REFERENCE_BITS) continue;
        /* `outer` keeps a reference to its own input. Any other is a lasting owner's. */
        struct transfer trial = {.from = outer, .spared = source};
        trial.shared = references > references_from(begin, end, root);
        struct parent parent = {.maker = source, .is_open = true, .references = references};
        follow(tensor, trial, parent);
    }
}

void views_close_input(const struct tensor *begin, const struct tensor *end) {
    for (const struct tensor *tensor = begin; tensor < end; tensor++) {
        struct tensor_buffer *root = root_of(tensor);
        uint64_t *entry = table_lock(&view_records, (uintptr_t)root, false);
        if (!entry) continue;
        struct parent parent = unpack(*entry);
        if (parent.is_open) {
            parent.is_open = false;
            bool has_views = root->references > parent.references;
            if (!has_views) parent.keeper = NO_HOLDER;
            if (parent.keeper != NO_HOLDER) move_parent(tensor, NO_HOLDER, parent.keeper);
            count_kept(parent, +1);
        }
        store_and_unlock(root, entry, parent);
    }
}

/* Returns whether a stage is likely to keep a view for longer than `keeper` does. An element
 * waits longer in a longer queue. How many wait in a window or a batch is not known. */
static bool keeps_longer(int stage, int keeper) {
    const struct holder *new = &holders[stage], *old = &holders[keeper];
    if (new->storage == STORES_NOTHING || old->storage == STORES_FOR_GOOD) return false;
    if (new->storage == STORES_FOR_GOOD || old->storage == STORES_NOTHING) return true;
    if (new->storage == STORES_GROUPS) return old->storage == STORES_IN_ORDER;
    if (old->storage == STORES_GROUPS) return new->storage == STORES_AT_RANDOM;
    return new->queued.now > old->queued.now;
}

static void count_new_parent(struct parent parent) {
    struct view_counts *counts = &holders[parent.keeper].views;
    int64_t parents = ++counts->parents;
    int64_t parent_bytes = counts->parent_bytes += (int64_t)parent.bytes;
    if ((int64_t)parent.bytes >= parent_bytes / parents) counts->maker = parent.maker;
}

/* Counts a view for the stage that is charged for its parent, until the view is freed. */
static void count_view(const struct tensor *view, struct parent parent, bool is_first_of_parent) {
    uint64_t *entry = NULL;
    if (block_mark_for_views(view->buffer))
        entry = table_lock(&view_records, (uintptr_t)view->buffer, true);
    if (!entry) return;
    struct parent record = {.bytes = element_bytes(view), .keeper = parent.keeper, .is_view = true};
    count_kept(unpack(*entry), -1);
    count_kept(record, +1);
    store_and_unlock(view->buffer, entry, record);

    struct view_counts *counts = &holders[parent.keeper].views;
    counts->view_bytes += (int64_t)record.bytes;
    if (is_first_of_parent) counts->parent_bytes_by_view += (int64_t)parent.bytes;
}

static void deliver_view(const struct tensor_vector *element, const struct tensor *view,
                         struct transfer transfer, bool from_map) {
    struct tensor_buffer *root = root_of(view);
    /* A cache keeps a copy of the view itself, which adds no reference to the root. */
    bool is_last = !transfer.from_cache && is_only_referrer(element, root);
    if (is_last && from_map && !table_get(&view_records, (uintptr_t)root))
        follow(view, (struct transfer){0}, (struct parent){.maker = transfer.from});

    uint64_t *entry = table_lock(&view_records, (uintptr_t)root, false);
    if (!entry) return;
    struct parent parent = unpack(*entry);
    int to = transfer.to;
    bool is_storing = holders[to].storage != STORES_NOTHING;
    is_last &= holders[parent.keeper].storage != STORES_FOR_GOOD;
    if (to != parent.keeper && (is_last || keeps_longer(to, parent.keeper))) {
        count_kept(parent, -1);
        if (!parent.is_open) move_parent(view, parent.keeper, to);
        parent.keeper = is_stage(to) ? to : NO_HOLDER;
        count_kept(parent, +1);
        if (is_storing) count_new_parent(parent);
    }
    store_and_unlock(root, entry, parent);
    if (to == parent.keeper && is_storing)
        count_view(view, parent, is_first_with_its_root(element->begin, view));
}

void views_deliver(const struct tensor_vector *element, struct transfer transfer, bool from_map) {
    if (!tensorflow.follows_views || element->end - element->begin > MAX_TENSORS) return;
    for (const struct tensor *tensor = element->begin; tensor < element->end; tensor++) {
        struct tensor_buffer *root = root_of(tensor);
        if (!root || root == tensor->buffer) continue;
        if (from_map || table_may_hold(&view_records, (uintptr_t)root))
            deliver_view(element, tensor, transfer, from_map);
    }
}

void views_forget(const void *buffer) {
    count_kept(unpack(table_take(&view_records, (uintptr_t)buffer)), -1);
}
