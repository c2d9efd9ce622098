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

static void allocate_and_free(int mib) {
    for (int i = 0; i < mib * (1 << 20) / COARSE_BYTES; i++) {
        detail_count(COARSE_BYTES, false);
        detail_count(-COARSE_BYTES, false);
    }
}

static int keep_until_detail_is_on(void) {
    int kept = 0;
    for (; !detail_is_on(); kept += COARSE_BYTES) detail_count(COARSE_BYTES, true);
    return kept;
}

static void check_when_detail_is_on(void) {
    detail_reset();
    for (int i = 0; i < 100000; i++) detail_count(SAMPLE_BYTES, false);
    assert(detail_is_on()); /* they are kept */
    allocate_and_free(64);
    assert(keep_until_detail_is_on() == 512 << 10);
    int kept = 512 << 10;
    for (int i = 0; i < 100; i++) { /* a slow leak among blocks that die young */
        allocate_and_free(32);
        kept += keep_until_detail_is_on();
    }
    assert(kept == 2 << 20);
    for (int i = 0; i < 200; i++) allocate_and_free(32); /* a long level period */
    assert(keep_until_detail_is_on() == 512 << 10);
}

/* Each block of a loop is considered once in 16 times, even if the loop has 16 of them. */
static void check_coarse_samples_are_fair(void) {
    detail_reset();
    allocate_and_free(32);
    enum { ROUNDS = 160000 };
    int considered[16] = {0}, taken = 0;
    for (int i = 0; i < 16 * ROUNDS; i++)
        if (!detail_skips_block(64) && detail_restart_countdown()) considered[i % 16]++;
    for (int i = 0; i < ROUNDS; i++) taken += detail_takes_coarse_sample(SAMPLE_BYTES);
    /* The bounds are ten standard deviations wide. */
    for (int i = 0; i < 16; i++) assert(abs(considered[i] - ROUNDS / 16) < 1000);
    assert(abs(taken - ROUNDS / 16) < 1000);
    detail_reset();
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
    check_when_detail_is_on();
    check_coarse_samples_are_fair();
    check_rebinding_under_a_running_thread(words[1]);
    puts("survived");
}
