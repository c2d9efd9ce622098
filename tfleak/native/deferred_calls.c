#include "deferred_calls.h"

#include <dlfcn.h>
#include <sys/types.h>
#include <time.h>

#include "hash_table.h"
#include "source_lines.h"

/* The table is kept half empty, so that a search is short. A full log takes a few milliseconds to
 * replay. */
enum { SLOTS = 1 << CALL_NUMBER_BITS, MAX_KNOWN = SLOTS / 2, LOG_ENTRIES = 2048 };

/* A call's number is its slot, and slot 0 is not used. */
static struct known_call {
    uint64_t key;
    bool may_be_step;
} known[SLOTS];
static int known_count;
static uint64_t listener_filter; /* spares most other listeners the walk of the stack */

static uint64_t log_entries[LOG_ENTRIES];
static int log_length;
static int steps_left;
static double steps_deadline;

static THREAD_LOCAL struct hooked_call running;

static struct {
    void *replayer;
    ssize_t (*tuple_size)(void *tuple);
    void *(*tuple_item)(void *tuple, ssize_t index);
    void *(*make_bytes)(const void *data, ssize_t size);
} python;

static double monotonic_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static uint64_t filter_bit(const void *listener) {
    return UINT64_C(1) << (table_hash((uintptr_t)listener) >> 58);
}

static uint64_t mix(uint64_t hash, uintptr_t word) {
    return table_hash((hash ^ hash >> 32) + word);
}

/* Returns a hash of all that a repeat must share with the call, or 0 if the stack is unknown. */
static uint64_t key_of(const struct hooked_call *call) {
    if (!call->frame) return 0;
    uint64_t key = mix(table_hash((uintptr_t)call->listener), (uintptr_t)call->thread);
    for (ssize_t index = python.tuple_size(call->arguments) - 1; index > 0; index--)
        key = mix(key, (uintptr_t)python.tuple_item(call->arguments, index));
    int depth = 0;
    for (const void *frame = call->frame; frame; frame = python_caller(frame)) {
        if (++depth > MAX_STACK_DEPTH) return 0;
        const void *code = python_code(frame);
        if (code) key = mix(mix(key, (uintptr_t)code), (uint32_t)python_position(frame, code));
    }
    return key;
}

/* Returns the key's slot, or the empty one where it belongs. */
static int slot_of(uint64_t key) {
    int slot = (int)(key >> (64 - CALL_NUMBER_BITS));
    while (!slot || (known[slot].key && known[slot].key != key)) slot = (slot + 1) % SLOTS;
    return slot;
}

bool deferred_add(const struct hooked_call *call) {
    if (!(listener_filter & filter_bit(call->listener)) || log_length == LOG_ENTRIES) return false;
    uint64_t key = key_of(call);
    int slot = slot_of(key);
    if (!key || !known[slot].key) return false;
    if (known[slot].may_be_step) {
        if (steps_left <= 0 || monotonic_seconds() >= steps_deadline) return false;
        steps_left--;
    }
    uintptr_t self = (uintptr_t)python.tuple_item(call->arguments, 0);
    log_entries[log_length++] = self << CALL_NUMBER_BITS | (uint64_t)slot;
    return true;
}

void *deferred_replayer(void) { return log_length ? python.replayer : NULL; }

struct hooked_call deferred_swap_running(struct hooked_call call) {
    struct hooked_call previous = running;
    running = call;
    return previous;
}

bool tfleak_start_deferring(void *replayer) {
    python.replayer = replayer;
    python.tuple_size = dlsym(RTLD_DEFAULT, "PyTuple_Size");
    python.tuple_item = dlsym(RTLD_DEFAULT, "PyTuple_GetItem");
    python.make_bytes = dlsym(RTLD_DEFAULT, "PyBytes_FromStringAndSize");
    return python.tuple_size && python.tuple_item && python.make_bytes;
}

/* Under gevent, another greenlet may have entered a listener on this thread meanwhile. */
static bool is_on_this_stack(const void *wanted) {
    const void *frame = python_frame();
    while (frame && frame != wanted) frame = python_caller(frame);
    return frame;
}

int tfleak_defer_repeats(bool may_be_step) {
    uint64_t key = is_on_this_stack(running.frame) ? key_of(&running) : 0;
    int slot = slot_of(key);
    if (!key || known[slot].key) return 0;
    if (known_count == MAX_KNOWN) return -1;
    known[slot] = (struct known_call){key, may_be_step};
    known_count++;
    listener_filter |= filter_bit(running.listener);
    return slot;
}

void tfleak_limit_deferred_steps(int count, double seconds) {
    steps_left = count;
    steps_deadline = monotonic_seconds() + seconds;
}

void *tfleak_take_deferred(void) {
    ssize_t size = log_length * (ssize_t)sizeof *log_entries;
    log_length = 0;
    return python.make_bytes(log_entries, size);
}

void tfleak_forget_deferred(void) {
    if (known_count) memset(known, 0, sizeof known);
    known_count = log_length = steps_left = 0;
    listener_filter = 0;
}
