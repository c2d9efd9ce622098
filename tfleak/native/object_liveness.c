#include "object_liveness.h"

#include <stddef.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

/* A PyGC_Head, and the PyObject that follows it. */
struct header {
    uintptr_t next, previous; /* the neighbours' headers, with flags in the low bits */
    uint32_t references, other;
    const void *type;
};

enum { LINK_FLAGS = 3 };

static uintptr_t header_of(const void *object) {
    return (uintptr_t)object - offsetof(struct header, references);
}

static uintptr_t without_flags(uintptr_t link) { return link & ~(uintptr_t)LINK_FLAGS; }

/* Copies the pieces in order, up to the first that cannot be read. Returns the bytes copied. */
static size_t read_pieces(long process, const struct iovec *pieces, int count, struct iovec to) {
    long bytes = syscall(SYS_process_vm_readv, process, &to, 1L, pieces, (long)count, 0L);
    return bytes < 0 ? 0 : (size_t)bytes;
}

static bool is_linked_back(long process, const struct header *header, const void *object) {
    uintptr_t links[2];
    struct iovec pieces[] = {
        {(void *)(without_flags(header->next) + offsetof(struct header, previous)), sizeof *links},
        {(void *)without_flags(header->previous), sizeof *links},
    };
    if (read_pieces(process, pieces, 2, (struct iovec){links, sizeof links}) != sizeof links)
        return false;
    return without_flags(links[0]) == header_of(object) &&
           without_flags(links[1]) == header_of(object);
}

static bool is_alive(long process, const struct header *header, const struct sighting *seen) {
    if (!header->references || header->type != seen->type) return false;
    if (without_flags(header->next) == header_of(seen->next) &&
        without_flags(header->previous) == header_of(seen->previous))
        return true;
    return is_linked_back(process, header, seen->object);
}

uint64_t objects_alive(const struct sighting *sightings, int count) {
    struct header headers[MAX_SIGHTINGS];
    struct iovec pieces[MAX_SIGHTINGS];
    for (int i = 0; i < count; i++)
        pieces[i] = (struct iovec){(void *)header_of(sightings[i].object), sizeof *headers};
    long process = syscall(SYS_getpid);
    uint64_t alive = 0;
    /* Each round ends at an object whose memory is gone, and the next begins after it. */
    for (int at = 0; at < count; at++) {
        struct iovec to = {headers + at, (size_t)(count - at) * sizeof *headers};
        int end = at + (int)(read_pieces(process, pieces + at, count - at, to) / sizeof *headers);
        for (; at < end; at++)
            if (is_alive(process, &headers[at], &sightings[at])) alive |= UINT64_C(1) << at;
    }
    return alive;
}

bool object_is_tracked(const void *object) {
    return ((const struct header *)header_of(object))->next != 0;
}
