/* XLA takes one block for all of a step's temporaries. This keeps XLA's own description of what
 * is in that block, from each compilation.
 * https://github.com/tensorflow/tensorflow/blob/v2.15.1/third_party/xla/xla/service/buffer_assignment.h */
#ifndef TFLEAK_XLA_PLANS_H
#define TFLEAK_XLA_PLANS_H

#include "cxx_calls.h"
#include "holders.h"

/* BufferAssigner::Run's arguments differ by version. Each is one word, and these are enough. */
#define NINE_WORDS(type, name)                                                          \
    type name##1, type name##2, type name##3, type name##4, type name##5, type name##6, \
        type name##7, type name##8, type name##9
#define EXTRA_ARGUMENTS(type) NINE_WORDS(type, a), NINE_WORDS(type, b), NINE_WORDS(type, c)

/* This is StatusOr<std::unique_ptr<BufferAssignment>>. */
struct assigned {
    uintptr_t status;
    void *assignment;
};

void *hook_assign_buffers(struct result result, void *module, void *ordering, void *sizes,
                          void *aliases, EXTRA_ARGUMENTS(void *));
void xla_forget_parent(void);

/* Copies the description from `age` compilations ago, where 0 is the latest. Returns its length,
 * or 0 if there is none. */
EXPORT int64_t tfleak_xla_plan(int age, char *out, int64_t room);

#endif
