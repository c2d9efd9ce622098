#include "status_file.h"

#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "libc_compat.h"
#include "source_lines.h"

/* `_LAYOUT` in recording/status_file.py mirrors this. */
struct surge {
    int64_t bytes, line;
    char file[240];
};

static _Atomic int status_descriptor = -1, surge_offset;
static _Atomic ino_t status_inode;
static _Atomic int64_t written_bytes;
static atomic_flag writing = ATOMIC_FLAG_INIT;

static ino_t inode_of(int descriptor) {
    struct stat file;
    return stat_descriptor(descriptor, &file) ? 0 : file.st_ino;
}

void status_write_surge(int holder, int64_t bytes) {
    if (status_descriptor < 0 || bytes <= written_bytes || atomic_flag_test_and_set(&writing))
        return;
    int saved_errno = errno;
    written_bytes = bytes;
    struct surge surge = {bytes, holders[holder].path->line, ""};
    const char *file = tfleak_file_name(holders[holder].path->file);
    size_t length = strlen(file), room = sizeof surge.file - 1;
    if (length > room) { /* keep the end of the path */
        file += length - room;
        length = room;
    }
    memcpy(surge.file, file, length);
    /* The job may have closed the descriptor and opened a file of its own, so check the inode.
     * Use the bare system call, because pwrite is a cancellation point. */
    if (inode_of(status_descriptor) == status_inode)
        syscall(SYS_pwrite64, (long)status_descriptor, &surge, sizeof surge, (long)surge_offset);
    errno = saved_errno;
    atomic_flag_clear(&writing);
}

void tfleak_set_status_file(int descriptor, int offset) {
    if (descriptor != status_descriptor) status_inode = descriptor < 0 ? 0 : inode_of(descriptor);
    status_descriptor = status_inode ? descriptor : -1;
    surge_offset = offset;
    written_bytes = 0;
    atomic_flag_clear(&writing);
}
