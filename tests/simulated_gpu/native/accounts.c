/* How much of each card every process has. A card is a file of accounts that all of them share.
 * A process locks its own account, so the kernel closes it however the process ends. */
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "simulator.h"

/* Locking the place after the last account gives a process the whole card's books. */
enum { GUARD = MAX_PROCESSES };

/* Never closed, since that would drop this process's locks. */
static struct books {
    bool is_open;
    int file;
    int own_slot;
    struct account own; /* after a fork, the parent's */
} all_books[MAX_CARDS];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static off_t offset_of(int slot) { return slot * (off_t)sizeof(struct account); }

static bool lock(const struct books *books, int slot, int command, short type) {
    struct flock region = {.l_type = type, .l_start = offset_of(slot), .l_len = 1};
    return !fcntl(books->file, command, &region);
}

static bool is_own(const struct books *books, int slot) {
    return books->own.pid == getpid() && books->own_slot == slot;
}

static bool is_held_by_another(const struct books *books, int slot) {
    struct flock region = {.l_type = F_WRLCK, .l_start = offset_of(slot), .l_len = 1};
    return !fcntl(books->file, F_GETLK, &region) && region.l_type != F_UNLCK;
}

static struct books *take(int card) {
    struct books *books = &all_books[card];
    pthread_mutex_lock(&mutex);
    if (!books->is_open) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/card-%d", setting("SIMULATED_GPU_STATE"), card);
        books->file = open(path, O_CREAT | O_RDWR | O_CLOEXEC, 0600);
        if (books->file < 0) give_up(path);
        books->is_open = true;
    }
    while (!lock(books, GUARD, F_SETLKW, F_WRLCK)) continue; /* a signal interrupts the wait */
    return books;
}

static void put_back(struct books *books) {
    lock(books, GUARD, F_SETLK, F_UNLCK);
    pthread_mutex_unlock(&mutex);
}

static int read_accounts(const struct books *books, struct account found[MAX_PROCESSES]) {
    ssize_t size = pread(books->file, found, offset_of(MAX_PROCESSES), 0);
    int count = 0;
    for (int slot = 0; offset_of(slot) < size; slot++)
        if (is_own(books, slot) || is_held_by_another(books, slot)) found[count++] = found[slot];
    return count;
}

static size_t total_of(const struct books *books) {
    struct account accounts[MAX_PROCESSES];
    size_t total = 0;
    for (int i = read_accounts(books, accounts); i--;) total += accounts[i].bytes;
    return total;
}

static void open_own_account(struct books *books) {
    int slot = 0;
    while (slot < MAX_PROCESSES && !lock(books, slot, F_SETLK, F_WRLCK)) slot++;
    if (slot == MAX_PROCESSES) give_up("too many processes on one card");
    books->own_slot = slot;
    books->own = (struct account){.pid = getpid()};
}

static void write_own_account(const struct books *books) {
    if (pwrite(books->file, &books->own, sizeof books->own, offset_of(books->own_slot)) < 0)
        give_up("cannot write an account");
}

int list_accounts(int card, struct account found[MAX_PROCESSES]) {
    struct books *books = take(card);
    int count = read_accounts(books, found);
    put_back(books);
    return count;
}

size_t bytes_in_use(int card) {
    struct books *books = take(card);
    size_t total = total_of(books);
    put_back(books);
    return total;
}

bool charge(int card, size_t bytes) {
    struct books *books = take(card);
    bool fits = bytes <= card_size() - total_of(books);
    if (fits) {
        if (books->own.pid != getpid()) open_own_account(books);
        books->own.bytes += bytes;
        write_own_account(books);
    }
    put_back(books);
    return fits;
}

void refund(int card, size_t bytes) {
    struct books *books = take(card);
    if (books->own.pid == getpid()) {
        books->own.bytes -= bytes;
        write_own_account(books);
    }
    put_back(books);
}
