/* TensorFlow's functions can throw, as on bad_alloc. A hook's state is put back even then. */
#ifndef TFLEAK_UNWINDING_H
#define TFLEAK_UNWINDING_H

#include <stdbool.h>

/* `restore(&name)` runs when the block is left, by a return or by a C++ exception. */
#define KEEP_UNTIL_LEAVING(type, name, value, restore) \
    type name __attribute__((cleanup(restore))) = (value)

/* Call it before installing such a hook. False if the process has no unwinder. */
bool find_unwinder(void);

#endif
