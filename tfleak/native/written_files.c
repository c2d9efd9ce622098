/* Lists the files that a job opens for writing or renames into place, so that the user can be told
 * what a rerun will overwrite. recording/written_files.py reads the list.
 *
 * These functions stand in front of libc's only when the ledger is preloaded, and then in every
 * program of the job. They may run in a signal handler or after a vfork, so they take no lock and
 * allocate nothing. Opening a file to read it costs one test of its flags. */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#include "holders.h"
#include "libc_compat.h"

#define RECORDING_VARIABLE "_TFLEAK_RECORDING="
#define LIST_NAME "/written-files"

/* A job may write files without end. After this many in one folder, the folder itself is listed, so
 * that room is left for the other folders. */
enum { MAX_FILES_PER_FOLDER = 100, MAX_LIST_BYTES = 256 << 10 };
/* These tables only save work and room. A collision lists a path again. */
enum { PATH_SLOTS = 1024, FOLDER_SLOTS = 256 };

static char list_path[PATH_MAX];
static size_t recording_length; /* 0 if nothing is to be listed */
static atomic_bool list_is_full;
static _Atomic uint64_t listed_paths[PATH_SLOTS];
static struct {
    _Atomic uint64_t hash, files;
} folders[FOLDER_SLOTS];

/* This is FNV-1a. */
static uint64_t hash_of(const char *text, size_t length) {
    uint64_t hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < length; i++) hash = (hash ^ (unsigned char)text[i]) * 0x100000001b3;
    return hash;
}

static bool is_new(const char *path, size_t length) {
    uint64_t hash = hash_of(path, length);
    return atomic_exchange(&listed_paths[hash % PATH_SLOTS], hash) != hash;
}

/* Counts one more file in a folder, and returns how many it has had. */
static uint64_t count_file_in(const char *folder, size_t length) {
    uint64_t hash = hash_of(folder, length);
    size_t slot = hash % FOLDER_SLOTS;
    if (atomic_exchange(&folders[slot].hash, hash) != hash) folders[slot].files = 0;
    return ++folders[slot].files;
}

/* Returns the size that the list may reach. Passing the job's own limit would raise SIGXFSZ. */
static uint64_t size_limit(void) {
    struct rlimit limit;
    if (syscall(SYS_getrlimit, (long)RLIMIT_FSIZE, &limit)) return 0;
    return limit.rlim_cur < MAX_LIST_BYTES ? limit.rlim_cur : MAX_LIST_BYTES;
}

/* Appends a path and its terminator in one write, so that processes do not mix their paths. */
static void append(const char *path) {
    long flags = O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC;
    long list = syscall(SYS_openat, (long)AT_FDCWD, list_path, flags, 0600L);
    if (list < 0) return;
    size_t size = strlen(path) + 1;
    struct stat status;
    if (stat_descriptor((int)list, &status) || (uint64_t)status.st_size + size > size_limit())
        list_is_full = true;
    else
        syscall(SYS_write, list, path, size);
    syscall(SYS_close, list);
}

/* Writes the absolute form of a path to `whole`, which has PATH_MAX bytes, and returns true if it
 * fits. `folder` is the descriptor that a relative path starts from, or AT_FDCWD. */
static bool make_absolute(int folder, const char *path, char *whole) {
    long start = 0;
    if (path[0] != '/') {
        if (folder == AT_FDCWD) {
            start = syscall(SYS_getcwd, whole, (long)PATH_MAX) - 1;
        } else {
            char link[32];
            snprintf(link, sizeof link, "/proc/self/fd/%d", folder);
            start = readlink(link, whole, PATH_MAX - 1);
        }
        if (start <= 0) return false;
        whole[start++] = '/';
    }
    if ((size_t)start + strlen(path) >= PATH_MAX) return false;
    strcpy(whole + start, path);
    return true;
}

static bool is_left_out(const char *path) {
    bool is_in_recording =
        !strncmp(path, list_path, recording_length) && path[recording_length] == '/';
    return is_in_recording || !strncmp(path, "/dev/", 5) || strstr(path, "/__pycache__/");
}

/* It is not inlined, so that only a call that writes needs stack for a path. */
__attribute__((noinline)) static void note_written(int folder, const char *path) {
    if (!recording_length || list_is_full) return;
    int saved_errno = errno;
    char whole[PATH_MAX];
    if (make_absolute(folder, path, whole) && whole[0] == '/' && !is_left_out(whole) &&
        is_new(whole, strlen(whole))) {
        char *name = strrchr(whole, '/') + 1;
        uint64_t files = count_file_in(whole, (size_t)(name - whole));
        if (files > MAX_FILES_PER_FOLDER) *name = '\0';
        if (files <= MAX_FILES_PER_FOLDER + 1) append(whole);
    }
    errno = saved_errno;
}

/* Each function that is hooked, as the next library has it. */
static int (*next_open)(const char *, int, ...), (*next_open64)(const char *, int, ...);
static int (*next_openat)(int, const char *, int, ...);
static int (*next_openat64)(int, const char *, int, ...);
static FILE *(*next_fopen)(const char *, const char *);
static FILE *(*next_fopen64)(const char *, const char *);
static int (*next_rename)(const char *, const char *);
static int (*next_renameat)(int, const char *, int, const char *);

/* Another library's constructor may call a hook before this library's has run, so the hook may have
 * to look for itself. */
#define FIND_NEXT(name) ((void)(next_##name || (next_##name = dlsym(RTLD_NEXT, #name))))

/* glibc passes a constructor the arguments of `main`. */
__attribute__((constructor)) static void start_listing(int count, char **arguments,
                                                       char **environment) {
    (void)count, (void)arguments;
    FIND_NEXT(open), FIND_NEXT(open64), FIND_NEXT(openat), FIND_NEXT(openat64);
    FIND_NEXT(fopen), FIND_NEXT(fopen64), FIND_NEXT(rename), FIND_NEXT(renameat);
    for (char **entry = environment; entry && *entry; entry++) {
        if (strncmp(*entry, RECORDING_VARIABLE, strlen(RECORDING_VARIABLE))) continue;
        const char *recording = *entry + strlen(RECORDING_VARIABLE);
        if (strlen(recording) + sizeof LIST_NAME > sizeof list_path) return;
        snprintf(list_path, sizeof list_path, "%s%s", recording, LIST_NAME);
        recording_length = strlen(recording);
    }
}

/* O_TMPFILE is this bit with O_DIRECTORY. Old headers lack it. */
enum { UNNAMED_FILE = 020000000 };

/* Declares `mode`, and reads it from the arguments if the caller has passed one. */
#define READ_MODE(flags)                      \
    mode_t mode = 0;                          \
    if ((flags) & (O_CREAT | UNNAMED_FILE)) { \
        va_list rest;                         \
        va_start(rest, flags);                \
        mode = va_arg(rest, mode_t);          \
        va_end(rest);                         \
    }

/* An allocator may open a file as it starts, before the constructor has run. dlsym could allocate,
 * so the `open` functions make the system call themselves until then. */
static int open_directly(int folder, const char *path, int flags, mode_t mode) {
    return (int)syscall(SYS_openat, (long)folder, path, (long)flags, (long)mode);
}

static int after_open(int descriptor, int folder, const char *path, int flags) {
    if ((flags & O_ACCMODE) != O_RDONLY && !(flags & UNNAMED_FILE) && descriptor >= 0)
        note_written(folder, path);
    return descriptor;
}

#define HOOK_OPEN(name)                                                           \
    EXPORT int name(const char *path, int flags, ...) {                           \
        READ_MODE(flags)                                                          \
        if (!next_##name) return open_directly(AT_FDCWD, path, flags, mode);      \
        return after_open(next_##name(path, flags, mode), AT_FDCWD, path, flags); \
    }

#define HOOK_OPENAT(name)                                                               \
    EXPORT int name(int folder, const char *path, int flags, ...) {                     \
        READ_MODE(flags)                                                                \
        if (!next_##name) return open_directly(folder, path, flags, mode);              \
        return after_open(next_##name(folder, path, flags, mode), folder, path, flags); \
    }

#define HOOK_FOPEN(name)                                                                 \
    EXPORT FILE *name(const char *path, const char *mode) {                              \
        FIND_NEXT(name);                                                                 \
        FILE *file = next_##name(path, mode);                                            \
        if (file && (mode[0] != 'r' || strchr(mode, '+'))) note_written(AT_FDCWD, path); \
        return file;                                                                     \
    }

HOOK_OPEN(open)
HOOK_OPEN(open64)
HOOK_OPENAT(openat)
HOOK_OPENAT(openat64)
HOOK_FOPEN(fopen)
HOOK_FOPEN(fopen64)

EXPORT int rename(const char *old, const char *new) {
    FIND_NEXT(rename);
    int result = next_rename(old, new);
    if (!result) note_written(AT_FDCWD, new);
    return result;
}

EXPORT int renameat(int old_folder, const char *old, int new_folder, const char *new) {
    FIND_NEXT(renameat);
    int result = next_renameat(old_folder, old, new_folder, new);
    if (!result) note_written(new_folder, new);
    return result;
}
