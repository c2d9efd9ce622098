#include "source_lines.h"

#include <string.h>

#include "hash_table.h"
#include "tf_abi.h"

enum {
    MAX_FILES = 1024,
    MAX_RULES = 32,
    MAX_INSTALLED = 4096,
    FILE_CACHE_SLOTS = 4096,
    TAIL_BYTES = 16
};

static struct {
    char start[PATH_SIZE];
    bool users;
} rules[MAX_RULES];
static _Atomic int rule_count, last_file = IMPORT_MACHINERY;
static uintptr_t installed[MAX_INSTALLED]; /* fingerprints of paths */
static _Atomic int installed_count;
static char file_names[MAX_FILES][PATH_SIZE];
/* Each entry is `tag << 16
 *  file number`, in one word so that no lock is needed. Storing it also publishes the file's
 * name to other threads. */
static _Atomic uint64_t file_cache[FILE_CACHE_SLOTS];

void encode_utf8(struct text text, char *out) {
    const char *end = out + PATH_SIZE - 5;
    for (size_t i = 0; i < text.length && out < end; i++) {
        uint32_t point = 0;
        memcpy(&point, (const char *)text.data + i * text.width, text.width);
        int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
        *out++ = (char)((more ? 0xFF80 >> more : 0) | point >> 6 * more);
        while (more--) *out++ = (char)(0x80 | (point >> 6 * more & 0x3F));
    }
    *out = '\0';
}

/* Returns whether this is AutoGraph's output. TensorFlow 1 names that like any temporary file:
 * "tmp", eight characters and ".py". */
static bool is_generated(const char *path) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    return starts_with(name, "__autograph_generated_file") ||
           (starts_with(name, "tmp") && strlen(name) == strlen("tmp12345678.py"));
}

static bool was_added(const char *path, size_t length) {
    uintptr_t key = fingerprint(path, length, FILE_KEYS);
    for (int i = 0, count = installed_count; i < count; i++)
        if (installed[i] == key) return true;
    return false;
}

static bool is_installed(const char *path) {
    if (strstr(path, "/site-packages/") || strstr(path, "/dist-packages/")) return true;
    if (!installed_count) return false;
    for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/'))
        if (was_added(path, (size_t)(slash + 1 - path))) return true;
    return was_added(path, strlen(path));
}

static bool is_user_file(const char *path) {
    for (int i = rule_count - 1; i >= 0; i--)
        if (starts_with(path, rules[i].start)) return rules[i].users;
    if (!strcmp(path, "__init__")) return false; /* Python 3.13's shim around a constructor */
    return path[0] != '<' && !is_installed(path) && !is_generated(path);
}

static bool is_tensorflow_file(const char *path) {
    if (strstr(path, "/agent/tensorflow/")) return false;
    return strstr(path, "/tensorflow/") || strstr(path, "/tensorflow_core/") ||
           strstr(path, "keras/") || is_generated(path);
}

/* This must not be inlined, or its buffer would be on the stack of every allocation. */
__attribute__((noinline)) static int classify_file(struct text name) {
    char path[PATH_SIZE];
    encode_utf8(name, path);
    if (starts_with(path, "<frozen importlib")) return IMPORT_MACHINERY;
    if (!is_user_file(path)) return is_tensorflow_file(path) ? TENSORFLOW_FILE : LIBRARY_FILE;
    uintptr_t key = fingerprint(path, strlen(path), FILE_KEYS);
    uint64_t *entry = table_lock(&holder_keys, key, true);
    if (!entry) return LIBRARY_FILE;
    if (!*entry) {
        *entry = (uint64_t)take_number(&last_file, MAX_FILES);
        if (*entry) strcpy(file_names[*entry], path);
    }
    int number = (int)*entry;
    table_unlock(&holder_keys, key);
    return number;
}

int file_number(struct text name) {
    /* The name's address alone is no key, because another name may later be given the same one. */
    uint64_t tail[TAIL_BYTES / 8] = {0};
    size_t size = name.length * name.width;
    if (size >= TAIL_BYTES)
        memcpy(tail, (const char *)name.data + size - TAIL_BYTES, TAIL_BYTES);
    else
        memcpy(tail, name.data, size);
    uint64_t hash = table_hash(table_hash((uintptr_t)name.data + size + tail[0]) + tail[1]);
    uint64_t tag = (hash ^ hash >> 32) << 16 | UINT64_C(1) << 63;
    _Atomic uint64_t *slot = &file_cache[(hash >> 40) % FILE_CACHE_SLOTS];
    uint64_t cached = atomic_load_explicit(slot, memory_order_acquire);
    if ((cached ^ tag) >> 16 == 0) return (int)(cached & 0xFFFF);
    int number = classify_file(name);
    atomic_store_explicit(slot, tag | (uint64_t)number, memory_order_release);
    return number;
}

static void clear_file_cache(void) {
    for (int i = 0; i < FILE_CACHE_SLOTS; i++) file_cache[i] = 0;
}

void tfleak_classify_files(const char *start, bool users) {
    for (int i = 0; i < rule_count; i++)
        if (!strcmp(rules[i].start, start) && rules[i].users == users) return;
    if (rule_count == MAX_RULES || strlen(start) >= PATH_SIZE) return;
    strcpy(rules[rule_count].start, start);
    rules[rule_count].users = users;
    rule_count++;
    clear_file_cache();
}

void tfleak_add_installed(const char *path) {
    if (installed_count == MAX_INSTALLED || was_added(path, strlen(path))) return;
    installed[installed_count] = fingerprint(path, strlen(path), FILE_KEYS);
    installed_count++;
    clear_file_cache();
}

void files_reset(void) {
    rule_count = installed_count = 0;
    last_file = IMPORT_MACHINERY;
    clear_file_cache();
}

const char *tfleak_file_name(int number) { return file_names[number]; }

enum { CACHE_SLOTS = 4096 };

/* Turning a position into a line reads the code's whole line table, so recent answers are
 * cached. Each entry is `tag << 16
 *  holder`. A thread that reads one must see the holder's path too. */
static _Atomic uint64_t line_cache[CACHE_SLOTS];

/* Reading a frame's file name would miss the CPU's cache, so the code objects of libraries are
 * cached. Each entry is a tag above the file's number. The tag covers the addresses of both the
 * code and its file's name, and no other pair reuses both. */
static _Atomic uint32_t library_code_cache[CACHE_SLOTS];
enum { LIBRARY_BITS = 2 };
_Static_assert(IMPORT_MACHINERY < 1 << LIBRARY_BITS, "a library's number fits under the tag");

static inline int file_of(const void *code) {
    if (!code) return LIBRARY_FILE;
    uintptr_t name = (uintptr_t)pointer_at(code, python_layout.code_filename);
    uint64_t hash = table_hash(table_hash((uintptr_t)code) + name);
    uint32_t tag = ((uint32_t)(hash >> 20) | 1) << LIBRARY_BITS;
    _Atomic uint32_t *slot = &library_code_cache[(hash >> 52) % CACHE_SLOTS];
    uint32_t known = atomic_load_explicit(slot, memory_order_relaxed) ^ tag;
    if (known < 1 << LIBRARY_BITS) return (int)known;
    int file = file_number(python_filename(code));
    if (file <= IMPORT_MACHINERY && tensorflow.imported)
        atomic_store_explicit(slot, tag | (uint32_t)file, memory_order_relaxed);
    return file;
}

int line_holder_since(const void *frame, const void *outer) {
    struct place path[PATH_DEPTH] = {{0}};
    const void *codes[PATH_DEPTH];
    int found = 0;
    uint64_t hash = 0;
    for (int depth = 0; frame && found < PATH_DEPTH && depth < MAX_STACK_DEPTH; depth++) {
        if (frame == outer && !found) return NO_HOLDER;
        const void *code = python_code(frame);
        int file = file_of(code);
        if (file == IMPORT_MACHINERY && !found) return IMPORTS;
        if (file > IMPORT_MACHINERY) {
            int position = python_position(frame, code);
            hash = table_hash(hash + (uintptr_t)code) + ((uint64_t)file << 32) + (uint32_t)position;
            codes[found] = code;
            path[found++] = (struct place){file, position};
        }
        frame = python_caller(frame);
    }
    if (!found) return NO_HOLDER;

    hash = table_hash(hash);
    uint64_t tag = (hash ^ hash >> 32) << 16;
    _Atomic uint64_t *slot = &line_cache[(hash >> 40) % CACHE_SLOTS];
    uint64_t cached = atomic_load_explicit(slot, memory_order_acquire);
    if ((cached ^ tag) >> 16 == 0) return (int)(cached & 0xFFFF);
    for (int i = 0; i < found; i++) path[i].line = python_line(codes[i], path[i].line);
    int holder = holder_for_path(path);
    atomic_store_explicit(slot, tag | (uint64_t)holder, memory_order_release);
    return holder;
}

int line_holder(const void *frame) { return line_holder_since(frame, NULL); }

void lines_reset(void) {
    for (int i = 0; i < CACHE_SLOTS; i++) line_cache[i] = library_code_cache[i] = 0;
}

int code_file(const void *code) { return file_of(code); }

bool frame_is_users(const void *frame) { return file_of(python_code(frame)) > IMPORT_MACHINERY; }

bool frame_is_tensorflows(const void *frame) {
    const void *code = frame ? python_code(frame) : NULL;
    return !code || file_of(code) == TENSORFLOW_FILE;
}
