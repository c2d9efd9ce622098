#include "holders.h"

#include "hash_table.h"

struct holder holders[MAX_HOLDERS];
struct table holder_keys;
_Atomic bool ledger_idle, ledger_loaded_late;
static _Atomic int last_stage = OTHER_STAGES, last_line = OTHER_LINES;
/* The last of the lines' numbers are kept for lines that are recorded without their callers. */
enum { FOR_BARE_LINES = 1024 };

uintptr_t fingerprint(const void *data, size_t size, uint64_t salt) {
    uint64_t hash = UINT64_C(0xCBF29CE484222325) + table_hash(salt);
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ ((const uint8_t *)data)[i]) * UINT64_C(0x100000001B3);
    return hash ? hash : 1;
}

int take_number(_Atomic int *last, int limit) {
    int number = *last;
    while (number + 1 < limit)
        if (atomic_compare_exchange_weak(last, &number, number + 1)) return number + 1;
    return 0;
}

int64_t gauge_add(struct gauge *gauge, int64_t change) {
    int64_t now = atomic_fetch_add_explicit(&gauge->now, change, memory_order_relaxed) + change;
    int64_t peak = atomic_load_explicit(&gauge->peak, memory_order_relaxed);
    while (now > peak && !atomic_compare_exchange_weak(&gauge->peak, &peak, now)) {
    }
    return now;
}

bool gauge_read(struct gauge *gauge, int64_t *now, int64_t *peak) {
    *now = gauge->now;
    *peak = atomic_exchange(&gauge->peak, *now);
    if (*peak < *now) *peak = *now;
    return *peak > *now;
}

void holder_changed(int holder) {
    atomic_store_explicit(&holders[holder].changed, true, memory_order_release);
}

void holder_add(int holder, struct gauge *gauge, int64_t change) {
    if (holder == NO_HOLDER) return;
    gauge_add(gauge, change);
    holder_changed(holder);
}

static int new_holder_number(const struct place *path) {
    if (!path) return take_number(&last_stage, MAX_STAGES);
    bool has_caller = path[1].file;
    return take_number(&last_line, has_caller ? MAX_HOLDERS - FOR_BARE_LINES : MAX_HOLDERS);
}

/* Returns the holder with this key, and creates it if need be. Only a line has a `path`. */
static int open_holder(uintptr_t key, const char *kind, int neighbour, int leader,
                       const struct place *path) {
    uint64_t *entry = table_lock(&holder_keys, key, true);
    if (!entry) return NO_HOLDER;
    int holder = (int)*entry;
    if (!holder) {
        holder = new_holder_number(path);
        *entry = (uint64_t)holder;
        if (holder) {
            memcpy(holders[holder].kind, kind, strnlen(kind, KIND_SIZE - 1));
            holders[holder].neighbour = neighbour;
            if (!path) holders[holder].leader = leader ? leader : holder;
            if (path) memcpy(holders[holder].path, path, sizeof holders->path);
        }
    }
    table_unlock(&holder_keys, key);
    return holder;
}

int holder_find_by_name(const char *name, size_t length) {
    return (int)table_get(&holder_keys, fingerprint(name, length, NAME_KEYS));
}

int holder_for_unnamed_stage(const char *kind, int neighbour) {
    uint64_t salt = (uint64_t)neighbour << 32 | NAME_KEYS;
    int leader = neighbour < 0 ? holders[-neighbour].leader : NO_HOLDER;
    int holder = open_holder(fingerprint(kind, strlen(kind), salt), kind, neighbour, leader, NULL);
    return holder ? holder : OTHER_STAGES;
}

int holder_for_path(const struct place path[PATH_DEPTH]) {
    int holder = open_holder(fingerprint(path, sizeof holders->path, PATH_KEYS), "", NO_HOLDER,
                             NO_HOLDER, path);
    if (holder) return holder;
    return path[1].file ? holder_for_path((struct place[PATH_DEPTH]){path[0]}) : OTHER_LINES;
}

int holder_for_reservation(const void *caller) {
    int holder = open_holder(fingerprint(&caller, sizeof caller, RESERVE_KEYS), "", NO_HOLDER,
                             NO_HOLDER, (struct place[PATH_DEPTH]){{0}});
    if (holder) holders[holder].reserver = caller;
    return holder ? holder : OTHER_LINES;
}

int64_t non_line_bytes(void) {
    int64_t bytes = 0;
    for (int index = IMPORTS; index <= last_stage; index++)
        bytes += holders[index].bytes.now + holders[index].overhead;
    return bytes;
}

void holders_reset(void) {
    table_clear(&holder_keys, NULL, NULL);
    memset(holders, 0, (size_t)(last_stage + 1) * sizeof *holders);
    memset(holders + MAX_STAGES, 0, (size_t)(last_line + 1 - MAX_STAGES) * sizeof *holders);
    last_stage = OTHER_STAGES;
    last_line = OTHER_LINES;
}

int tfleak_open_holder(const char *name, int leader) {
    return open_holder(fingerprint(name, strlen(name), NAME_KEYS), "", NO_HOLDER, leader, NULL);
}

const struct place *tfleak_path_of(int holder) { return holders[holder].path; }

int64_t tfleak_line_bytes(void) {
    int64_t bytes = 0;
    for (int index = MAX_STAGES; index <= last_line; index++) bytes += holders[index].bytes.now;
    return bytes;
}

void tfleak_mark_lines_changed(void) {
    for (int index = MAX_STAGES; index <= last_line; index++) holder_changed(index);
}

static void read_holder(int index, struct reading *reading) {
    struct holder *holder = &holders[index];
    reading->holder = index;
    reading->neighbour = holder->neighbour;
    memcpy(reading->kind, holder->kind, sizeof holder->kind);
    memcpy(reading->path, holder->path, sizeof holder->path);
    bool fell = gauge_read(&holder->bytes, &reading->bytes, &reading->peak_bytes);
    int64_t together;
    fell |= gauge_read(&holder->together, &together, &reading->peak_together);
    fell |= gauge_read(&holder->queued, &reading->queued, &reading->peak_queued);
    fell |= gauge_read(&holder->iterators, &reading->iterators, &reading->peak_iterators);
    if (fell && is_stage(index)) holder->changed = true;
    reading->overhead = holder->overhead;
    reading->received = holder->received;
    reading->received_bytes = holder->received_bytes;
    reading->received_foreign_bytes = holder->received_foreign_bytes;
    reading->pinned = holder->views.pinned;
    reading->pinned_bytes = holder->views.pinned_bytes;
    reading->used_bytes = holder->views.used_bytes;
    reading->parents = holder->views.parents;
    reading->parent_bytes = holder->views.parent_bytes;
    reading->view_bytes = holder->views.view_bytes;
    reading->parent_bytes_by_view = holder->views.parent_bytes_by_view;
    reading->view_maker = holder->views.maker;
    reading->iterators_made = holder->iterators_made;
    reading->tensor_bytes = holder->tensor_bytes;
    reading->framework_bytes = holder->framework_bytes;
    reading->coarse_bytes = holder->coarse_bytes;
    reading->kernels = holder->kernels;
    reading->room = holder->room;
    reading->detached = holder->detached;
    reading->reserver = (int64_t)holder->reserver;
    reading->on_devices = 0;
    for (int i = 0; i < MAX_DEVICES; i++) {
        reading->device_bytes[i] = holder->device_bytes[i];
        reading->on_devices += reading->device_bytes[i];
    }
}

int tfleak_read_holders(struct reading *out, int room) {
    int count = 0;
    for (int index = IMPORTS; index <= last_line && count < room; index++) {
        if (index > last_stage && index < MAX_STAGES)
            index = MAX_STAGES - 1;
        else if (holders[index].changed && atomic_exchange(&holders[index].changed, false))
            read_holder(index, &out[count++]);
    }
    return count;
}
