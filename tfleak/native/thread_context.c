#include "thread_context.h"

#include <stdlib.h>

#include "detail.h"
#include "python_frames.h"
#include "source_lines.h"
#include "tf_abi.h"

enum { GET_TYPE, GET_POINTER, CLONE, DESTROY }; /* libstdc++'s _Manager_operation */

THREAD_LOCAL struct context context;

/* `waiting_line` is the line that last went to wait for TensorFlow. A job whose ops all run on the
 * calling thread never needs it, so while detail is off it is kept up to date only for this many
 * releases of the GIL after it was last read. */
enum { RELEASES_PER_READING = 4096 };
static _Atomic int waiting_line, releases_left;
static THREAD_LOCAL bool has_skipped_its_line; /* at this thread's latest release of the GIL */

/* This lists the context of each thread that has ever been in a stage, until that thread ends. */
enum { MAX_THREADS = 1024 };
static const struct context *threads[MAX_THREADS];
static pthread_mutex_t threads_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_key_t thread_key;
static THREAD_LOCAL bool is_registered;

static void unregister_thread(void *slot) {
    pthread_mutex_lock(&threads_lock);
    *(const struct context **)slot = NULL;
    pthread_mutex_unlock(&threads_lock);
}

__attribute__((constructor)) static void make_thread_key(void) {
    pthread_key_create(&thread_key, unregister_thread);
}

static void register_thread(void) {
    is_registered = true;
    int at = 0;
    pthread_mutex_lock(&threads_lock);
    while (at < MAX_THREADS && threads[at]) at++;
    if (at < MAX_THREADS) threads[at] = &context;
    pthread_mutex_unlock(&threads_lock);
    if (at < MAX_THREADS) pthread_setspecific(thread_key, &threads[at]);
}

void context_forget_parent(void) {
    threads_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    for (int at = 0; at < MAX_THREADS; at++)
        if (threads[at] != &context) threads[at] = NULL;
}

void context_reset_line(void) { waiting_line = NO_HOLDER; }

/* This is meant for threads that are stuck. One that is running may be read in the middle of a
 * change. */
int tfleak_stages_at_work(int *out, int room) {
    int count = 0;
    pthread_mutex_lock(&threads_lock);
    for (int at = 0; at < MAX_THREADS && count < room; at++)
        if (threads[at] && is_stage(threads[at]->stage) && !threads[at]->on_background_thread)
            out[count++] = threads[at]->stage;
    pthread_mutex_unlock(&threads_lock);
    return count;
}

struct context context_enter(int stage) {
    if (!is_registered) register_thread();
    struct context before = context;
    if (before.stage == NO_HOLDER || before.on_background_thread)
        context.outer_frame = python_frame();
    context.stage = stage;
    context.on_background_thread = context.starts_source = false;
    return before;
}

struct context context_after(struct context before, int downstream) {
    bool outermost = before.stage == NO_HOLDER || before.on_background_thread;
    if (!outermost || context.outer_frame) return before;
    return (struct context){downstream, .on_background_thread = true};
}

static int running_or_waiting_line(const void *frame) {
    int line = line_holder(frame);
    if (line) return line;
    if (atomic_load_explicit(&releases_left, memory_order_relaxed) < RELEASES_PER_READING / 2)
        atomic_store_explicit(&releases_left, RELEASES_PER_READING, memory_order_relaxed);
    return atomic_load_explicit(&waiting_line, memory_order_acquire);
}

int context_holder(void) {
    const void *frame = python_frame();
    if (context.stage == NO_HOLDER) return running_or_waiting_line(frame);
    /* Python within a stage is a generator or a py_function. */
    int line =
        frame != context.outer_frame ? line_holder_since(frame, context.outer_frame) : NO_HOLDER;
    return line ? line : context.stage;
}

int context_line(void) { return running_or_waiting_line(python_frame()); }

static void note_waiting_line(const void *frame) {
    int line = context.stage == NO_HOLDER ? line_holder(frame) : NO_HOLDER;
    if (line) atomic_store_explicit(&waiting_line, line, memory_order_release);
}

/* TensorFlow gives up the GIL before it hands work to its threads. Those cannot safely read another
 * thread's frames, so the line is noted here, or else when the work is scheduled. */
void *hook_release_gil(void) {
    int left = atomic_load_explicit(&releases_left, memory_order_relaxed);
    if (left > 0) atomic_store_explicit(&releases_left, left - 1, memory_order_relaxed);
    has_skipped_its_line = left <= 0 && !detail_is_on() && tensorflow.schedule;
    void *thread = tensorflow.release_gil();
    if (!has_skipped_its_line) note_waiting_line(python_frame_of(thread));
    return thread;
}

/* Eager execution keeps a kernel for each op and set of attributes that it has run. */
void *hook_cache_kernel(struct result kernel, void *a, void *b, void *c, void *d) {
    atomic_fetch_add_explicit(&holders[context_line()].kernels, 1, memory_order_relaxed);
    return CALL_RETURNING(tensorflow.cache_kernel, result_address(kernel), a, b, c, d);
}

/* Work that a stage schedules, such as the calls of a parallel map, stays that stage's. */
struct stage_task {
    struct closure *work;
    intptr_t stage;
};

static void run_stage_task(const void *state) {
    const struct stage_task *stage_task = state;
    SCOPE_GUARD(struct context, before, context_enter((int)stage_task->stage), context_restore);
    stage_task->work->invoke(stage_task->work->state);
}

static bool manage_stage_task(void *to, const void *from, int operation) {
    struct stage_task *target = to;
    const struct stage_task *source = from;
    if (operation == DESTROY) {
        target->work->manage(target->work->state, target->work->state, DESTROY);
        free(target->work);
    } else if (operation == CLONE) {
        struct closure *copy = malloc(sizeof *copy);
        if (!copy) abort(); /* as TensorFlow's own copy would, on an uncaught bad_alloc */
        *copy = *source->work;
        copy->manage(copy->state, source->work->state, CLONE);
        *target = (struct stage_task){copy, source->stage};
    } else {
        target->work = NULL;
    }
    return false;
}

void hook_schedule(void *pool, struct closure *work) {
    if (has_skipped_its_line && context.stage == NO_HOLDER) {
        has_skipped_its_line = false;
        note_waiting_line(python_frame());
    }
    struct closure *moved =
        context.stage != NO_HOLDER && work->manage ? malloc(sizeof *moved) : NULL;
    if (moved) {
        *moved = *work;
        *work = (struct closure){
            {moved, (void *)(intptr_t)context.stage}, manage_stage_task, run_stage_task};
    }
    tensorflow.schedule(pool, work);
}
