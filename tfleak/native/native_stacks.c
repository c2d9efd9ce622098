#include "native_stacks.h"

#include <dlfcn.h>
#include <errno.h>
#include <time.h>

#include "block_table.h"
#include "tf_abi.h"

/* The sampling interval doubles each time that this long has been spent on unwinding, which
 * bounds the total cost. */
enum { FIRST_INTERVAL = 16 << 10, NANOSECONDS_PER_DOUBLING = 40 * 1000 * 1000, MAX_DOUBLINGS = 24 };
enum { CONTINUE_UNWINDING = 0, STOP_UNWINDING = 5 }; /* _Unwind_Reason_Code */
#define BEING_WRITTEN ((const void *)1)

_Atomic bool stacks_in_use;
THREAD_LOCAL const void *allocation_site;

/* A block's address selects one slot, and the block gets no stack if that is taken. So no lock
 * is needed. */
static const void *_Atomic slot_blocks[STACK_SLOTS];
static struct stack stacks[STACK_SLOTS];
static _Atomic bool wanted_holders[MAX_HOLDERS], is_unsafe;
static _Atomic int generation_now;
static _Atomic int64_t nanoseconds_spent;
static THREAD_LOCAL bool unwinding;

static struct {
    int (*backtrace)(int (*visit)(void *frame, void *state), void *state);
    uintptr_t (*function_of)(void *frame);
    uintptr_t interpreter;
} unwinder;
/* libgcc_s may call malloc under the lock that unwinding takes. It is far smaller than this. */
enum { UNWINDER_MAX_SIZE = 128 << 10 };

static size_t slot_of(const void *address) { return (address_hash(address) >> 52) % STACK_SLOTS; }

static int64_t nanoseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

struct walk {
    uintptr_t *next, *end;
};

static int visit(void *frame, void *state) {
    struct walk *walk = state;
    uintptr_t function = unwinder.function_of(frame);
    if (function == unwinder.interpreter || !function) return STOP_UNWINDING;
    *walk->next++ = function;
    return walk->next < walk->end ? CONTINUE_UNWINDING : STOP_UNWINDING;
}

static bool is_called_by_unwinder(void) {
    uintptr_t start = (uintptr_t)unwinder.backtrace - UNWINDER_MAX_SIZE;
    return (uintptr_t)allocation_site - start < 2 * UNWINDER_MAX_SIZE;
}

void stack_sample(const void *address, size_t size, int holder) {
    if (!wanted_holders[holder] || unwinding || is_called_by_unwinder()) return;
    int64_t doublings = nanoseconds_spent / NANOSECONDS_PER_DOUBLING;
    size_t interval = (size_t)FIRST_INTERVAL
                      << (doublings < MAX_DOUBLINGS ? doublings : MAX_DOUBLINGS);
    if (table_hash(address_hash(address) + size) % interval >= size) return;
    const void *empty = NULL;
    size_t slot = slot_of(address);
    if (!atomic_compare_exchange_strong(&slot_blocks[slot], &empty, BEING_WRITTEN)) return;
    int saved_errno = errno;
    int64_t began = nanoseconds();
    struct stack *stack = &stacks[slot];
    int64_t weight = size > interval ? size / interval : 1;
    *stack = (struct stack){holder, generation_now, size, weight, {0}};
    unwinding = true;
    unwinder.backtrace(visit, &(struct walk){stack->functions, stack->functions + STACK_DEPTH});
    unwinding = false;
    nanoseconds_spent += nanoseconds() - began;
    errno = saved_errno;
    slot_blocks[slot] = address;
}

void stack_remove(const void *address) {
    const void *_Atomic *slot_block = &slot_blocks[slot_of(address)];
    if (*slot_block == address) atomic_compare_exchange_strong(slot_block, &address, NULL);
}

static void clear_wanted(void) {
    for (int holder = 0; holder < MAX_HOLDERS && stacks_in_use; holder++)
        wanted_holders[holder] = false;
}

void stacks_reset(void) {
    clear_wanted();
    for (int slot = 0; slot < STACK_SLOTS && stacks_in_use; slot++) slot_blocks[slot] = NULL;
    stacks_in_use = false;
}

/* One of TensorFlow's threads may have had the unwinder's lock. */
void stacks_forget_parent(void) {
    is_unsafe |= tensorflow.imported;
    stacks_reset();
}

/* Use only a libgcc_s that the job has loaded. One loaded from here might be too old for a
 * library that the job loads later. */
static bool find_backtrace(void) {
    void *library = dlopen("libgcc_s.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return false;
    unwinder.interpreter = (uintptr_t)dlsym(RTLD_DEFAULT, "_PyEval_EvalFrameDefault");
    unwinder.function_of = dlsym(library, "_Unwind_GetRegionStart");
    unwinder.backtrace = unwinder.function_of ? dlsym(library, "_Unwind_Backtrace") : NULL;
    return unwinder.backtrace;
}

bool tfleak_want_stacks(int holder, bool wanted) {
    if (is_unsafe || !(unwinder.backtrace || find_backtrace())) return false;
    if (wanted) nanoseconds_spent = 0;
    stacks_in_use = true;
    wanted_holders[holder] = wanted;
    return true;
}

void tfleak_set_stack_generation(int generation) { generation_now = generation; }

int tfleak_read_stacks(int holder, int generation, struct stack *out) {
    int count = 0;
    for (int slot = 0; slot < STACK_SLOTS; slot++) {
        const void *address = slot_blocks[slot];
        /* The slot is held while it is copied, so a free of its block would be missed. The check
         * of the holder below makes up for that. */
        if (!address || address == BEING_WRITTEN ||
            !atomic_compare_exchange_strong(&slot_blocks[slot], &address, BEING_WRITTEN))
            continue;
        out[count] = stacks[slot];
        slot_blocks[slot] = address;
        if (block_holder(tfleak_block_at(address)) != out[count].holder)
            stack_remove(address);
        else if (out[count].holder == holder && out[count].generation <= generation)
            count++;
    }
    return count;
}
