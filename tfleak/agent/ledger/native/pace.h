/* Decides how finely the lines' small blocks are sampled.
 *
 * In a loop that keeps nothing, they all die young, and to find each one's line is wasted work. So
 * they are sampled coarsely for as long as few of those that are sampled so stay alive. Once more
 * do, sampling is fine again, and the coarse ones are never more than 2 MiB of all that is held. */
#ifndef TFLEAK_PACE_H
#define TFLEAK_PACE_H

#include "holders.h"

enum { COARSE_BYTES = 32 << 10 };

extern _Atomic int pace_room; /* for more coarse blocks */

/* Never for a block of `tfleak.watch()`, which looks for far smaller leaks. */
static inline bool pace_is_coarse(void) {
    return atomic_load_explicit(&pace_room, memory_order_relaxed) > 0 &&
           !atomic_load_explicit(&ledger_came_late, memory_order_relaxed);
}

/* A line's block of up to COARSE_BYTES has come or gone. */
void pace_count(int64_t change, bool coarse);
void pace_forget(void);

#endif
