#include "python.h"

#include <dlfcn.h>

enum { OBJECT_TYPE = 8, STR_LENGTH = 16, STR_STATE = 32, STR_COMPACT = 1 << 5, STR_ASCII = 1 << 6 };
enum { REFERENCE_TAGS = 3 };

static struct python_layout layout;
static _Atomic bool reading;
static const void *(*this_thread)(void);
static int (*line_at)(const void *code, int position);
static const void *code_type;

static const void *pointer_at(const void *object, int64_t offset) {
    return *(const void *const *)((const char *)object + offset);
}

const void *python_frame(void) {
    if (!atomic_load_explicit(&reading, memory_order_acquire)) return NULL;
    const void *thread = this_thread();
    const void *frame = thread ? pointer_at(thread, layout.thread_frame) : NULL;
    return frame && layout.cframe_frame >= 0 ? pointer_at(frame, layout.cframe_frame) : frame;
}

const void *python_caller(const void *frame) { return pointer_at(frame, layout.frame_back); }

const void *python_code(const void *frame) {
    uintptr_t code = (uintptr_t)pointer_at(frame, layout.frame_code) & ~(uintptr_t)REFERENCE_TAGS;
    return code && pointer_at((void *)code, OBJECT_TYPE) == code_type ? (void *)code : NULL;
}

int python_position(const void *frame, const void *code) {
    if (layout.position_unit)
        return *(const int *)((const char *)frame + layout.frame_position) *
               (int)layout.position_unit;
    const char *first = (const char *)code + layout.code_instructions;
    return (int)((const char *)pointer_at(frame, layout.frame_position) - first);
}

int python_line(const void *code, int position) { return line_at(code, position); }

struct text python_filename(const void *code) {
    const char *name = pointer_at(code, layout.code_filename);
    unsigned state = name ? (uint8_t)name[STR_STATE] : 0;
    if (!(state & STR_COMPACT)) return (struct text){"<>", 2, 1}; /* a subclass of str */
    return (struct text){name + (state & STR_ASCII ? layout.ascii_text : layout.unicode_text),
                         (size_t)pointer_at(name, STR_LENGTH), state >> 2 & 7};
}

int tfleak_read_frames(const struct python_layout *given) {
    this_thread = dlsym(RTLD_DEFAULT, "PyGILState_GetThisThreadState");
    line_at = dlsym(RTLD_DEFAULT, "PyCode_Addr2Line");
    code_type = dlsym(RTLD_DEFAULT, "PyCode_Type");
    if (!this_thread || !line_at || !code_type) return -1;
    layout = *given;
    reading = true;
    const void *frame = python_frame();
    const void *code = NULL;
    while (frame && (frame = python_caller(frame)) && !(code = python_code(frame))) {
    }
    return code ? python_line(code, python_position(frame, code)) : -1;
}

void tfleak_stop_reading_frames(void) { reading = false; }
