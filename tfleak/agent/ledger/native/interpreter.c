#include "interpreter.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <time.h>

#include "rebind.h"
#include "table.h"

/* In case a signal handler of the job's interrupts the agent, and never returns. */
enum { LONGEST_KEEP_SECONDS = 10 };

/* A fifth of a second, in case the keeper has let go to wait for a thread that needs the GIL. */
enum { MOST_PAUSES = 1000, PAUSE_NANOSECONDS = 200000 };

static _Atomic time_t kept_until;
static THREAD_LOCAL bool keeps;
static _Atomic enum { OPEN, RESERVED, SET_ASIDE } reservation;
static _Atomic(pthread_mutex_t *) gil_mutex;
static uintptr_t runtime_start, runtime_size; /* where the interpreter has its GIL */

static time_t seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec;
}

static bool is_interpreters(const pthread_mutex_t *mutex) {
    return (uintptr_t)mutex - runtime_start < runtime_size;
}

/* With the mutex locked, as it is again afterwards. */
static void stand_back(pthread_mutex_t *mutex) {
    int usual = errno;
    for (int pauses = 0; reservation == SET_ASIDE && mutex == gil_mutex; pauses++) {
        if (pauses == MOST_PAUSES) reservation = OPEN;
        pthread_mutex_unlock(mutex);
        nanosleep(&(struct timespec){0, PAUSE_NANOSECONDS}, NULL);
        pthread_mutex_lock(mutex);
    }
    errno = usual;
}

/* A thread locks the GIL's mutex once to let go of the GIL, and once to take it. */
static int hook_lock(pthread_mutex_t *mutex) {
    int result = pthread_mutex_lock(mutex);
    if (reservation == OPEN || !is_interpreters(mutex)) return result;
    if (!keeps) {
        stand_back(mutex);
        return result;
    }
    if (!gil_mutex) gil_mutex = mutex;
    if (mutex == gil_mutex && reservation != OPEN)
        reservation = reservation == RESERVED ? SET_ASIDE : RESERVED;
    return result;
}

/* A thread demands the GIL when its wait times out. Woken for no reason, as any wait on a condition
 * may be, it just waits again. */
static int hook_timed_wait(pthread_cond_t *condition, pthread_mutex_t *mutex,
                           const struct timespec *deadline) {
    int result = pthread_cond_timedwait(condition, mutex, deadline);
    if (!keeps) stand_back(mutex);
    if (result != ETIMEDOUT || !is_interpreters(mutex)) return result;
    gil_mutex = mutex;
    return !keeps && kept_until && seconds() < kept_until ? 0 : result;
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
    reservation = OPEN;
    keeps = on;
    kept_until = on ? seconds() + LONGEST_KEEP_SECONDS : 0;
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

void interpreter_forget_parent(void) {
    reservation = OPEN;
    if (!keeps) kept_until = 0;
}

/* Before 3.11 there are no functions for it, and the count is here in the thread's state. */
enum { TRACING = 44, METH_VARARGS = 1 };

static struct {
    void *(*call)(void *function, void *arguments);
    char *(*this_thread)(void);
    void (*enter_tracing)(void *thread), (*leave_tracing)(void *thread);
} python;

/* Python does not trace a trace function, so this passes for one. */
static void *call_unseen(void *function, void *arguments) {
    char *thread = python.this_thread();
    python.enter_tracing(thread);
    void *result = python.call(function, arguments);
    python.leave_tracing(thread);
    return result;
}

static void count_in(void *thread) { ++*(int *)((char *)thread + TRACING); }
static void count_out(void *thread) { --*(int *)((char *)thread + TRACING); }

void *tfleak_unseen(void *function) {
    static struct {
        const char *name;
        void *(*call)(void *, void *);
        int flags;
        const char *doc;
    } method = {"tfleak", call_unseen, METH_VARARGS, NULL};
    python.call = dlsym(RTLD_DEFAULT, "PyObject_CallObject");
    python.this_thread = dlsym(RTLD_DEFAULT, "PyThreadState_Get");
    python.enter_tracing = dlsym(RTLD_DEFAULT, "PyThreadState_EnterTracing") ?: count_in;
    python.leave_tracing = dlsym(RTLD_DEFAULT, "PyThreadState_LeaveTracing") ?: count_out;
    void *(*make)(void *, void *, void *) = dlsym(RTLD_DEFAULT, "PyCFunction_NewEx");
    return make(&method, function, NULL);
}
