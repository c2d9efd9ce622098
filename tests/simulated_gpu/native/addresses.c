/* Device addresses. They come from one span that the host cannot touch, so a stray access crashes
 * as it would beside a real card. Freed addresses are used again, lowest first. */
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

#include "simulator.h"

#define SPAN ((size_t)1 << 40)
enum { MAX_RANGES = 1 << 18 };

static _Atomic CUdeviceptr span;
static struct range ranges[MAX_RANGES]; /* in order of address */
static size_t count;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

bool is_on_device(const void *address) { return span && (CUdeviceptr)address - span < SPAN; }

off_t device_offset(const void *address) { return (off_t)((CUdeviceptr)address - span); }

static CUdeviceptr start_of_span(void) {
    if (!span) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        void *mapped = mmap(NULL, SPAN, PROT_NONE, flags, -1, 0);
        if (mapped == MAP_FAILED) give_up("no room for device addresses");
        span = (CUdeviceptr)mapped;
    }
    return span;
}

static struct range *range_around(CUdeviceptr address) {
    for (struct range *range = ranges; range < ranges + count; range++)
        if (address - range->start < range->size) return range;
    return NULL;
}

/* Returns 0 if there is no room. */
CUdeviceptr reserve_range(size_t size, size_t alignment, int ordinal) {
    if (!size || size > SPAN) return 0;
    pthread_mutex_lock(&mutex);
    CUdeviceptr start = round_up(start_of_span(), alignment);
    size_t at = 0;
    for (; at < count && start + size > ranges[at].start; at++)
        start = round_up(ranges[at].start + ranges[at].size, alignment);
    bool fits = count < MAX_RANGES && start + size <= span + SPAN;
    if (fits) {
        memmove(&ranges[at + 1], &ranges[at], (count++ - at) * sizeof *ranges);
        ranges[at] = (struct range){.start = start, .size = size, .ordinal = ordinal};
    }
    pthread_mutex_unlock(&mutex);
    return fits ? start : 0;
}

bool find_range(CUdeviceptr inside, struct range *found) {
    pthread_mutex_lock(&mutex);
    struct range *range = range_around(inside);
    if (range) *found = *range;
    pthread_mutex_unlock(&mutex);
    return range;
}

void back_range(CUdeviceptr inside, int ordinal, void *backing) {
    pthread_mutex_lock(&mutex);
    struct range *range = range_around(inside);
    if (range) {
        range->ordinal = ordinal;
        range->backing = backing;
    }
    pthread_mutex_unlock(&mutex);
}

bool release_range(CUdeviceptr start, struct range *released) {
    pthread_mutex_lock(&mutex);
    struct range *range = range_around(start);
    bool is_known = range && range->start == start;
    if (is_known) {
        *released = *range;
        discard(start, range->size); /* before another thread can be given the addresses */
        memmove(range, range + 1, (size_t)(ranges + --count - range) * sizeof *ranges);
    }
    pthread_mutex_unlock(&mutex);
    return is_known;
}
