/* Records the native stacks of a sample of a line's live blocks, once the agent has asked for
 * them. */
#ifndef TFLEAK_NATIVE_STACKS_H
#define TFLEAK_NATIVE_STACKS_H

#include "hash_table.h"
#include "holders.h"

enum { STACK_DEPTH = 62, STACK_SLOTS = 4096 };

/* `Stack` in ledger/blocks.py mirrors this. */
struct stack {
    int32_t holder, generation;
    int64_t size;                     /* of the block */
    int64_t weight;                   /* its size, divided by the sampling interval at the time */
    uintptr_t functions[STACK_DEPTH]; /* their starts, innermost first, up to a 0 */
};

extern _Atomic bool stacks_in_use;
extern THREAD_LOCAL const void *allocation_site; /* who called malloc */

/* Call this for a block that has just been recorded. It may take the block's stack. */
void stack_sample(const void *address, size_t size, int holder);
void stack_remove(const void *address);
void stacks_reset(void);
void stacks_forget_parent(void);

/* Starts or stops taking stacks for a holder. Returns false if this process cannot be unwound
 * safely. */
EXPORT bool tfleak_want_stacks(int holder, bool wanted);
/* Sets the generation that later blocks are marked with. */
EXPORT void tfleak_set_stack_generation(int generation);
/* Writes a holder's stacks of this generation and earlier ones, up to STACK_SLOTS, and returns
 * how many. */
EXPORT int tfleak_read_stacks(int holder, int generation, struct stack *out);

#endif
