#include "pointer_scan.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "block_table.h"
#include "cpu_clock.h"
#include "libc_compat.h"

/* A word that may point to a block. */
struct candidate {
    uintptr_t address;
    int32_t owner;
    bool is_field; /* it is in an object's own struct, so it is unlikely to be stale */
};

/* The queue, the set and the targets take 16 MiB of the job's memory when they are full. */
enum { MAX_QUEUED = 1 << 19, VISITED_SLOTS = 1 << 19, MAX_VISITED = VISITED_SLOTS / 4 * 3 };
enum { MAX_TARGETS = 1 << 19 };
/* This is CPU time, so that a busy machine gets the same answer. */
enum { NANOSECONDS_PER_PASS = 150000000, READS_PER_CLOCK_CHECK = 256, UNITS_PER_READ = 32 };
enum { UNITS_PER_SIFT = 4 };
enum { WORDS_PER_READ = 512, MAX_BYTES_READ_PER_BLOCK = 1 << 20 };
/* Linux maps nothing below the first, and by default nothing at or above 2 to the second. */
enum { LOWEST_ADDRESS = 1 << 16, ADDRESS_BITS = 48 };
/* These describe `struct malloc_chunk`, whose size and flags are in the word before a block.
 * https://github.com/bminor/glibc/blob/glibc-2.36/malloc/malloc.c */
enum { ALIGNMENT = 16, MIN_CHUNK = 32, CHUNK_FLAGS = 7, PREV_INUSE = 1, IS_MMAPPED = 2 };
/* The ledger records larger blocks. An unrecorded one is from an import, or no block at all. */
enum { MAX_UNRECORDED_CHUNK = COARSE_BYTES + MIN_CHUNK };
/* A field may point this far into a small block, as to an arena that lives in its first block.
 * https://github.com/protocolbuffers/protobuf/blob/v25.0/upb/mem/arena.c */
enum { MAX_WORDS_INTO_BLOCK = 64, OBJECT_HEADER_WORDS = 2 };

_Atomic bool malloc_is_glibc;

static const size_t SCAN_BYTES =
    MAX_QUEUED * sizeof(struct candidate) + (VISITED_SLOTS + MAX_TARGETS) * sizeof(uintptr_t);

/* Copies up to `count` words, and returns how many could be read. */
static size_t read_words(struct pointer_scan *scan, uintptr_t address, uintptr_t *words,
                         size_t count) {
    scan->reads++;
    scan->new_reads++;
    struct iovec to = {words, count * sizeof *words}, from = {(void *)address, to.iov_len};
    long bytes = syscall(SYS_process_vm_readv, (long)scan->process_id, &to, 1L, &from, 1L, 0L);
    return bytes < 0 ? 0 : (size_t)bytes / sizeof *words;
}

bool pointer_scan_open(struct pointer_scan *scan) {
    *scan = (struct pointer_scan){.process_id = (int)syscall(SYS_getpid),
                                  .has_gaps = !malloc_is_glibc};
    uintptr_t word;
    if (!read_words(scan, (uintptr_t)scan, &word, 1)) return false;
    scan->queue = unhooked_pages(SCAN_BYTES);
    if (!scan->queue) return false;
    scan->visited = (uintptr_t *)(scan->queue + MAX_QUEUED);
    scan->targets = scan->visited + VISITED_SLOTS;
    return true;
}

void pointer_scan_close(struct pointer_scan *scan) { munmap(scan->queue, SCAN_BYTES); }

static uintptr_t *visited_slot(const struct pointer_scan *scan, uintptr_t address) {
    uint32_t slot = (uint32_t)(table_hash(address) >> 32) % VISITED_SLOTS;
    while (scan->visited[slot] && scan->visited[slot] != address) slot = (slot + 1) % VISITED_SLOTS;
    return &scan->visited[slot];
}

/* Adds an address to the set. Returns false if it was there already, or the set is full. */
static bool mark_visited(struct pointer_scan *scan, uintptr_t address) {
    uintptr_t *slot = visited_slot(scan, address);
    if (*slot) return false;
    if (scan->visited_count == MAX_VISITED) {
        scan->has_gaps = true;
        return false;
    }
    *slot = address;
    scan->visited_count++;
    return true;
}

void pointer_scan_exclude(struct pointer_scan *scan, uintptr_t address) {
    mark_visited(scan, address);
}

/* Queues a word. Returns false if it cannot be a pointer. */
static bool add_word(struct pointer_scan *scan, uintptr_t word, int32_t owner, bool is_field) {
    if (word < LOWEST_ADDRESS || word >> ADDRESS_BITS || word % sizeof word) return false;
    /* A block's second word counts as its start: C++'s `new[]` keeps a size in the first. */
    uintptr_t address = word - word % ALIGNMENT;
    if (*visited_slot(scan, address)) return true;
    if (scan->queued == MAX_QUEUED)
        scan->has_gaps = true;
    else
        scan->queue[scan->queued++] = (struct candidate){address, owner, is_field};
    return true;
}

/* Returns the usable size of the small glibc block at an address, or 0 if none is in use there. The
 * ledger records only a sample of small blocks, but the way to a large one often leads through
 * them. */
static size_t small_block_size(struct pointer_scan *scan, uintptr_t address) {
    uintptr_t header, next_header;
    if (!malloc_is_glibc || !read_words(scan, address - sizeof header, &header, 1)) return 0;
    size_t size = header & ~(uintptr_t)CHUNK_FLAGS;
    if (header & IS_MMAPPED || size % ALIGNMENT || size < MIN_CHUNK || size > MAX_UNRECORDED_CHUNK)
        return 0;
    if (!read_words(scan, address + size - sizeof header, &next_header, 1)) return 0;
    bool is_in_use = next_header & PREV_INUSE && !(next_header & IS_MMAPPED);
    return is_in_use ? size - sizeof header : 0;
}

/* Queues the words in a range, and returns whether any can be a pointer. It stops at the first page
 * that has none, because such a block is data, like an image's pixels. */
static bool add_range(struct pointer_scan *scan, uintptr_t start, size_t size, int32_t owner,
                      bool are_fields) {
    uintptr_t words[WORDS_PER_READ];
    if (size > MAX_BYTES_READ_PER_BLOCK) size = MAX_BYTES_READ_PER_BLOCK;
    for (size_t offset = 0; offset < size; offset += sizeof words) {
        size_t left = (size - offset) / sizeof *words;
        size_t count =
            read_words(scan, start + offset, words, left < WORDS_PER_READ ? left : WORDS_PER_READ);
        bool has_pointers = false;
        for (size_t i = 0; i < count; i++)
            has_pointers |= add_word(scan, words[i], owner, are_fields);
        if (!has_pointers) return offset > 0;
    }
    return size > 0;
}

/* A type may allocate less than its declared size, so only the page on which an object starts is
 * sure to be there. Reading that directly spares a system call for each of millions of objects. */
bool pointer_scan_add_object(struct pointer_scan *scan, const void *object, size_t first,
                             size_t end, int32_t owner) {
    uintptr_t start = (uintptr_t)object;
    if (start % MIN_PAGE_SIZE + end > MIN_PAGE_SIZE)
        return add_range(scan, start + first, end - first, owner, true);
    const uintptr_t *words = object;
    bool has_pointers = false;
    for (size_t i = first / sizeof *words; i < end / sizeof *words; i++)
        has_pointers |= add_word(scan, words[i], owner, true);
    return has_pointers;
}

static void note_block(struct slot slot, void *state) {
    struct pointer_scan *scan = state;
    if (scan->target_count == MAX_TARGETS)
        scan->has_gaps = true;
    else
        scan->targets[scan->target_count++] = slot.key;
}

static void sift_down(uintptr_t *items, int32_t root, int32_t count) {
    uintptr_t item = items[root];
    for (int32_t child = 2 * root + 1; child < count; root = child, child = 2 * root + 1) {
        if (child + 1 < count && items[child + 1] > items[child]) child++;
        if (items[child] <= item) break;
        items[root] = items[child];
    }
    items[root] = item;
}

/* This is a heapsort, because glibc's qsort calls malloc. */
static void sort(uintptr_t *items, int32_t count, const struct scan_goal *goal) {
    for (int32_t root = count / 2 - 1; root >= 0; root--) sift_down(items, root, count);
    for (int32_t last = count - 1; last > 0 && goal->worked(UNITS_PER_SIFT, goal->state); last--) {
        uintptr_t largest = items[0];
        items[0] = items[last];
        items[last] = largest;
        sift_down(items, 0, last);
    }
}

/* Lists the large wanted blocks that have not been found yet. */
static void list_targets(struct pointer_scan *scan, const struct scan_goal *goal) {
    table_for_each(&live_blocks, note_block, scan);
    int32_t kept = 0;
    for (int32_t i = 0; i < scan->target_count && goal->worked(1, goal->state); i++) {
        uintptr_t start = scan->targets[i];
        uint64_t block = tfleak_block_at((const void *)start);
        if (block_bytes(block) > SAMPLE_BYTES && goal->wants(block, goal->state) &&
            !*visited_slot(scan, start))
            scan->targets[kept++] = start;
    }
    scan->target_count = kept;
    sort(scan->targets, kept, goal);
}

/* Returns the start of the listed block that an address is in, or else the address itself. */
static uintptr_t enclosing_target(const struct pointer_scan *scan, uintptr_t address) {
    int32_t low = 0, high = scan->target_count;
    while (low < high) {
        int32_t middle = low + (high - low) / 2;
        if (scan->targets[middle] <= address)
            low = middle + 1;
        else
            high = middle;
    }
    if (low == 0) return address;
    uintptr_t start = scan->targets[low - 1];
    int64_t size = block_bytes(tfleak_block_at((const void *)start));
    return address - start < (uintptr_t)size ? start : address;
}

/* Queues the words of the small block that an address is inside, if there is one. */
static void add_enclosing_block(struct pointer_scan *scan, uintptr_t address, int32_t owner) {
    uintptr_t before[MAX_WORDS_INTO_BLOCK];
    if (read_words(scan, address - sizeof before, before, MAX_WORDS_INTO_BLOCK) !=
        MAX_WORDS_INTO_BLOCK)
        return;
    for (size_t offset = ALIGNMENT; offset < sizeof before; offset += ALIGNMENT) {
        uintptr_t header = before[MAX_WORDS_INTO_BLOCK - offset / sizeof *before - 1];
        if (header <= offset || header > MAX_UNRECORDED_CHUNK) continue;
        size_t size = small_block_size(scan, address - offset);
        if (size <= offset) continue;
        if (mark_visited(scan, address - offset))
            add_range(scan, address - offset, size, owner, false);
        return;
    }
}

/* Follows a field that points to no block's start. It may point to a Python object that the garbage
 * collector is not told of, or to a struct inside a block. */
static void follow_field(struct pointer_scan *scan, const struct scan_goal *goal,
                         struct candidate field) {
    uintptr_t header[OBJECT_HEADER_WORDS];
    if (read_words(scan, field.address, header, OBJECT_HEADER_WORDS) != OBJECT_HEADER_WORDS) return;
    int64_t size = goal->hidden_object_size((const void *)header[1], goal->state);
    if (size == NOT_A_TYPE)
        add_enclosing_block(scan, field.address, field.owner);
    else if (size > (int64_t)sizeof header)
        add_range(scan, field.address + sizeof header, (size_t)size - sizeof header, field.owner,
                  true);
}

static bool is_wanted(const struct scan_goal *goal, uintptr_t address) {
    uint64_t block = tfleak_block_at((const void *)address);
    return block && goal->wants(block, goal->state);
}

/* Reports a new block if it is wanted, and queues its words. Returns whether the goal wants more. */
static bool visit(struct pointer_scan *scan, const struct scan_goal *goal,
                  struct candidate candidate) {
    if (!mark_visited(scan, candidate.address)) return true;
    uint64_t block = tfleak_block_at((const void *)candidate.address);
    if (block && goal->wants(block, goal->state) &&
        !goal->found(block, candidate.owner, goal->state))
        return false;

    /* A sampled block is recorded with the bytes that it stands for, and not with its own. */
    size_t size = (size_t)block_bytes(block);
    if (size <= SAMPLE_BYTES) size = small_block_size(scan, candidate.address);
    if (size)
        add_range(scan, candidate.address, size, candidate.owner, false);
    else if (candidate.is_field)
        follow_field(scan, goal, candidate);
    return true;
}

/* Tells the goal of the work done, and returns whether the pass has to end. */
static bool must_end(struct pointer_scan *scan, const struct scan_goal *goal, int64_t deadline) {
    int units = 1 + UNITS_PER_READ * scan->new_reads;
    scan->new_reads = 0;
    if (!goal->worked(units, goal->state)) return true;
    if (scan->reads < READS_PER_CLOCK_CHECK) return false;
    if (cpu_nanoseconds() > deadline) return true;
    scan->reads = 0;
    return false;
}

/* Goes through the queue for a limited time. Returns whether the goal wants more. */
static bool follow_queue(struct pointer_scan *scan, const struct scan_goal *goal,
                         bool *ran_out_of_time) {
    int64_t deadline = cpu_nanoseconds() + NANOSECONDS_PER_PASS;
    for (int32_t next = 0; next < scan->queued && !must_end(scan, goal, deadline); next++) {
        struct candidate candidate = scan->queue[next];
        candidate.address = enclosing_target(scan, candidate.address);
        int32_t added = scan->queued;
        if (!visit(scan, goal, candidate)) return false;
        if (added == scan->queued || !is_wanted(goal, candidate.address)) continue;
        /* Wanted blocks that are linked to this one go with it at once. Otherwise any stale word
         * that points to the middle of a long list would be nearer to the rest than its owner. */
        for (; added < scan->queued && !must_end(scan, goal, deadline); added++)
            if (is_wanted(goal, scan->queue[added].address) &&
                !visit(scan, goal, scan->queue[added]))
                return false;
    }
    *ran_out_of_time = must_end(scan, goal, deadline);
    return true;
}

/* The first pass accepts only a pointer to a block's start, since stale words often point inside
 * one. The second gives what is left to any pointer into it, which is all that SQLite has to its
 * pages. */
void pointer_scan_run(struct pointer_scan *scan, const struct scan_goal *goal) {
    bool ran_out_of_time;
    if (!follow_queue(scan, goal, &ran_out_of_time)) return;
    list_targets(scan, goal);
    follow_queue(scan, goal, &ran_out_of_time);
    scan->has_gaps |= ran_out_of_time;
}
