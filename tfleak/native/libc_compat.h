/* Stands in for glibc's functions that differ between releases, which glibc.txt therefore cannot
 * list, and hides the size of a page. */
#ifndef TFLEAK_LIBC_COMPAT_H
#define TFLEAK_LIBC_COMPAT_H

#include <fcntl.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* fstat and stat are exported only from 2.33. */
static inline long stat_descriptor(int descriptor, struct stat *file) {
    return syscall(SYS_fstat, (long)descriptor, file);
}

static inline long stat_path(const char *path, struct stat *file) {
    return syscall(SYS_newfstatat, (long)AT_FDCWD, path, file, 0L);
}

/* This replaces strtoull, which the headers rename from 2.38. */
static inline uintptr_t leading_number(const char *text) {
    uintptr_t number = 0;
    for (; *text >= '0' && *text <= '9'; text++) number = number * 10 + (uintptr_t)(*text - '0');
    return number;
}

/* pthread_atfork is a static wrapper of this. `library` matters only if the caller can be
 * unloaded. */
int __register_atfork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void),
                      void *library);

/* On Arm a page has 4, 16 or 64 KiB, as the kernel was built. */

enum { MIN_PAGE_SIZE = 4096 };

static inline uintptr_t page_of(uintptr_t address) {
    return address & ~((uintptr_t)getpagesize() - 1);
}

#endif
