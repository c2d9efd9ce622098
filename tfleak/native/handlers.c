#include "handlers.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "detail.h"
#include "hash_table.h"
#include "source_lines.h"

enum { IS_FUNCTION = 0x1, CAN_SUSPEND = 0x20 | 0x80 | 0x100 | 0x200 }; /* the bits of co_flags */
enum { OWNED_BY_GENERATOR = 1, STATE_BEFORE_FRAME = 5 };
enum { MAX_NESTED = 4, SUSPENDED_SLOTS = 1024, BUCKETS = 4096, WAYS = 4, PATH_END = 64 };
/* After a call begins, each of this many Python objects gets a quick check of the innermost
 * frames. So a job whose only handler is its `main` soon pays only for a scan at one in several
 * of its recorded blocks. */
enum { QUICK_CHECKS_PER_CALL = 1 << 20, BLOCKS_PER_SCAN = 16 };
enum { QUICK_CHECK_FRAMES = 3, QUICK_CHECKS_PER_SCAN = 64 };
enum { CALLS_TIMED = 1024, QUICKEST_CALL_NANOSECONDS = 5000 };
/* The timer is woken for a sample each time that a handler's calls have risen by one part in this
 * many. Fewer do once a trend has its points and detail is off, as the timer sees any growth. */
enum { WAKEUP_SPACING = 32, WAKEUP_SPACING_WHILE_LEVEL = 8, CALLS_FOR_A_TREND = 64 };
enum { MAX_POSTPONED_SECONDS = 2 };

struct handler {
    int file, line, within;
    _Atomic int64_t begun, ended, allocated, next_wakeup, timed_at;
    _Atomic int last_line;
    _Atomic bool too_quick;
    char callers[CALLERS_SIZE];
};

struct call {
    const void *frame, *code;
    int handler;
    bool can_suspend;
};

/* This holds the running calls of handlers, outermost first. Under gevent a thread has several
 * stacks. */
struct stack {
    const void *root;
    int depth;
    struct call calls[MAX_NESTED];
};

_Atomic int handlers_quick_checks_left, handlers_coroutines;

static struct handler_layout layout;
static _Atomic bool counting;
static struct handler handlers[MAX_HANDLERS];
static _Atomic int last_handler;
static atomic_flag adding = ATOMIC_FLAG_INIT;
static _Atomic uint8_t handler_of_line[MAX_HOLDERS];
static _Atomic bool was_scanned[MAX_HOLDERS];
/* These are the coroutines that have begun and not ended. Each entry is `block * MAX_HANDLERS +
 * handler`. */
static _Alignas(64) _Atomic uint64_t coroutines[BUCKETS][WAYS];
static struct stack suspended_stacks[SUSPENDED_SLOTS];
static _Atomic int generation; /* a thread's calls from an earlier one are stale */
static _Atomic int wakeup;     /* a futex */
static _Atomic double postponed_until;
static pthread_key_t thread_key;

static THREAD_LOCAL struct {
    struct stack stack;
    const void *dispatcher; /* the frame that made the innermost call */
    const void *last_checked;
    unsigned quick_checks, blocks;
    int generation;
} this_thread;

static int flags_of(const void *code) {
    return *(const int *)((const char *)code + layout.code_flags);
}

/* Returns the block of a frame's generator or coroutine, or NULL while that is still being made. */
static const char *generator_block(const void *frame) {
    const char *generator = NULL;
    if (layout.frame_generator >= 0)
        generator = pointer_at(frame, layout.frame_generator);
    else if (((const char *)frame)[layout.frame_owner] == OWNED_BY_GENERATOR)
        generator = (const char *)frame - layout.generator_frame;
    return generator ? generator - layout.collector_header : NULL;
}

static bool has_finished(const char *block) {
    const char *frame = block + layout.collector_header + layout.generator_frame;
    if (layout.frame_generator >= 0) return !pointer_at(frame, 0);
    return (signed char)frame[-STATE_BEFORE_FRAME] > 0;
}

/* Writes the end of the path of each library file that is calling this frame, one on each line. */
static void describe_callers(const void *frame, char *out) {
    const char *end = out + CALLERS_SIZE - PATH_END - 2;
    const void *previous = NULL;
    while ((frame = python_caller(frame)) && out < end) {
        const void *code = python_code(frame);
        if (!code) continue;
        if (code_file(code) > IMPORT_MACHINERY) break;
        struct text name = python_filename(code);
        if (name.data == previous) continue;
        previous = name.data;
        for (size_t at = name.length > PATH_END ? name.length - PATH_END : 0; at < name.length;
             at++)
            *out++ = ((const char *)name.data)[at * name.width] ?: '?';
        *out++ = '\n';
    }
    *out = '\0';
}

static int find_handler(int file, int line, int within) {
    int number = last_handler;
    while (number && (handlers[number].line != line || handlers[number].file != file ||
                      handlers[number].within != within))
        number--;
    return number;
}

/* Returns the handler's number, or 0 if there is no room or another thread is adding one. */
static int find_or_add_handler(struct call call, int within) {
    int file = code_file(call.code), line = python_line(call.code, -1);
    int number = find_handler(file, line, within);
    if (number || atomic_flag_test_and_set(&adding)) return number;
    number = find_handler(file, line, within); /* another thread may just have added it */
    if (!number && last_handler + 1 < MAX_HANDLERS) {
        number = last_handler + 1;
        handlers[number] = (struct handler){.file = file, .line = line, .within = within};
        describe_callers(call.frame, handlers[number].callers);
        last_handler = number;
    }
    atomic_flag_clear(&adding);
    return number;
}

/* Stops counting a handler closely if its last CALLS_TIMED calls came too quickly. */
static void time_calls(struct handler *handler) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    int64_t now = time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
    if (now - atomic_exchange(&handler->timed_at, now) < CALLS_TIMED * QUICKEST_CALL_NANOSECONDS) {
        handler->too_quick = true;
        handlers_quick_checks_left = 0;
    }
}

static void begin_call(int number) {
    struct handler *handler = &handlers[number];
    int64_t count = ++handler->begun;
    if (!number || handler->too_quick) return;
    handlers_quick_checks_left = QUICK_CHECKS_PER_CALL;
    if (count % CALLS_TIMED == 0) time_calls(handler);
    if (count < handler->next_wakeup) return;
    bool is_level = count >= CALLS_FOR_A_TREND && !detail_is_on();
    int spacing = is_level ? WAKEUP_SPACING_WHILE_LEVEL : WAKEUP_SPACING;
    handler->next_wakeup = count + count / spacing + 1;
    if (count > 1) tfleak_wake_timer();
}

static _Atomic uint64_t *bucket_of(const void *block) {
    return coroutines[(table_hash((uintptr_t)block) >> 40) % BUCKETS];
}

static void end_coroutine(_Atomic uint64_t *slot) {
    uint64_t entry = atomic_exchange(slot, 0);
    if (!entry) return;
    handlers[entry % MAX_HANDLERS].ended++;
    handlers_coroutines--;
}

void handlers_forget_coroutine(const void *block) {
    _Atomic uint64_t *bucket = bucket_of(block);
    for (int way = 0; way < WAYS; way++)
        if (bucket[way] / MAX_HANDLERS == (uintptr_t)block) end_coroutine(&bucket[way]);
}

/* A coroutine is one call, however often it resumes. One for which there is no room is not
 * counted. */
static int enter_coroutine(struct call call, int within) {
    uintptr_t block = (uintptr_t)generator_block(call.frame);
    _Atomic uint64_t *bucket = bucket_of((const void *)block);
    for (int way = 0; way < WAYS; way++) {
        uint64_t entry = bucket[way];
        if (entry / MAX_HANDLERS == block) return (int)(entry % MAX_HANDLERS);
    }
    int number = find_or_add_handler(call, within);
    for (int way = 0; number && way < WAYS; way++) {
        uint64_t empty = 0, entry = block * MAX_HANDLERS + (uint64_t)number;
        if (atomic_compare_exchange_strong(&bucket[way], &empty, entry)) {
            handlers_coroutines++;
            begin_call(number);
            break;
        }
    }
    return number;
}

static void end_calls(struct stack *stack, int from) {
    for (; stack->depth > from; stack->depth--) {
        struct call call = stack->calls[stack->depth - 1];
        if (!call.can_suspend) handlers[call.handler].ended++;
    }
}

static void end_thread(void *unused) {
    (void)unused;
    if (this_thread.generation == generation) end_calls(&this_thread.stack, 0);
}

__attribute__((constructor)) static void make_thread_key(void) {
    pthread_key_create(&thread_key, end_thread);
}

static struct stack *suspended_slot(const void *root) {
    return &suspended_stacks[(table_hash((uintptr_t)root) >> 40) % SUSPENDED_SLOTS];
}

/* Puts this thread's stack of calls aside, and resumes the one whose outermost frame is `root`. */
static void switch_stack(const void *root) {
    if (this_thread.stack.depth) {
        end_calls(suspended_slot(this_thread.stack.root), 0);
        *suspended_slot(this_thread.stack.root) = this_thread.stack;
    }
    struct stack *waiting = suspended_slot(root);
    bool resumes = this_thread.stack.root && waiting->depth && waiting->root == root;
    this_thread.stack = resumes ? *waiting : (struct stack){.root = root};
    if (resumes) waiting->depth = 0;
}

/* Ends the calls that are no longer on the stack, and begins the new ones. `found` is innermost
 * first. */
static void update_calls(const struct call *found, int count) {
    struct stack *stack = &this_thread.stack;
    int same = 0;
    for (; same < count && same < stack->depth; same++) {
        struct call previous = stack->calls[same], now = found[count - 1 - same];
        if (previous.frame != now.frame || previous.code != now.code) break;
        /* Another coroutine may have been given the same frame. */
        if (now.can_suspend) enter_coroutine(now, handlers[previous.handler].within);
    }
    end_calls(stack, same);
    while (stack->depth < count) {
        struct call call = found[count - 1 - stack->depth];
        int within = stack->depth ? stack->calls[stack->depth - 1].handler : 0;
        call.handler =
            call.can_suspend ? enter_coroutine(call, within) : find_or_add_handler(call, within);
        if (!call.can_suspend) begin_call(call.handler);
        stack->calls[stack->depth++] = call;
        pthread_setspecific(thread_key, &this_thread);
    }
    this_thread.dispatcher = count ? python_caller(found[0].frame) : NULL;
}

/* Finds the calls of handlers in the whole stack. Returns whether any frame is the user's. */
static bool scan_stack(const void *frame) {
    struct call found[MAX_NESTED], callee = {0};
    const void *root = NULL;
    int count = 0;
    bool has_users = false;
    for (int depth = 0; frame; frame = python_caller(frame)) {
        if (++depth > MAX_STACK_DEPTH) return true;
        const void *code = python_code(frame);
        if (!code) continue;
        int file = code_file(code);
        if (file == TENSORFLOW_FILE) count = 0; /* a layer, a callback or a generator */
        if (file == LIBRARY_FILE && callee.frame) {
            if (count == MAX_NESTED) memmove(found, found + 1, --count * sizeof *found);
            found[count++] = callee;
        }
        root = frame;
        callee.frame = NULL;
        if (file <= IMPORT_MACHINERY) continue;
        has_users = true;
        int flags = flags_of(code);
        if (flags & IS_FUNCTION && (!(flags & CAN_SUSPEND) || generator_block(frame)))
            callee = (struct call){frame, code, .can_suspend = flags & CAN_SUSPEND};
    }
    if (this_thread.generation != generation) this_thread.stack = (struct stack){0};
    this_thread.generation = generation;
    if (root != this_thread.stack.root) switch_stack(root);
    update_calls(found, count);
    return has_users;
}

/* Returns whether the innermost frames suggest that a call has begun or ended. */
static bool may_have_changed(const void *frame) {
    const struct call *running =
        this_thread.stack.depth ? &this_thread.stack.calls[this_thread.stack.depth - 1] : NULL;
    bool is_callee_users = false;
    for (int depth = 0; frame && depth < QUICK_CHECK_FRAMES; frame = python_caller(frame)) {
        const void *code = python_code(frame);
        if (frame == this_thread.dispatcher) return true;
        if (running && frame == running->frame) return code != running->code;
        if (!code) continue;
        int file = code_file(code);
        if (file == TENSORFLOW_FILE) return false;
        if (file == LIBRARY_FILE && is_callee_users) return true;
        is_callee_users = file > IMPORT_MACHINERY;
        if (!is_callee_users) depth++; /* the user's own frames are followed to their caller */
    }
    return false;
}

void handlers_quick_check(void) {
    /* The GIL is held, so the decrement need not be atomic. */
    int left = atomic_load_explicit(&handlers_quick_checks_left, memory_order_relaxed);
    atomic_store_explicit(&handlers_quick_checks_left, left - 1, memory_order_relaxed);
    const void *frame = python_frame_under_gil();
    if (!frame || !counting) return;
    /* Frames are reused, so the code is needed too to tell that this is the same one. */
    const void *place = (const char *)frame + (uintptr_t)python_code(frame);
    if (place == this_thread.last_checked) return;
    this_thread.last_checked = place;
    if (++this_thread.quick_checks % QUICK_CHECKS_PER_SCAN == 0 || may_have_changed(frame))
        scan_stack(frame);
}

void handlers_charge(int line, size_t bytes) {
    if (!counting) return;
    bool is_due = last_handler &&
                  (handlers_quick_checks_left > 0 || ++this_thread.blocks % BLOCKS_PER_SCAN == 0);
    if (is_due || !was_scanned[line]) {
        const void *frame = python_frame();
        if (frame && scan_stack(frame) && !was_scanned[line]) was_scanned[line] = true;
    }
    if (!this_thread.stack.depth || this_thread.generation != generation) return;
    int number = this_thread.stack.calls[this_thread.stack.depth - 1].handler;
    atomic_fetch_add_explicit(&handlers[number].allocated, (int64_t)bytes, memory_order_relaxed);
    atomic_store_explicit(&handlers[number].last_line, line, memory_order_release);
    atomic_store_explicit(&handler_of_line[line], (uint8_t)number, memory_order_relaxed);
}

static void forget_calls(void) {
    generation++;
    if (last_handler) {
        memset(suspended_stacks, 0, sizeof suspended_stacks);
        memset((void *)coroutines, 0, sizeof coroutines);
        memset((void *)handler_of_line, 0, sizeof handler_of_line);
    }
    memset((void *)was_scanned, 0, sizeof was_scanned);
    last_handler = handlers_quick_checks_left = handlers_coroutines = 0;
    atomic_flag_clear(&adding);
}

void handlers_set_counting(bool on) {
    counting = on && layout.code_flags;
    forget_calls();
}

void handlers_forget_parent(void) { forget_calls(); }

void tfleak_set_handler_layout(const struct handler_layout *given) { layout = *given; }

int tfleak_read_handlers(struct handler_reading out[MAX_HANDLERS]) {
    /* A task keeps its coroutine after that has finished. */
    for (int at = 0; handlers_coroutines && at < BUCKETS * WAYS; at++) {
        _Atomic uint64_t *slot = &coroutines[at / WAYS][at % WAYS];
        uint64_t entry = atomic_load_explicit(slot, memory_order_relaxed);
        if (entry && has_finished((const char *)(entry / MAX_HANDLERS))) end_coroutine(slot);
    }
    int last = last_handler;
    for (int number = 1; number <= last; number++) {
        struct handler *handler = &handlers[number];
        int64_t ended = handler->ended;
        out[number] = (struct handler_reading){handler->file,
                                               handler->line,
                                               handler->within,
                                               handler->begun,
                                               ended,
                                               handler->allocated,
                                               .last_line = handler->last_line,
                                               .too_quick = handler->too_quick};
    }
    for (int line = MAX_STAGES; last && line < MAX_HOLDERS; line++) {
        int number = atomic_load_explicit(&handler_of_line[line], memory_order_relaxed);
        if (!number || number > last) continue;
        out[number].kept += holders[line].bytes.now;
        for (int device = 0; device < MAX_DEVICES; device++)
            out[number].kept += holders[line].device_bytes[device];
    }
    return last;
}

const char *tfleak_callers_of(int handler) { return handlers[handler].callers; }

static double monotonic_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

void tfleak_wait_for_wakeup(double seconds) {
    double latest = monotonic_seconds() + MAX_POSTPONED_SECONDS;
    while (seconds > 0 && !wakeup) {
        time_t whole = (time_t)seconds;
        struct timespec timeout = {whole, (long)((seconds - (double)whole) * 1e9)};
        syscall(SYS_futex, &wakeup, FUTEX_WAIT_PRIVATE, 0, &timeout, NULL, 0);
        double until = postponed_until;
        seconds = (until < latest ? until : latest) - monotonic_seconds();
    }
    wakeup = 0;
}

void tfleak_postpone_timer(double seconds) { postponed_until = monotonic_seconds() + seconds; }

void tfleak_wake_timer(void) {
    int saved_errno = errno;
    if (!atomic_exchange(&wakeup, 1))
        syscall(SYS_futex, &wakeup, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
    errno = saved_errno;
}
