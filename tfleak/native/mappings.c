#include "mappings.h"

#include <errno.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "libc_compat.h"
#include "tf_abi.h"
#include "thread_context.h"

enum { BYTES_AT_ONCE = 16 << 20, MAX_MAPPINGS = 1 << 16, NAME_SIZE = 64 };
/* A mapping that has not changed is scanned ever more rarely, and a vast one more rarely still. */
enum { MAX_WAIT = 8, BYTES_PER_WAIT_BITS = 28, LARGEST_BITS = 38 };
/* A reservation is opened in pieces of this size, so that many small calls make few records. */
enum { OPENED_AT_ONCE = 64 << 20 };
#define SEGMENTS "/dev/shm/"

struct mapping {
    uintptr_t start, end;
    int64_t resident;
    int holder;
    int wait, due; /* how many updates to skip between two scans, and how many of those are left */
    bool shared, inherited;
    bool inaccessible; /* PROT_NONE since it was mapped, so none of its pages can be resident */
    char
        segment[NAME_SIZE]; /* the path of one that this process made, which outlives the mapping */
};

struct list {
    int count;
    struct mapping items[MAX_MAPPINGS];
};

/* `mapped` is in falling order, as the kernel hands addresses out, so that most go at its end. */
static struct list mapped, detached;
static struct shared_totals totals;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static THREAD_LOCAL bool holds_lock; /* a signal handler may map memory too */

static bool lock_mappings(void) {
    if (holds_lock) return false;
    holds_lock = true;
    pthread_mutex_lock(&lock);
    return true;
}

static void unlock_mappings(void) {
    pthread_mutex_unlock(&lock);
    holds_lock = false;
}

static uintptr_t end_of(const void *start, size_t size) {
    return page_of((uintptr_t)start + size + (size_t)getpagesize() - 1);
}

static void charge(const struct mapping *mapping, int sign) {
    struct holder *holder = &holders[mapping->holder];
    int64_t size = (int64_t)(mapping->end - mapping->start);
    holder_add(mapping->holder, &holder->bytes, sign * mapping->resident);
    if (size)
        holder->room += sign * (size - mapping->resident);
    else
        holder->detached += sign * mapping->resident;
    if (mapping->shared && !mapping->inherited)
        *(size ? &totals.mapped : &totals.detached) += sign * mapping->resident;
}

static void list_insert(struct list *list, int at, struct mapping mapping) {
    if (list->count == MAX_MAPPINGS) return;
    memmove(&list->items[at + 1], &list->items[at], (size_t)(list->count++ - at) * sizeof mapping);
    mapping.wait = mapping.due = 0;
    list->items[at] = mapping;
    charge(&mapping, +1);
}

static struct mapping list_remove(struct list *list, int at) {
    struct mapping mapping = list->items[at];
    memmove(&list->items[at], &list->items[at + 1], (size_t)(--list->count - at) * sizeof mapping);
    charge(&mapping, -1);
    return mapping;
}

/* Returns the index of the first mapping that starts below this address. */
static int first_below(uintptr_t address) {
    int low = 0, high = mapped.count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (mapped.items[middle].start < address)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* Keeps a part of a mapping. It gets a proportional share of the resident pages until the next
 * scan. */
static void keep_part(struct mapping whole, uintptr_t start, uintptr_t end) {
    struct mapping part = whole;
    part.start = start;
    part.end = end;
    part.resident = (int64_t)((double)whole.resident * (double)(end - start) /
                              (double)(whole.end - whole.start));
    list_insert(&mapped, first_below(start), part);
}

/* Removes a range from the mappings that overlap it. A whole segment becomes a detached one. */
static void remove_range(uintptr_t start, uintptr_t end) {
    while (true) {
        int at = first_below(end);
        if (at >= mapped.count || mapped.items[at].end <= start) return;
        struct mapping old = list_remove(&mapped, at);
        if (old.start < start) keep_part(old, old.start, start);
        if (old.end > end) keep_part(old, end, old.end);
        if (old.start >= start && old.end <= end && *old.segment && !old.inherited) {
            old.start = old.end = 0;
            list_insert(&detached, detached.count, old);
        }
    }
}

/* Returns whether a file is in tmpfs, and so has no disk behind it. An empty one in /dev/shm is
 * this process's own new segment, and its path is written to `segment`. */
static bool is_in_memory(int descriptor, char segment[NAME_SIZE]) {
    struct statfs system;
    struct stat file;
    if (fstatfs(descriptor, &system) || system.f_type != TMPFS_MAGIC ||
        stat_descriptor(descriptor, &file) || !S_ISREG(file.st_mode))
        return false;
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t length = file.st_blocks ? -1 : readlink(link, segment, NAME_SIZE);
    bool is_named = length > 0 && length < NAME_SIZE && starts_with(segment, SEGMENTS);
    segment[is_named ? length : 0] = '\0';
    return true;
}

/* An allocator reserves room that it later hands out to any line, so the pages of a reservation
 * are charged to its library. */
static int choose_holder(int flags, int protection, const void *caller) {
    int holder = context_holder();
    if (holder == POOL_BOOKKEEPING) return NO_HOLDER; /* TensorFlow's pools are counted as pools */
    if (!(flags & MAP_SHARED) && (flags & MAP_NORESERVE || protection == PROT_NONE))
        return holder_for_reservation(caller);
    return holder == IMPORTS && !tensorflow.imported ? NO_HOLDER : holder;
}

void mapping_created(void *start, size_t size, int flags, int protection, int descriptor,
                     const void *caller) {
    int saved_errno = errno;
    struct mapping made = {(uintptr_t)start, end_of(start, size), .shared = flags & MAP_SHARED};
    made.inaccessible = protection == PROT_NONE && flags & MAP_ANONYMOUS;
    if (!(size >> LARGEST_BITS) &&
        (flags & MAP_ANONYMOUS || (made.shared && is_in_memory(descriptor, made.segment))))
        made.holder = choose_holder(flags, protection, caller);
    if (lock_mappings()) {
        remove_range(made.start, made.end);
        if (made.holder) list_insert(&mapped, first_below(made.start), made);
        unlock_mappings();
    }
    errno = saved_errno;
}

void mapping_removed(void *start, size_t size) {
    if (!lock_mappings()) return;
    remove_range((uintptr_t)start, end_of(start, size));
    unlock_mappings();
}

void mapping_made_accessible(void *start, size_t size) {
    if (!size || !lock_mappings()) return;
    uintptr_t from = (uintptr_t)start / OPENED_AT_ONCE * OPENED_AT_ONCE;
    uintptr_t to = ((uintptr_t)start + size + OPENED_AT_ONCE - 1) / OPENED_AT_ONCE * OPENED_AT_ONCE;
    /* Go through the mappings that the call has reached, from the highest down. */
    uintptr_t end = end_of(start, size);
    while (end > (uintptr_t)start) {
        int at = first_below(end);
        if (at == mapped.count || mapped.items[at].end <= (uintptr_t)start) break;
        struct mapping piece = mapped.items[at];
        end = piece.start;
        if (!piece.inaccessible) continue;
        if (piece.start < from) piece.start = from;
        if (piece.end > to) piece.end = to;
        piece.inaccessible = false;
        remove_range(piece.start, piece.end);
        list_insert(&mapped, first_below(piece.start), piece);
    }
    unlock_mappings();
}

void *mapping_moved(void *(*remap)(void *, size_t, size_t, int, ...), void *start, size_t size,
                    size_t new_size, int flags, void *wanted) {
    int resizer = context_holder();
    if (!lock_mappings()) return remap(start, size, new_size, flags, wanted);
    void *moved = remap(start, size, new_size, flags, wanted);
    int at = first_below((uintptr_t)start + 1);
    if (moved != MAP_FAILED && at < mapped.count && mapped.items[at].end > (uintptr_t)start) {
        struct mapping mapping = mapped.items[at];
        *mapped.items[at].segment = '\0';
        remove_range((uintptr_t)start, end_of(start, size));
        mapping.start = (uintptr_t)moved;
        mapping.end = end_of(moved, new_size);
        if (mapping.resident > (int64_t)new_size) mapping.resident = (int64_t)new_size;
        if (is_line(resizer) && holders[mapping.holder].path->file) mapping.holder = resizer;
        remove_range(mapping.start, mapping.end);
        list_insert(&mapped, first_below(mapping.start), mapping);
    }
    unlock_mappings();
    return moved;
}

uint64_t mapping_at(const void *start) {
    if (!lock_mappings()) return 0;
    int at = first_below((uintptr_t)start + 1);
    const struct mapping *found = at < mapped.count ? &mapped.items[at] : NULL;
    uint64_t block = found && found->start == (uintptr_t)start
                         ? (uint64_t)found->resident << 16 | (uint64_t)found->holder
                         : 0;
    unlock_mappings();
    return block;
}

int64_t resident_between(uintptr_t start, uintptr_t end) {
    int64_t resident = 0;
    unsigned char pages[BYTES_AT_ONCE / MIN_PAGE_SIZE];
    int page = getpagesize();
    for (start = page_of(start), end = page_of(end); start < end; start += BYTES_AT_ONCE) {
        int size = end - start < BYTES_AT_ONCE ? (int)(end - start) : BYTES_AT_ONCE;
        if (mincore((void *)start, (size_t)size, pages)) break;
        for (int i = 0; i < size / page; i++) resident += (pages[i] & 1) * page;
    }
    return resident;
}

/* Brings a mapping's resident bytes up to date, if that is due. Returns false for a segment that
 * has been unlinked. */
static bool update_resident(struct mapping *mapping) {
    if (mapping->inherited || mapping->inaccessible || mapping->due-- > 0) return true;
    struct stat file;
    bool is_mapped = mapping->end > mapping->start;
    if (!is_mapped && stat_path(mapping->segment, &file)) return false;
    int64_t now = is_mapped ? resident_between(mapping->start, mapping->end) : file.st_blocks * 512;
    int longest = MAX_WAIT + (int)((mapping->end - mapping->start) >> BYTES_PER_WAIT_BITS);
    if (now != mapping->resident)
        mapping->wait = 0;
    else if (mapping->wait < longest)
        mapping->wait++;
    mapping->due = mapping->wait;
    if (now != mapping->resident) {
        charge(mapping, -1);
        mapping->resident = now;
        charge(mapping, +1);
    }
    return true;
}

void tfleak_update_mappings(struct shared_totals *out) {
    if (!lock_mappings()) return;
    for (int at = 0; at < mapped.count; at++) update_resident(&mapped.items[at]);
    for (int at = detached.count - 1; at >= 0; at--)
        if (!update_resident(&detached.items[at])) list_remove(&detached, at);
    *out = totals;
    unlock_mappings();
}

void mappings_reset(void) {
    if (!lock_mappings()) return;
    mapped.count = detached.count = 0;
    totals = (struct shared_totals){0};
    unlock_mappings();
}

static THREAD_LOCAL bool locked_for_fork;

void mappings_lock_for_fork(void) { locked_for_fork = lock_mappings(); }

/* What parent and child share stays the parent's to account for. */
void mappings_unlock_after_fork(bool in_child) {
    if (!locked_for_fork) return;
    for (int at = 0; in_child && at < mapped.count; at++)
        if (mapped.items[at].shared) mapped.items[at].inherited = true;
    for (int at = 0; in_child && at < detached.count; at++) detached.items[at].inherited = true;
    if (in_child) totals = (struct shared_totals){0};
    unlock_mappings();
}
