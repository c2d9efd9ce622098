#include "python_frames.h"

#include <dlfcn.h>

struct python_layout python_layout;
static _Atomic bool reading;
static const void *(*this_thread)(void), *(*thread_with_gil)(void);
static int (*line_at)(const void *code, int position);
const void *python_code_type;

const void *python_frame_of(const void *thread) {
    if (!thread || !atomic_load_explicit(&reading, memory_order_acquire)) return NULL;
    const void *frame = pointer_at(thread, python_layout.thread_frame);
    if (!frame || python_layout.cframe_frame < 0) return frame;
    return pointer_at(frame, python_layout.cframe_frame);
}

const void *python_frame(void) {
    if (!atomic_load_explicit(&reading, memory_order_acquire)) return NULL;
    return python_frame_of(this_thread());
}

const void *python_frame_under_gil(void) {
    if (!atomic_load_explicit(&reading, memory_order_acquire)) return NULL;
    return python_frame_of(thread_with_gil());
}

int python_line(const void *code, int position) { return line_at(code, position); }

int tfleak_start_reading_frames(const struct python_layout *given) {
    this_thread = dlsym(RTLD_DEFAULT, "PyGILState_GetThisThreadState");
    /* It has had this name since Python 3.13. */
    thread_with_gil = dlsym(RTLD_DEFAULT, "PyThreadState_GetUnchecked");
    if (!thread_with_gil) thread_with_gil = dlsym(RTLD_DEFAULT, "_PyThreadState_UncheckedGet");
    if (!thread_with_gil) thread_with_gil = this_thread;
    line_at = dlsym(RTLD_DEFAULT, "PyCode_Addr2Line");
    python_code_type = dlsym(RTLD_DEFAULT, "PyCode_Type");
    if (!this_thread || !line_at || !python_code_type) return -1;
    python_layout = *given;
    reading = true;
    const void *frame = python_frame();
    const void *code = NULL;
    while (frame && !code) {
        frame = python_caller(frame);
        if (frame) code = python_code(frame);
    }
    return code ? python_line(code, python_position(frame, code)) : -1;
}

void tfleak_stop_reading_frames(void) { reading = false; }
