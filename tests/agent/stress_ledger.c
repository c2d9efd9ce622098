/* Drives the ledger's tables and hooks from several threads against a pretend TensorFlow, for the
 * sanitizers to watch. malloc_hooks.c is left out: a sanitizer has its own malloc. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "elements.h"
#include "iterators.h"
#include "mappings.h"
#include "tf_allocators.h"
#include "thread_context.h"
#include "views.h"

enum { THREADS = 4, ROUNDS = 40, DEPTH = 300, SIZE = 8192 };

struct tensorflow tensorflow;
THREAD_LOCAL bool heap_muted;
bool heap_is_watched(void) { return false; }

struct fake {
    const char *trace_name;
    struct fake *input;
    struct tensor kept[DEPTH];
    int count;
};

static size_t size_of(const struct tensor_buffer *buffer) { return buffer ? SIZE : 0; }
static struct tensor_buffer *root_of(struct tensor_buffer *buffer) { return buffer; }
static void *const vtable[] = {size_of, root_of};

static void *allocate(size_t size, size_t alignment) { return aligned_alloc(alignment, size); }
static void construct(void *self, const void *params) { assert(self && !params); }
static void destruct(void *self) { assert(self); }
static void *initialize(struct result status, void *self, void *unused, const void *parent,
                        const void *prefix) {
    return self == parent || prefix ? unused : result_address(status);
}

static void trace_name(struct result result, void *self) {
    struct cxx_string *name = result_address(result);
    name->text = strdup(((struct fake *)self)->trace_name);
}

static void release(struct tensor tensor) {
    hook_free(tensor.buffer->data);
    free(tensor.buffer);
}

/* A source makes a tensor; anything else fills its buffer from its input and hands one on. */
static void *get_next(struct result status, void *self, void *unused, struct tensor_vector *out,
                      bool *end) {
    struct fake *fake = self;
    if (fake->input) {
        while (fake->count < DEPTH) {
            hook_iterator_get_next(status, fake->input, unused, out, end);
            fake->kept[fake->count++] = *out->begin;
        }
        *out->begin = fake->kept[--fake->count];
    } else {
        struct tensor_buffer *buffer = malloc(sizeof *buffer);
        *buffer = (struct tensor_buffer){vtable, 1, hook_aligned_malloc(SIZE, 64)};
        *out->begin = (struct tensor){.dtype = DT_FLOAT, .count = SIZE / 4, .buffer = buffer};
    }
    out->end = out->begin + 1;
    return result_address(status);
}

static void run_closure(const void *state) { **(int *const *)state = context.stage; }
static bool manage_closure(void *to, const void *from, int operation) {
    if (operation == 2) memcpy(to, from, 2 * sizeof(void *));
    return false;
}

/* As a thread pool may: copy the work, and run the copy for no stage. */
static void schedule(void *pool, void *work) {
    struct closure *given = work, copy = *given;
    given->manage(copy.state, given->state, 2);
    struct context before = context;
    context = (struct context){0};
    copy.invoke(copy.state);
    context = before;
    copy.manage(copy.state, copy.state, 3);
    assert(!pool);
}

static void check_stage_tasks(int holder) {
    int ran_for = -1;
    struct closure work = {{&ran_for, NULL}, manage_closure, run_closure};
    struct context before = context_enter(holder);
    hook_schedule(NULL, &work);
    context = before;
    work.manage(work.state, work.state, 3);
    assert(ran_for == holder);
}

static void *run_pipelines(void *unused) {
    int shuffle_holder = holder_find_by_name("shuffle", strlen("shuffle"));
    for (int round = 0; round < ROUNDS; round++) {
        struct fake source = {.trace_name = "Iterator::Shuffle::Range#name=Range:1,shapes=[]#"};
        struct fake shuffle = {.trace_name = "Iterator::Shuffle#name=fused(shuffle,b),shapes=[]#",
                               .input = &source};
        hook_iterator_construct(&shuffle, NULL);
        hook_iterator_initialize((struct result){0}, &shuffle, NULL, NULL, NULL);
        hook_iterator_construct(&source, NULL);
        hook_iterator_initialize((struct result){0}, &source, NULL, &shuffle, NULL);
        struct tensor tensor;
        struct tensor_vector element = {&tensor, &tensor, &tensor + 1};
        bool end = false;
        hook_iterator_get_next((struct result){0}, &shuffle, NULL, &element, &end);
        assert(holders[shuffle_holder].bytes.now >= (DEPTH - 1) * SIZE);
        release(tensor);
        while (shuffle.count) release(shuffle.kept[--shuffle.count]);
        hook_iterator_destruct(&source);
        hook_iterator_destruct(&shuffle);
        check_stage_tasks(shuffle_holder);
    }
    return unused;
}

/* This is SubBuffer, a view of part of another buffer. */
struct view {
    struct tensor_buffer buffer, *root;
};

enum { VIEWS = 8 };
static int outer_stage, source_stage, keeper_stage, next_stage;

static size_t size_of_view(const struct tensor_buffer *view) { return view ? SIZE / VIEWS : 0; }
static struct tensor_buffer *root_of_view(struct tensor_buffer *view) {
    return ((struct view *)view)->root;
}
static void *const view_vtable[] = {size_of_view, root_of_view};

static struct tensor slice(struct tensor_buffer *root) {
    struct view *view = malloc(sizeof *view);
    *view = (struct view){{view_vtable, 1, root->data}, root};
    root->references++;
    return (struct tensor){.dtype = DT_FLOAT, .buffer = &view->buffer};
}

static void release_view(struct tensor view) {
    struct tensor_buffer *root = root_of_view(view.buffer);
    if (!--root->references) {
        hook_free(root->data);
        hook_free(root);
    }
    hook_free(view.buffer);
}

/* Cuts parents into views for a shuffle, which is charged for each until its last view leaves. */
static void *shuffle_views(void *unused) {
    context_enter(outer_stage);
    for (int round = 0; round < ROUNDS * VIEWS; round++) {
        struct tensor_buffer *root = malloc(sizeof *root);
        *root = (struct tensor_buffer){vtable, 1, hook_aligned_malloc(SIZE, 64)};
        struct tensor whole = {.dtype = DT_FLOAT, .buffer = root}, views[VIEWS];
        for (int i = 0; i < VIEWS; i++) {
            views[i] = slice(root);
            struct tensor_vector element = {&views[i], &views[i] + 1, &views[i] + 1};
            if (!i) views_open_input(&whole, &whole + 1, &element, source_stage, outer_stage);
            element_deliver(&element, outer_stage, keeper_stage, false, false);
        }
        assert(block_holder(tfleak_block_at(root->data)) == outer_stage);
        views_close_input(&whole, &whole + 1);
        root->references--;
        for (int i = 0; i < VIEWS; i++) {
            struct tensor_vector element = {&views[i], &views[i] + 1, &views[i] + 1};
            element_deliver(&element, keeper_stage, next_stage, false, false);
            int expected = i < VIEWS - 1 ? keeper_stage : next_stage;
            assert(block_holder(tfleak_block_at(root->data)) == expected);
            release_view(views[i]);
        }
    }
    return unused;
}

static void check_views(void) {
    tensorflow.follows_views = true;
    outer_stage = tfleak_open_holder("flat_map", NO_HOLDER);
    source_stage = tfleak_open_holder("slices", NO_HOLDER);
    keeper_stage = tfleak_open_holder("keeper", NO_HOLDER);
    next_stage = tfleak_open_holder("next", NO_HOLDER);
    struct holder *keeper = &holders[keeper_stage];
    keeper->storage = STORES_AT_RANDOM;
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, shuffle_views, NULL);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    struct view_counts *counts = &keeper->views;
    assert(!keeper->bytes.now && !counts->pinned && !counts->pinned_bytes && !counts->used_bytes);
    assert(counts->parents == THREADS * ROUNDS * VIEWS && counts->maker == source_stage);
    assert(counts->view_bytes == counts->parent_bytes);
    assert(counts->parent_bytes_by_view == VIEWS * counts->parent_bytes);
}

static void check_table_against_an_array(void) {
    static struct table table;
    static uint64_t model[50000];
    unsigned seed = 1;
    for (int i = 0; i < 500000; i++) {
        size_t index = (size_t)rand_r(&seed) % 50000;
        uintptr_t key = (index + 1) * (index % 2 ? 16 : 1 << 24); /* some share a filter counter */
        if (rand_r(&seed) % 3) {
            *table_lock(&table, key, true) = model[index] = (uint64_t)i + 1;
            table_unlock(&table, key);
        } else {
            assert(table_take(&table, key) == model[index]);
            model[index] = 0;
        }
        assert(table_get(&table, key) == model[index]);
    }
}

static void check_tables_are_bounded(void) {
    static struct table table;
    uintptr_t stored = 0;
    /* Keys with one filter index all fall in one shard. */
    for (uintptr_t high = 1; table_lock(&table, high << 44, true); high++, stored++)
        table_unlock(&table, high << 44);
    assert(stored == TABLE_MAX_SHARD_SLOTS / 4 * 3);
    int last = 0;
    for (int caller = 1; caller <= MAX_HOLDERS; caller++)
        last = holder_for_path((struct place[PATH_DEPTH]){{3, 7}, {3, caller}});
    assert(holders[last].path[0].line == 7 && !holders[last].path[1].file);
    for (int line = 1; line <= MAX_HOLDERS; line++)
        last = holder_for_path((struct place[PATH_DEPTH]){{3, line}});
    assert(last == OTHER_LINES);
    for (int neighbour = 1; neighbour <= MAX_STAGES; neighbour++)
        last = holder_for_unnamed_stage("Map", neighbour);
    assert(last == OTHER_STAGES);
}

static int64_t resident_bytes(int holder) {
    struct shared_totals totals;
    tfleak_update_mappings(&totals);
    return holders[holder].bytes.now;
}

/* Whatever is cut out of a mapping, its holder has just the resident pages. */
static void *map_and_cut(void *name) {
    enum { PAGES = 64, FLAGS = MAP_PRIVATE | MAP_ANONYMOUS };
    const int PAGE = getpagesize();
    int holder = tfleak_open_holder(name, NO_HOLDER);
    unsigned seed = (unsigned)holder;
    context_enter(holder);
    for (int round = 0; round < ROUNDS; round++) {
        char *start = mmap(NULL, PAGES * PAGE, PROT_READ | PROT_WRITE, FLAGS, -1, 0);
        mapping_created(start, PAGES * PAGE, FLAGS, PROT_WRITE, -1, NULL);
        memset(start, 1, PAGES * PAGE);
        long from = rand_r(&seed) % PAGES, cut = rand_r(&seed) % (PAGES - from);
        mapping_removed(start + from * PAGE, (size_t)cut * PAGE);
        for (int i = 0; i < 10; i++) resident_bytes(holder);
        assert(resident_bytes(holder) == (PAGES - cut) * PAGE && !holders[holder].room);
        mapping_removed(start, PAGES * PAGE);
        munmap(start, PAGES * PAGE);
        assert(!resident_bytes(holder) && !holders[holder].room);
    }
    return NULL;
}

/* A reservation is not scanned until it is opened, and then only around the part that was. */
static void check_a_reservation(void) {
    const size_t MIB = 1 << 20, SIZE = 1024 * MIB;
    enum { FLAGS = MAP_PRIVATE | MAP_ANONYMOUS, READ_AND_WRITE = PROT_READ | PROT_WRITE };
    context_enter(tfleak_open_holder("reserver", NO_HOLDER));
    char *start = mmap(NULL, SIZE, PROT_NONE, FLAGS, -1, 0);
    madvise(start, SIZE, MADV_NOHUGEPAGE);
    mapping_created(start, SIZE, FLAGS, PROT_NONE, -1, check_a_reservation);
    int holder = block_holder(mapping_at(start));
    /* These pages are opened behind the ledger's back, so only a needless scan finds them. */
    mprotect(start, SIZE, READ_AND_WRITE);
    memset(start + 900 * MIB, 1, MIB);
    assert(holder && resident_bytes(holder) == 0);
    for (size_t at = 0; at < 600 * MIB; at += 6 * MIB) {
        mapping_made_accessible(start + at, 4 * MIB);
        start[at] = 1;
    }
    assert(resident_bytes(holder) == 100 * getpagesize());
    assert(holders[holder].room == (int64_t)SIZE - 100 * getpagesize());
    mapping_removed(start, SIZE);
    munmap(start, SIZE);
    assert(!resident_bytes(holder) && !holders[holder].room);
}

static void check_mappings(void) {
    static char *names[THREADS] = {"a", "b", "c", "d"};
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, map_and_cut, names[i]);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

int main(void) {
    tensorflow = (struct tensorflow){
        .aligned_malloc = allocate,
        .iterator_construct = construct,
        .iterator_destruct = destruct,
        .iterator_initialize = initialize,
        .iterator_get_next = get_next,
        .schedule = schedule,
        .iterator_trace_name = trace_name,
        .operator_delete = free,
    };
    int shuffle = tfleak_open_holder("shuffle", NO_HOLDER);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, run_pipelines, NULL);
    static struct reading readings[16];
    for (int i = 0; i < 2000; i++) tfleak_read_holders(readings, 16);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);

    const struct holder *holder = &holders[shuffle];
    assert(!holder->bytes.now && !holder->queued.now && !holder->iterators.now);
    assert(holder->iterators_made == THREADS * ROUNDS &&
           holder->received == THREADS * ROUNDS * DEPTH);
    assert(tfleak_elements_drawn() == THREADS * ROUNDS);
    check_views();
    check_mappings();
    check_a_reservation();
    check_table_against_an_array();
    check_tables_are_bounded();
    puts("balanced");
}
