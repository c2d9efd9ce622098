/* Points TensorFlow's own references to a function at a hook, by rewriting its relocations.
 * Unlike a preloaded symbol, this reaches no other library that happens to use the same names. */
#ifndef TFLEAK_REBIND_H
#define TFLEAK_REBIND_H

#include <stdbool.h>
#include <stddef.h>

struct binding {
    const char *symbol;
    void (*hook)(void);
    const void *real;
    size_t uses; /* out: the references found */
};

/* Covers libtensorflow_framework and every loaded library that links to it. With `write` false it
 * only counts. Returns false if a reference could not be written. */
bool rebind(struct binding *bindings, size_t count, bool write);

/* Changes whenever the process loads a library. */
unsigned long long libraries_loaded(void);

#endif
