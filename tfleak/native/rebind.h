/* Points a library's references to a function at a hook, by rewriting its ELF relocations.
 * Unlike a preloaded symbol, this reaches no other library that happens to use the same name. */
#ifndef TFLEAK_REBIND_H
#define TFLEAK_REBIND_H

#include <stdbool.h>
#include <stddef.h>

struct binding {
    const char *symbol;
    void (*hook)(void);
    const void *real;
    bool optional;
    /* rebind sets these two. */
    bool found;
    size_t length;
};

enum scope {
    IN_TENSORFLOW, /* libtensorflow_framework, and the libraries that link to it */
    IN_PYTHON,     /* the interpreter itself */
    EVERYWHERE,    /* every library's calls to the `real` functions */
    SCOPES
};

/* INTERRUPTED means that a library was loaded or unloaded meanwhile, and that the call must be
 * repeated. */
enum rebinding { DONE, REFUSED, INTERRUPTED };

/* Installs the hooks in the libraries that it has not searched yet, so call it again after more
 * are loaded. It changes nothing unless every binding that is not optional has been found. */
enum rebinding rebind(struct binding *bindings, size_t count, enum scope scope);
/* Returns the whole name of a function that TensorFlow imports, given its start, or NULL. */
const char *imported_name(const char *start);

#endif
