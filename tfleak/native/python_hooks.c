#include "python_hooks.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <time.h>

#include "deferred_calls.h"
#include "hash_table.h"
#include "python_frames.h"
#include "rebind.h"

/* The hold expires, in case a signal handler of the job's interrupts the agent and never
 * returns. */
enum { MAX_HOLD_SECONDS = 10 };

/* Other threads wait for a fifth of a second at most, in case the owner has released the GIL to
 * wait for one of them. */
enum { MAX_PAUSES = 1000, PAUSE_NANOSECONDS = 200000 };

static _Atomic time_t owned_until;
static THREAD_LOCAL bool owns_gil;
static _Atomic enum { UNRESERVED, RESERVED, RELEASED_BY_OWNER } reservation;
static _Atomic(pthread_mutex_t *) gil_mutex;
static uintptr_t runtime_start, runtime_size; /* where the interpreter has its GIL */

static time_t seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec;
}

static bool is_in_runtime(const pthread_mutex_t *mutex) {
    return (uintptr_t)mutex - runtime_start < runtime_size;
}

/* Sleeps while the owner has released the GIL. The mutex is locked on entry and on return. */
static void wait_for_owner(pthread_mutex_t *mutex) {
    int saved_errno = errno;
    for (int pauses = 0; reservation == RELEASED_BY_OWNER && mutex == gil_mutex; pauses++) {
        if (pauses == MAX_PAUSES) reservation = UNRESERVED;
        pthread_mutex_unlock(mutex);
        nanosleep(&(struct timespec){0, PAUSE_NANOSECONDS}, NULL);
        pthread_mutex_lock(mutex);
    }
    errno = saved_errno;
}

/* A thread locks the GIL's mutex once to let go of the GIL, and once to take it. */
static int hook_lock(pthread_mutex_t *mutex) {
    int result = pthread_mutex_lock(mutex);
    if (reservation == UNRESERVED || !is_in_runtime(mutex)) return result;
    if (!owns_gil) {
        wait_for_owner(mutex);
        return result;
    }
    if (!gil_mutex) gil_mutex = mutex;
    if (mutex == gil_mutex && reservation != UNRESERVED)
        reservation = reservation == RESERVED ? RELEASED_BY_OWNER : RESERVED;
    return result;
}

/* A thread demands the GIL when its wait times out. Woken for no reason, as any wait on a condition
 * may be, it just waits again. */
static int hook_timed_wait(pthread_cond_t *condition, pthread_mutex_t *mutex,
                           const struct timespec *deadline) {
    int result = pthread_cond_timedwait(condition, mutex, deadline);
    if (!owns_gil) wait_for_owner(mutex);
    if (result != ETIMEDOUT || !is_in_runtime(mutex)) return result;
    gil_mutex = mutex;
    return !owns_gil && owned_until && seconds() < owned_until ? 0 : result;
}

static bool hook_interpreter(void) {
    Dl_info library;
    const Elf64_Sym *symbol = NULL;
    void *runtime = dlsym(RTLD_DEFAULT, "_PyRuntime");
    if (!runtime || !dladdr1(runtime, &library, (void **)&symbol, RTLD_DL_SYMENT) || !symbol)
        return false;
    runtime_start = (uintptr_t)runtime;
    runtime_size = symbol->st_size;
    struct binding hooks[] = {
        {"pthread_cond_timedwait", (void (*)(void))hook_timed_wait,
         .real = (const void *)pthread_cond_timedwait},
        {"pthread_mutex_lock", (void (*)(void))hook_lock, .real = (const void *)pthread_mutex_lock},
    };
    enum rebinding result = INTERRUPTED;
    while (result == INTERRUPTED) result = rebind(hooks, sizeof hooks / sizeof *hooks, IN_PYTHON);
    return result == DONE;
}

bool tfleak_keep_gil(bool on) {
    static int hooked;
    if (!hooked) hooked = hook_interpreter() ? 1 : -1;
    reservation = UNRESERVED;
    owns_gil = on;
    owned_until = on ? seconds() + MAX_HOLD_SECONDS : 0;
    /* A thread that has just timed out makes its demand under this lock. It is then met as this
     * call returns, before the caller has touched anything. */
    pthread_mutex_t *mutex = gil_mutex;
    if (on && mutex) {
        pthread_mutex_lock(mutex);
        pthread_mutex_unlock(mutex);
    }
    return hooked > 0;
}

void tfleak_reserve_gil(void) { reservation = RESERVED; }

void gil_forget_parent(void) {
    reservation = UNRESERVED;
    if (!owns_gil) owned_until = 0;
}

/* Before 3.11 there is no PyThreadState_EnterTracing, and this is the offset of `tracing` in
 * PyThreadState.
 * https://github.com/python/cpython/blob/v3.10.0/Include/cpython/pystate.h */
enum { TRACING = 44, METH_VARARGS = 1 };

static struct {
    void *(*call)(void *function, void *arguments);
    void *(*make_function)(void *method, void *self, void *module);
    char *(*this_thread)(void);
    void (*enter_tracing)(void *thread), (*leave_tracing)(void *thread);
    void (*increment_references)(void *object), (*decrement_references)(void *object);
    void *none;
} python;

/* Replays the calls that were deferred, since they came first. Returns false if that raised. */
static bool replay_deferred_calls(void) {
    void *replayer = deferred_replayer();
    if (!replayer) return true;
    void *result = python.call(replayer, NULL);
    python.decrement_references(result);
    return result;
}

/* Python does not trace a trace function, so the call is made to look like one. `call` is empty
 * unless the function may have its repeats deferred. */
static void *run_untraced(void *function, void *arguments, struct hooked_call call) {
    char *thread = python.this_thread();
    python.enter_tracing(thread);
    struct hooked_call outer = deferred_swap_running(call);
    void *result = replay_deferred_calls() ? python.call(function, arguments) : NULL;
    deferred_swap_running(outer);
    python.leave_tracing(thread);
    return result;
}

static void *call_untraced(void *function, void *arguments) {
    return run_untraced(function, arguments, (struct hooked_call){0});
}

static void *call_or_defer(void *listener, void *arguments) {
    const void *thread = python.this_thread();
    struct hooked_call call = {listener, arguments, thread, python_frame_of(thread)};
    if (!deferred_add(&call)) return run_untraced(listener, arguments, call);
    python.increment_references(python.none);
    return python.none;
}

static void increment_tracing(void *thread) { ++*(int *)((char *)thread + TRACING); }
static void decrement_tracing(void *thread) { --*(int *)((char *)thread + TRACING); }

static void find_python_functions(void) {
    python.call = dlsym(RTLD_DEFAULT, "PyObject_CallObject");
    python.make_function = dlsym(RTLD_DEFAULT, "PyCFunction_NewEx");
    python.this_thread = dlsym(RTLD_DEFAULT, "PyThreadState_Get");
    python.enter_tracing = dlsym(RTLD_DEFAULT, "PyThreadState_EnterTracing") ?: increment_tracing;
    python.leave_tracing = dlsym(RTLD_DEFAULT, "PyThreadState_LeaveTracing") ?: decrement_tracing;
    python.increment_references = dlsym(RTLD_DEFAULT, "Py_IncRef");
    python.decrement_references = dlsym(RTLD_DEFAULT, "Py_DecRef");
    python.none = dlsym(RTLD_DEFAULT, "_Py_NoneStruct");
}

void *tfleak_hide_from_tracers(void *function, bool may_defer) {
    static struct {
        const char *name;
        void *(*call)(void *, void *);
        int flags;
        const char *doc;
    } plain = {"tfleak", call_untraced, METH_VARARGS, NULL},
      deferring = {"tfleak", call_or_defer, METH_VARARGS, NULL};
    if (!python.call) find_python_functions();
    return python.make_function(may_defer ? &deferring : &plain, function, NULL);
}
