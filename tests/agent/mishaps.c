/* What can go wrong around the ledger's hooks. Its argument is a library whose `ask` calls getpid. */
#include <assert.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "block_table.h"
#include "iterators.h"
#include "rebind.h"
#include "tf_allocators.h"
#include "thread_context.h"
#include "xla_plans.h"

void run_out_of_memory(void);
bool throws(void (*call)(void));
extern void (*spell_four)(void), (*add_twelve)(void);
bool spells_four(void (*spell)(void)), adds_twelve(void (*add)(void));

struct tensorflow tensorflow;
THREAD_LOCAL bool heap_muted;
bool heap_is_watched(void) { return false; }

static void *pool;
static void name_of(struct result result, void *self) {
    struct cxx_string *name = result_address(result);
    name->text = strdup(self == pool ? "GPU_0_bfc" : "Iterator::Range#name=range#");
}
static void construct(void *self, const void *params) { assert(self && !params); }
static void *initialize(struct result status, void *self, void *unused, const void *parent,
                        const void *prefix) {
    return self == parent || prefix ? unused : result_address(status);
}
static void *stats_of(struct result stats, void *self) {
    return *(char *)self ? result_address(stats) : NULL;
}

static void allocate_a_tensor(void) { hook_aligned_malloc(64, 64); }
static void allocate_from_the_pool(void) { hook_pool_allocate(pool, 64, 64, NULL); }
static void draw_an_element(void) {
    static char iterator;
    hook_iterator_construct(&iterator, NULL);
    hook_iterator_initialize((struct result){0}, &iterator, NULL, NULL, NULL);
    hook_iterator_get_next((struct result){0}, &iterator, NULL, NULL, NULL);
}

static void check_exceptions(void) {
    void (*fail)(void) = run_out_of_memory;
    memcpy(&tensorflow.aligned_malloc, &fail, sizeof fail);
    memcpy(&tensorflow.pool_allocate, &fail, sizeof fail);
    memcpy(&tensorflow.iterator_get_next, &fail, sizeof fail);
    tfleak_open_holder("range", NO_HOLDER);
    assert(find_unwinder());
    assert(throws(allocate_a_tensor) && !heap_muted);
    assert(throws(allocate_from_the_pool) && context.stage == NO_HOLDER);
    assert(throws(draw_an_element) && context.stage == NO_HOLDER);
}

DEFINE_RETURNING_ENTRY(hook_assign_buffers);
DEFINE_RETURNING_ENTRY(hook_iterator_initialize);

/* C++ calls a hook, which calls C++: the result and each argument must arrive. */
static void check_the_calling_convention(void) {
    memcpy(&tensorflow.iterator_initialize, &spell_four, sizeof spell_four);
    memcpy(&tensorflow.assign_buffers, &add_twelve, sizeof add_twelve);
    assert(spells_four(RETURNING_ENTRY(hook_iterator_initialize)));
    assert(adds_twelve(RETURNING_ENTRY(hook_assign_buffers)));
}

static void check_a_destroyed_pool_is_not_asked(void) {
    struct pool_reading readings[MAX_POOLS];
    assert(tfleak_read_pools(readings, true) == 1);
    hook_pool_delete(pool);
    assert(tfleak_read_pools(readings, true) == 0);
}

static const char *running_op;
static const uintptr_t *annotation(void) { return (const uintptr_t *)&running_op; }

/* Both cuDNN and cuFFT ask for scratch space without a retry, but only cuDNN can do without it. */
static void check_which_requests_are_optional(void) {
    const bool retries = true, does_not_retry = false;
    tensorflow.annotation = annotation;
    running_op = "model/conv2d/convolution";
    assert(request_is_optional(&does_not_retry));
    assert(!request_is_optional(&retries) && !request_is_optional(NULL));
    running_op = "model/stft/rfft";
    assert(!request_is_optional(&does_not_retry));
    tensorflow.annotation = NULL;
}

static _Atomic bool is_over;
static _Atomic long loads;
static pid_t hooked_getpid(void) { return -1; }

static void *load_and_call(void *path) {
    for (; !is_over; loads++) {
        void *library = dlopen(path, loads % 2 ? RTLD_LAZY : RTLD_NOW);
        pid_t (*ask)(void) = dlsym(library, "ask");
        for (int i = 0; i < 50; i++) assert(ask());
        dlclose(library);
    }
    return NULL;
}

/* A relocation that is written early, or after its library has gone, ends in a crash. */
static void check_rebinding_under_a_running_thread(char *path) {
    struct binding binding = {"getpid", (void (*)(void))hooked_getpid, dlsym(RTLD_NEXT, "getpid"),
                              .optional = true};
    pthread_t thread;
    pthread_create(&thread, NULL, load_and_call, path);
    while (loads < 3000) assert(rebind(&binding, 1, EVERYWHERE) != REFUSED);
    is_over = true;
    pthread_join(thread, NULL);
    pid_t (*ask)(void) = dlsym(dlopen(path, RTLD_NOW), "ask");
    assert(rebind(&binding, 1, EVERYWHERE) == DONE && ask() == -1);
}

static void check_coarse_sampling(void) {
    for (int i = 0; i < 10000; i++) sampling_count(SAMPLE_BYTES, false);
    assert(!sampling_is_coarse()); /* they are kept */
    for (int i = 0; i < 10000; i++) sampling_count(i % 2 ? -SAMPLE_BYTES : SAMPLE_BYTES, false);
    for (int i = 0; i < 10000; i++) sampling_count(i % 2 ? -SAMPLE_BYTES : SAMPLE_BYTES, false);
    assert(sampling_is_coarse());
    int64_t coarsely_kept = 0;
    for (int i = 0; i < 10000000; i++) { /* a slow leak among blocks that die young */
        bool coarse = sampling_is_coarse();
        sampling_count(coarse ? COARSE_BYTES : i % 2 ? -SAMPLE_BYTES : SAMPLE_BYTES, coarse);
        coarsely_kept += coarse * COARSE_BYTES;
    }
    assert(coarsely_kept <= 2 << 20);
}

int main(int count, char **words) {
    assert(count == 2);
    tensorflow = (struct tensorflow){
        .pool_name = name_of,
        .pool_stats = stats_of,
        .pool_delete = free,
        .iterator_construct = construct,
        .iterator_initialize = initialize,
        .iterator_trace_name = name_of,
        .operator_delete = free,
    };
    pool = calloc(1, 64);
    check_exceptions();
    check_the_calling_convention();
    check_a_destroyed_pool_is_not_asked();
    check_which_requests_are_optional();
    check_coarse_sampling();
    check_rebinding_under_a_running_thread(words[1]);
    puts("survived");
}
