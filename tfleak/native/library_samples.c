#include "library_samples.h"

#include "block_table.h"
#include "hash_table.h"
#include "source_lines.h"

/* One block is sampled in about this many bytes, which take longer to write than it takes to read
 * the stack. */
enum { SAMPLE_INTERVAL = 64 << 10 };
enum { MAX_LIBRARY_FILES = 512, PLACE_CACHE_SLOTS = 2048, FILE_BITS = 10, LINE_BITS = 20 };
#define BEING_WRITTEN ((const void *)1)

/* A block's address selects one slot, and its sample replaces any that is there. Nothing is done
 * when a block is freed, so the reader checks that it is still live. */
static const void *_Atomic slot_blocks[LIBRARY_SAMPLE_SLOTS];
static struct library_sample samples[LIBRARY_SAMPLE_SLOTS];
static _Atomic int64_t generation;
static _Atomic bool has_samples;

static char file_names[MAX_LIBRARY_FILES][PATH_SIZE];
static _Atomic int last_file;
/* Each entry is a tag above a file's number and a line. */
static _Atomic uint64_t place_cache[PLACE_CACHE_SLOTS];

/* Returns 0 if there is no room. Two threads may give one file two numbers, which does no harm.
 * This must not be inlined, because its buffer is large. */
__attribute__((noinline)) static int number_file(struct text name) {
    char path[PATH_SIZE];
    encode_utf8(name, path);
    for (int number = 1; number <= last_file && number < MAX_LIBRARY_FILES; number++)
        if (!strcmp(file_names[number], path)) return number;
    int number = take_number(&last_file, MAX_LIBRARY_FILES);
    if (number) strcpy(file_names[number], path);
    return number;
}

static struct place place_of(const void *frame) {
    const void *code = python_code(frame);
    int position = python_position(frame, code);
    struct text name = python_filename(code);
    uint64_t hash = table_hash(table_hash((uintptr_t)code) + (uintptr_t)name.data);
    hash = table_hash(hash + (uint32_t)position);
    uint64_t tag = (hash ^ hash >> 32) << (FILE_BITS + LINE_BITS);
    _Atomic uint64_t *slot = &place_cache[(hash >> 40) % PLACE_CACHE_SLOTS];
    uint64_t entry = atomic_load_explicit(slot, memory_order_acquire);
    if ((entry ^ tag) >> (FILE_BITS + LINE_BITS)) {
        uint64_t line = (uint64_t)python_line(code, position) % (1 << LINE_BITS);
        entry = tag | (uint64_t)number_file(name) << LINE_BITS | line;
        atomic_store_explicit(slot, entry, memory_order_release);
    }
    return (struct place){(entry >> LINE_BITS) % (1 << FILE_BITS), entry % (1 << LINE_BITS)};
}

/* Writes the outermost of the libraries' lines that are below the user's nearest line. */
static void read_path(const void *frame, struct place *path) {
    const void *latest[LIBRARY_DEPTH];
    int count = 0;
    for (int depth = 0; frame && depth < MAX_STACK_DEPTH; depth++, frame = python_caller(frame)) {
        const void *code = python_code(frame);
        if (!code) continue;
        int file = code_file(code);
        if (file == LIBRARY_FILE) latest[count++ % LIBRARY_DEPTH] = frame;
        if (file <= IMPORT_MACHINERY) continue;
        for (int at = 0; at < count && at < LIBRARY_DEPTH; at++)
            path[at] = place_of(latest[(count - 1 - at) % LIBRARY_DEPTH]);
        return;
    }
}

void library_sample(const void *address, size_t size, int holder) {
    uint64_t hash = table_hash(table_hash((uintptr_t)address) >> 24);
    if ((hash >> 24) % SAMPLE_INTERVAL >= size) return;
    size_t slot = (hash >> 52) % LIBRARY_SAMPLE_SLOTS;
    if (atomic_exchange(&slot_blocks[slot], BEING_WRITTEN) == BEING_WRITTEN) return;
    has_samples = true;
    int64_t weight = size > SAMPLE_INTERVAL ? (int64_t)size : SAMPLE_INTERVAL;
    samples[slot] = (struct library_sample){holder, generation, (int64_t)size, weight, {{0}}};
    read_path(python_frame(), samples[slot].path);
    slot_blocks[slot] = address;
}

void library_samples_reset(void) {
    if (!has_samples) return;
    for (int slot = 0; slot < LIBRARY_SAMPLE_SLOTS; slot++) slot_blocks[slot] = NULL;
    for (int slot = 0; slot < PLACE_CACHE_SLOTS; slot++) place_cache[slot] = 0;
    last_file = 0;
    has_samples = false;
}

int tfleak_read_library_samples(int holder, struct library_sample *out) {
    int count = 0;
    for (int slot = 0; slot < LIBRARY_SAMPLE_SLOTS; slot++) {
        const void *address = slot_blocks[slot];
        if (!address || address == BEING_WRITTEN ||
            !atomic_compare_exchange_strong(&slot_blocks[slot], &address, BEING_WRITTEN))
            continue;
        out[count] = samples[slot];
        slot_blocks[slot] = address;
        if (out[count].holder != holder) continue;
        uint64_t block = tfleak_block_at(address);
        if (block_holder(block) == holder && block_bytes(block) == out[count].bytes) count++;
    }
    generation++;
    return count;
}

const char *tfleak_library_file_name(int number) { return file_names[number]; }
