/* Reads the CPU time of the calling thread. */
#ifndef TFLEAK_CPU_CLOCK_H
#define TFLEAK_CPU_CLOCK_H

#include <stdint.h>
#include <time.h>

static inline int64_t cpu_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

#endif
