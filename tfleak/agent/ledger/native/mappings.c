#include "mappings.h"

#include <errno.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "abi.h"
#include "context.h"
#include "glibc.h"
#include "pages.h"

enum { BYTES_AT_ONCE = 16 << 20, MAX_MAPPINGS = 1 << 16, NAME_SIZE = 64 };
/* One that has not changed is asked about ever more rarely, and a vast one more rarely still. */
enum { LONGEST_WAIT = 8, BYTES_PER_WAIT_BITS = 28, LARGEST_BITS = 38 };
/* A reservation is opened in pieces of this size, so that many small calls make few records. */
enum { OPENED_AT_ONCE = 64 << 20 };
#define SEGMENTS "/dev/shm/"

struct mapping {
    uintptr_t start, end;
    int64_t resident;
    int holder, wait, due;
    bool shared, inherited;
    bool untouchable; /* PROT_NONE since it was mapped, so none of its pages can be resident */
    char segment[NAME_SIZE]; /* the path of one that this process made, which outlives the mapping */
};

struct list {
    int count;
    struct mapping items[MAX_MAPPINGS];
};

/* `mapped` is in falling order, as the kernel hands addresses out, so that most go at its end. */
static struct list mapped, detached;
static struct shared_totals totals;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static THREAD_LOCAL bool inside; /* a signal handler may map memory too */

static bool enter(void) {
    if (inside) return false;
    inside = true;
    pthread_mutex_lock(&lock);
    return true;
}

static void leave(void) {
    pthread_mutex_unlock(&lock);
    inside = false;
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

static void put(struct list *list, int at, struct mapping mapping) {
    if (list->count == MAX_MAPPINGS) return;
    memmove(&list->items[at + 1], &list->items[at], (size_t)(list->count++ - at) * sizeof mapping);
    mapping.wait = mapping.due = 0;
    list->items[at] = mapping;
    charge(&mapping, +1);
}

static struct mapping take(struct list *list, int at) {
    struct mapping mapping = list->items[at];
    memmove(&list->items[at], &list->items[at + 1], (size_t)(--list->count - at) * sizeof mapping);
    charge(&mapping, -1);
    return mapping;
}

/* The first that starts below this address. */
static int below(uintptr_t address) {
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

/* Its share of the pages stands until the kernel is next asked. */
static void keep_part(struct mapping whole, uintptr_t start, uintptr_t end) {
    struct mapping part = whole;
    part.start = start;
    part.end = end;
    part.resident = (int64_t)((double)whole.resident * (double)(end - start) /
                              (double)(whole.end - whole.start));
    put(&mapped, below(start), part);
}

static void cut_out(uintptr_t start, uintptr_t end) {
    for (int at; (at = below(end)) < mapped.count && mapped.items[at].end > start;) {
        struct mapping old = take(&mapped, at);
        if (old.start < start) keep_part(old, old.start, start);
        if (old.end > end) keep_part(old, end, old.end);
        if (old.start >= start && old.end <= end && *old.segment && !old.inherited) {
            old.start = old.end = 0;
            put(&detached, detached.count, old);
        }
    }
}

/* A file in tmpfs has no disk behind it. An empty one is this process's own, new segment. */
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

/* An allocator reserves room that it later hands out to any line, so the pages are its library's. */
static int holder_for(int flags, int protection, const void *caller) {
    int holder = context_holder();
    if (holder == POOL_BOOKKEEPING) return NOBODY; /* TensorFlow's pools are counted as pools */
    if (!(flags & MAP_SHARED) && (flags & MAP_NORESERVE || protection == PROT_NONE))
        return holder_of_reserve(caller);
    return holder == IMPORTS && !tensorflow.imported ? NOBODY : holder;
}

void mapping_made(void *start, size_t size, int flags, int protection, int descriptor,
                  const void *caller) {
    int saved_errno = errno;
    struct mapping made = {(uintptr_t)start, end_of(start, size), .shared = flags & MAP_SHARED};
    made.untouchable = protection == PROT_NONE && flags & MAP_ANONYMOUS;
    if (!(size >> LARGEST_BITS) &&
        (flags & MAP_ANONYMOUS || (made.shared && is_in_memory(descriptor, made.segment))))
        made.holder = holder_for(flags, protection, caller);
    if (enter()) {
        cut_out(made.start, made.end);
        if (made.holder) put(&mapped, below(made.start), made);
        leave();
    }
    errno = saved_errno;
}

void mapping_gone(void *start, size_t size) {
    if (!enter()) return;
    cut_out((uintptr_t)start, end_of(start, size));
    leave();
}

void mapping_opened(void *start, size_t size) {
    if (!size || !enter()) return;
    uintptr_t from = (uintptr_t)start / OPENED_AT_ONCE * OPENED_AT_ONCE;
    uintptr_t to = ((uintptr_t)start + size + OPENED_AT_ONCE - 1) / OPENED_AT_ONCE * OPENED_AT_ONCE;
    /* Each mapping that the call has reached, from the highest down. */
    uintptr_t end = end_of(start, size);
    while (end > (uintptr_t)start) {
        int at = below(end);
        if (at == mapped.count || mapped.items[at].end <= (uintptr_t)start) break;
        struct mapping piece = mapped.items[at];
        end = piece.start;
        if (!piece.untouchable) continue;
        if (piece.start < from) piece.start = from;
        if (piece.end > to) piece.end = to;
        piece.untouchable = false;
        cut_out(piece.start, piece.end);
        put(&mapped, below(piece.start), piece);
    }
    leave();
}

void *mapping_moved(void *(*remap)(void *, size_t, size_t, int, ...), void *start, size_t size,
                    size_t new_size, int flags, void *wanted) {
    int resizer = context_holder();
    if (!enter()) return remap(start, size, new_size, flags, wanted);
    void *moved = remap(start, size, new_size, flags, wanted);
    int at = below((uintptr_t)start + 1);
    if (moved != MAP_FAILED && at < mapped.count && mapped.items[at].end > (uintptr_t)start) {
        struct mapping mapping = mapped.items[at];
        *mapped.items[at].segment = '\0';
        cut_out((uintptr_t)start, end_of(start, size));
        mapping.start = (uintptr_t)moved;
        mapping.end = end_of(moved, new_size);
        if (mapping.resident > (int64_t)new_size) mapping.resident = (int64_t)new_size;
        if (is_line(resizer) && holders[mapping.holder].path->file) mapping.holder = resizer;
        cut_out(mapping.start, mapping.end);
        put(&mapped, below(mapping.start), mapping);
    }
    leave();
    return moved;
}

uint64_t mapping_at(const void *start) {
    if (!enter()) return 0;
    int at = below((uintptr_t)start + 1);
    const struct mapping *found = at < mapped.count ? &mapped.items[at] : NULL;
    uint64_t block = found && found->start == (uintptr_t)start
                         ? (uint64_t)found->resident << 16 | (uint64_t)found->holder
                         : 0;
    leave();
    return block;
}

int64_t resident_between(uintptr_t start, uintptr_t end) {
    int64_t resident = 0;
    unsigned char pages[BYTES_AT_ONCE / SMALLEST_PAGE];
    int page = getpagesize();
    for (start = page_of(start), end = page_of(end); start < end; start += BYTES_AT_ONCE) {
        int size = end - start < BYTES_AT_ONCE ? (int)(end - start) : BYTES_AT_ONCE;
        if (mincore((void *)start, (size_t)size, pages)) break;
        for (int i = 0; i < size / page; i++) resident += (pages[i] & 1) * page;
    }
    return resident;
}

/* Returns false for a segment that has been unlinked. */
static bool weigh(struct mapping *mapping) {
    if (mapping->inherited || mapping->untouchable || mapping->due-- > 0) return true;
    struct stat file;
    bool is_mapped = mapping->end > mapping->start;
    if (!is_mapped && stat_path(mapping->segment, &file)) return false;
    int64_t now = is_mapped ? resident_between(mapping->start, mapping->end) : file.st_blocks * 512;
    int longest = LONGEST_WAIT + (int)((mapping->end - mapping->start) >> BYTES_PER_WAIT_BITS);
    mapping->wait = now != mapping->resident ? 0 : mapping->wait + (mapping->wait < longest);
    mapping->due = mapping->wait;
    if (now != mapping->resident) {
        charge(mapping, -1);
        mapping->resident = now;
        charge(mapping, +1);
    }
    return true;
}

void tfleak_weigh_mappings(struct shared_totals *out) {
    if (!enter()) return;
    for (int at = 0; at < mapped.count; at++) weigh(&mapped.items[at]);
    for (int at = detached.count - 1; at >= 0; at--)
        if (!weigh(&detached.items[at])) take(&detached, at);
    *out = totals;
    leave();
}

void mappings_forget(void) {
    if (!enter()) return;
    mapped.count = detached.count = 0;
    totals = (struct shared_totals){0};
    leave();
}

static THREAD_LOCAL bool frozen_here;

void mappings_freeze(void) { frozen_here = enter(); }

/* What parent and child share stays the parent's to account for. */
void mappings_thaw(bool in_child) {
    if (!frozen_here) return;
    for (int at = 0; in_child && at < mapped.count; at++)
        if (mapped.items[at].shared) mapped.items[at].inherited = true;
    for (int at = 0; in_child && at < detached.count; at++) detached.items[at].inherited = true;
    if (in_child) totals = (struct shared_totals){0};
    leave();
}
