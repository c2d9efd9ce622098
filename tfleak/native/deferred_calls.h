/* Logs the hooked calls that repeat in every step, so that such a step runs none of the agent's
 * Python. A listener that starts with cold caches takes tens of microseconds. The agent replays
 * the log in one go, before any other listener runs and before each sample.
 *
 * A call repeats an earlier one if it has the same listener, thread and stack, and the same objects
 * for all arguments but the first. The first is the method's `self`, whose address is logged.
 *
 * Every function here needs the GIL. `DeferredCalls` in ledger/deferred_calls.py is the other
 * half. */
#ifndef TFLEAK_DEFERRED_CALLS_H
#define TFLEAK_DEFERRED_CALLS_H

#include "holders.h"

/* An entry of the log is `address << CALL_NUMBER_BITS | number`. */
enum { CALL_NUMBER_BITS = 10 };

struct hooked_call {
    void *listener, *arguments; /* a Python function, and a tuple that is not empty */
    const void *thread, *frame;
};

/* Logs the call if the agent has allowed that. Returns whether it did. */
bool deferred_add(const struct hooked_call *call);
/* Returns the Python function that replays the log, or NULL while the log is empty. */
void *deferred_replayer(void);
/* Says which call this thread's listener is handling, and returns the previous one. */
struct hooked_call deferred_swap_running(struct hooked_call call);

/* The caller must keep `replayer` alive. Returns false if this Python lacks a function. */
EXPORT bool tfleak_start_deferring(void *replayer);
/* Lets repeats of the running call be logged, and returns their number. Returns 0 if they are
 * logged already or cannot be, and -1 if there is no room for another kind of call. */
EXPORT int tfleak_defer_repeats(bool may_be_step);
/* Calls that may be steps are logged only this many more times, and for this long from now. */
EXPORT void tfleak_limit_deferred_steps(int count, double seconds);
/* Empties the log, and returns its entries as a Python `bytes`. */
EXPORT void *tfleak_take_deferred(void);
/* Empties the log, and forgets which calls may be logged. */
EXPORT void tfleak_forget_deferred(void);

#endif
