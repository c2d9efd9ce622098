#include "malloc_hooks.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "block_table.h"
#include "handlers.h"
#include "mappings.h"
#include "native_stacks.h"
#include "pointer_scan.h"
#include "rebind.h"

/* `free` comes last, so that once it is resolved, all the others are. */
#define FOR_EACH_FUNCTION(DO)                                                    \
    DO(mmap) DO(mmap64) DO(munmap) DO(mremap) DO(mprotect) DO(malloc) DO(calloc) \
    DO(realloc) DO(memalign) DO(aligned_alloc) DO(posix_memalign) DO(free)

/* These are the real functions, which come next after the ledger in the search order. */
static struct {
    void *(*malloc)(size_t);
    void *(*calloc)(size_t, size_t);
    void *(*realloc)(void *, size_t);
    void *(*memalign)(size_t, size_t);
    void *(*aligned_alloc)(size_t, size_t);
    int (*posix_memalign)(void **, size_t, size_t);
    void (*free)(void *);
    __typeof(mmap) *mmap, *mmap64;
    __typeof(munmap) *munmap;
    __typeof(mremap) *mremap;
    __typeof(mprotect) *mprotect;
} next;
/* This is the code of the library that serves malloc. What it maps is counted block by block. */
static uintptr_t allocator_start, allocator_end;

THREAD_LOCAL bool heap_muted;
static _Atomic bool watching, interposed;

/* dlsym may itself allocate before `next` is known. That happens before any thread starts. */
static _Alignas(16) char bootstrap_heap[4096];
static size_t bootstrap_used;

static bool is_bootstrap_block(const void *address) {
    return (uintptr_t)address - (uintptr_t)bootstrap_heap < sizeof bootstrap_heap;
}

static void *bootstrap_block(size_t size) {
    if (size > sizeof bootstrap_heap - bootstrap_used) return NULL;
    void *block = bootstrap_heap + bootstrap_used;
    bootstrap_used += (size + 15) & ~(size_t)15;
    return block;
}

static void resolve_functions(void *library) {
#define FIND(name) next.name = dlsym(library, #name);
    FOR_EACH_FUNCTION(FIND)
}

static bool find_next(void) {
    static volatile bool finding;
    if (finding) return false;
    finding = true;
    resolve_functions(RTLD_NEXT);
    interposed = true; /* nobody calls these functions unless the ledger is preloaded */
    return true;
}

static inline bool ready(void) { return __builtin_expect(next.free != NULL, 1) || find_next(); }

static inline bool is_watching(void) {
    return atomic_load_explicit(&watching, memory_order_relaxed);
}

/* Call this for each block that `detail_skips_block` has not skipped. */
static inline void *record_block(void *address, size_t size, const void *caller) {
    bool is_small = size < SAMPLE_BYTES;
    bool is_coarse = is_small && detail_restart_countdown();
    if (__builtin_expect(block_is_sampled(address, size), 0) && is_watching() && !heap_muted) {
        allocation_site = caller;
        if (is_small)
            block_allocated_small(address, size, is_coarse);
        else
            block_allocated(address, size, BLOCK);
    }
    return address;
}

__attribute__((always_inline)) static inline void *record_or_skip(void *address, size_t size) {
    if (detail_skips_block(size)) return address;
    return record_block(address, size, __builtin_return_address(0));
}

/* Returns what a request takes from the heap. For a small block, malloc's header and rounding
 * are much of that. */
static inline size_t footprint(size_t size) {
    if (size > 256) return size;
    if (size <= 24) return 32;
    return (size + 8 + 15) & ~(size_t)15;
}

/* This is not inlined, so that a skipped block's malloc saves no register and ends in a jump. */
__attribute__((noinline)) static void *malloc_and_record(size_t size, const void *caller) {
    if (!ready()) return bootstrap_block(size);
    if (!is_watching()) return next.malloc(size);
    return record_block(next.malloc(size), footprint(size), caller);
}

static void *watched_malloc(size_t size) {
    if (detail_skips_block(size)) return next.malloc(size);
    return malloc_and_record(size, __builtin_return_address(0));
}

static void *watched_calloc(size_t count, size_t size) {
    return ready() ? record_or_skip(next.calloc(count, size), footprint(count * size))
                   : bootstrap_block(count * size);
}

static void *watched_realloc(void *address, size_t size) {
    if (is_bootstrap_block(address)) {
        size_t available = (size_t)(bootstrap_heap + sizeof bootstrap_heap - (char *)address);
        void *moved = watched_malloc(size);
        return moved ? memmove(moved, address, size < available ? size : available) : NULL;
    }
    if (!ready()) return bootstrap_block(size);
    block_freed(address);
    return record_or_skip(next.realloc(address, size), footprint(size));
}

static void *watched_memalign(size_t alignment, size_t size) {
    return ready() ? record_or_skip(next.memalign(alignment, size), size) : NULL;
}

static void *watched_aligned_alloc(size_t alignment, size_t size) {
    return ready() ? record_or_skip(next.aligned_alloc(alignment, size), size) : NULL;
}

static int watched_posix_memalign(void **address, size_t alignment, size_t size) {
    int error = ready() ? next.posix_memalign(address, alignment, size) : ENOMEM;
    if (!error) record_or_skip(*address, size);
    return error;
}

/* glibc keeps a block's size just before it, where its own free is about to look. The size rules
 * out most small blocks, which spares them the table's filter, which is seldom in the CPU's
 * cache. See `struct malloc_chunk`:
 * https://github.com/bminor/glibc/blob/glibc-2.36/malloc/malloc.c */
static inline bool may_be_recorded(const void *address) {
    return !atomic_load_explicit(&malloc_is_glibc, memory_order_relaxed) ||
           atomic_load_explicit(&has_unsampled_blocks, memory_order_relaxed) ||
           block_is_sampled(address, ((const size_t *)address)[-1]);
}

/* The record is removed first, because once the block is free another thread may be given its
 * address. This is not inlined, so that most frees save no register and end in a jump. */
__attribute__((noinline)) static void remove_and_free(void *address) {
    block_remove(address);
    next.free(address);
}

static void watched_free(void *address) {
    if (!address || is_bootstrap_block(address) || !ready()) return;
    if (may_be_recorded(address) && block_may_be_live(address))
        remove_and_free(address);
    else
        next.free(address);
}

/* The allocator's own calls are left out. It may hold a lock that fork takes after the ledger's. */
static bool is_watched_caller(const void *caller) {
    return watching && (uintptr_t)caller - allocator_start >= allocator_end - allocator_start;
}

/* An allocator may map memory while it starts, before dlsym can safely be called. */
static void *watched_mmap(void *wanted, size_t size, int protection, int flags, int descriptor,
                          off_t offset) {
    void *start = next.mmap ? next.mmap(wanted, size, protection, flags, descriptor, offset)
                            : (void *)syscall(SYS_mmap, wanted, size, (long)protection, (long)flags,
                                              (long)descriptor, offset);
    const void *caller = __builtin_return_address(0);
    if (start != MAP_FAILED && !heap_muted && is_watched_caller(caller))
        mapping_created(start, size, flags, protection, descriptor, caller);
    return start;
}

static __typeof(watched_mmap) watched_mmap64 __attribute__((alias("watched_mmap")));

static int watched_munmap(void *start, size_t size) {
    if (is_watched_caller(__builtin_return_address(0))) mapping_removed(start, size);
    return next.munmap ? next.munmap(start, size) : (int)syscall(SYS_munmap, start, size);
}

static void *watched_mremap(void *start, size_t size, size_t new_size, int flags, ...) {
    va_list more;
    va_start(more, flags);
    void *wanted = flags & MREMAP_FIXED ? va_arg(more, void *) : NULL;
    va_end(more);
    if (is_watched_caller(__builtin_return_address(0)))
        return mapping_moved(next.mremap, start, size, new_size, flags, wanted);
    return next.mremap ? next.mremap(start, size, new_size, flags, wanted)
                       : (void *)syscall(SYS_mremap, start, size, new_size, (long)flags, wanted);
}

static int watched_mprotect(void *start, size_t size, int protection) {
    int result = next.mprotect ? next.mprotect(start, size, protection)
                               : (int)syscall(SYS_mprotect, start, size, (long)protection);
    if (!result && protection != PROT_NONE && is_watched_caller(__builtin_return_address(0)))
        mapping_made_accessible(start, size);
    return result;
}

#define PRELOAD(name) EXPORT __typeof(watched_##name) name __attribute__((alias("watched_" #name)));
FOR_EACH_FUNCTION(PRELOAD)

/* A child that was built with AddressSanitizer would refuse to start behind a preloaded library.
 * The ledger passes each call on to that sanitizer, which is all that the check is for. */
EXPORT const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

void heap_hook_new_libraries(void) {
#define BIND(name) {#name, (void (*)(void))watched_##name, next.name, .optional = true},
    struct binding bindings[] = {FOR_EACH_FUNCTION(BIND)};
    if (ledger_loaded_late) rebind(bindings, sizeof bindings / sizeof *bindings, EVERYWHERE);
}

void tfleak_interpose(void) {
    /* Do not look up malloc itself, because a non-PIE Python gives that an address of its own. */
    Dl_info found;
    void *library = !interposed && dladdr(dlsym(RTLD_DEFAULT, "posix_memalign"), &found)
                        ? dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD)
                        : NULL;
    if (library) {
        resolve_functions(library);
        interposed = true;
    }
    ledger_loaded_late = interposed;
    heap_hook_new_libraries();
}

/* This is PyMemAllocatorEx.
 * https://docs.python.org/3/c-api/memory.html#customize-memory-allocators */
struct python_allocator {
    void *state;
    void *(*malloc)(void *state, size_t size);
    void *(*calloc)(void *state, size_t count, size_t size);
    void *(*realloc)(void *state, void *address, size_t size);
    void (*free)(void *state, void *address);
};

enum { MEMORY_DOMAIN = 1, OBJECT_DOMAIN = 2, LARGEST_SMALL_OBJECT = 512 };

/* Python passes larger requests on to malloc, and rounds the others up.
 * https://github.com/python/cpython/blob/v3.12.0/Objects/obmalloc.c */
static inline void *record_small_object(void *address, size_t size) {
    handlers_object_made();
    return size <= LARGEST_SMALL_OBJECT ? record_or_skip(address, (size + 15) & ~(size_t)15)
                                        : address;
}

/* This is not inlined, for the same reason as `malloc_and_record`. */
__attribute__((noinline)) static void *make_and_record_object(const struct python_allocator *real,
                                                              size_t size) {
    return record_small_object(real->malloc(real->state, size), size);
}

static void *object_malloc(void *state, size_t size) {
    const struct python_allocator *real = state;
    int checks_left = atomic_load_explicit(&handlers_quick_checks_left, memory_order_relaxed);
    if (checks_left <= 0 && (size > LARGEST_SMALL_OBJECT || detail_skips_block(size)))
        return real->malloc(real->state, size);
    return make_and_record_object(real, size);
}

static void *object_calloc(void *state, size_t count, size_t size) {
    const struct python_allocator *real = state;
    return record_small_object(real->calloc(real->state, count, size), count * size);
}

static void *object_realloc(void *state, void *address, size_t size) {
    const struct python_allocator *real = state;
    block_freed(address);
    return record_small_object(real->realloc(real->state, address, size), size);
}

__attribute__((noinline)) static void remove_and_free_object(const struct python_allocator *real,
                                                             void *address) {
    block_remove(address);
    real->free(real->state, address);
}

static void object_free(void *state, void *address) {
    const struct python_allocator *real = state;
    handlers_object_freed(address);
    /* The filter comes first, because the CPU can predict its answer and not the hash's. */
    if (block_may_be_live(address) && block_is_sampled(address, LARGEST_SMALL_OBJECT))
        remove_and_free_object(real, address);
    else
        real->free(real->state, address);
}

/* This is PyObjectArenaAllocator. */
struct arena_allocator {
    void *state;
    void *(*allocate)(void *state, size_t size);
    void (*free)(void *state, void *address, size_t size);
};

static struct arena_allocator real_arenas;

/* The objects in an arena are counted, and so its mapping must not be. */
static void *allocate_muted_arena(void *state, size_t size) {
    bool was_muted = heap_muted;
    heap_muted = true;
    void *arena = real_arenas.allocate(state, size);
    heap_muted = was_muted;
    return arena;
}

static void hide_python_arenas(void) {
    void (*get)(struct arena_allocator *) = dlsym(RTLD_DEFAULT, "PyObject_GetArenaAllocator");
    void (*set)(struct arena_allocator *) = dlsym(RTLD_DEFAULT, "PyObject_SetArenaAllocator");
    if (!get || !set || real_arenas.allocate) return;
    get(&real_arenas);
    set(&(struct arena_allocator){real_arenas.state, allocate_muted_arena, real_arenas.free});
}

/* Installs or removes the hooks on Python's allocators. tracemalloc later restores the allocator
 * that it found, so nothing is changed while its own is in place. */
static void watch_python_objects(bool wanted) {
    static struct python_allocator real[OBJECT_DOMAIN + 1];
    static bool hooked[OBJECT_DOMAIN + 1];
    void (*get)(int, struct python_allocator *) = dlsym(RTLD_DEFAULT, "PyMem_GetAllocator");
    void (*set)(int, struct python_allocator *) = dlsym(RTLD_DEFAULT, "PyMem_SetAllocator");
    for (int domain = MEMORY_DOMAIN; get && set && domain <= OBJECT_DOMAIN; domain++) {
        struct python_allocator current;
        get(domain, &current);
        if (hooked[domain] == wanted || current.state != (wanted ? NULL : &real[domain])) continue;
        if (wanted) real[domain] = current;
        struct python_allocator ours = {&real[domain], object_malloc, object_calloc, object_realloc,
                                        object_free};
        set(domain, wanted ? &ours : &real[domain]);
        hooked[domain] = wanted;
    }
    handlers_set_counting(wanted && hooked[OBJECT_DOMAIN]);
}

void heap_stop_watching(void) {
    watching = false;
    watch_python_objects(false);
}

bool heap_is_watched(void) { return watching; }

static bool is_in_glibc(const void *function) {
    Dl_info own, glibc;
    return dladdr(function, &own) && dladdr(dlsym(RTLD_DEFAULT, "gnu_get_libc_version"), &glibc) &&
           own.dli_fbase == glibc.dli_fbase;
}

static int note_if_allocator(struct dl_phdr_info *library, size_t size, void *function) {
    (void)size;
    for (int i = 0; i < library->dlpi_phnum; i++) {
        uintptr_t start = library->dlpi_addr + library->dlpi_phdr[i].p_vaddr;
        if (library->dlpi_phdr[i].p_type == PT_LOAD &&
            (uintptr_t)function - start < library->dlpi_phdr[i].p_memsz) {
            allocator_start = start;
            allocator_end = start + library->dlpi_phdr[i].p_memsz;
            return 1;
        }
    }
    return 0;
}

bool tfleak_watch_heap(void) {
    if (interposed && !watching) {
        dl_iterate_phdr(note_if_allocator, (void *)next.free);
        hide_python_arenas();
        malloc_is_glibc = is_in_glibc((const void *)next.free);
        watch_python_objects(true);
        watching = true;
    }
    return watching;
}

void *tfleak_real_allocator(void) { return (void *)next.posix_memalign; }
