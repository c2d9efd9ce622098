/* Decides whether detail is on, which is how finely blocks under COARSE_BYTES are sampled.
 *
 * While memory is level, such blocks all die young, and recording them is wasted work. So detail
 * goes off: only one in COARSE_BYTES is recorded, as a coarse sample that stands for that much.
 * A coarse sample has its holder like any other block, so growth is never unaccounted for. Once a
 * few of them have stayed alive, detail is on again. */
#ifndef TFLEAK_DETAIL_H
#define TFLEAK_DETAIL_H

#include "hash_table.h"
#include "holders.h"

/* With detail on, a block smaller than SAMPLE_BYTES is recorded with probability
 * size / SAMPLE_BYTES, and then stands for SAMPLE_BYTES. A 20 MiB holder of tiny elements is off
 * by 1% (one standard deviation). */
enum { SAMPLE_BYTES = 2048, COARSE_BYTES = 32 << 10 };

extern _Atomic int coarse_budget; /* how many more coarse samples may be alive */
/* While detail is off, a thread considers one in 16 of its blocks under SAMPLE_BYTES. This counts
 * down to that block, for which it is 1. It is 0 while the thread considers them all. */
extern THREAD_LOCAL unsigned small_block_countdown;

static inline bool detail_is_on(void) {
    return atomic_load_explicit(&coarse_budget, memory_order_relaxed) <= 0;
}

/* Returns whether a block that malloc or Python is about to allocate can be ignored. This is all
 * that most allocations cost while detail is off. */
static inline bool detail_skips_block(size_t size) {
    if (__builtin_expect(size >= SAMPLE_BYTES || small_block_countdown <= 1, 0)) return false;
    small_block_countdown--;
    return true;
}

unsigned detail_draw_countdown(void);

/* Call this for each block under SAMPLE_BYTES that was not skipped. Returns whether the block
 * stands for skipped ones too. */
static inline bool detail_restart_countdown(void) {
    bool ends_a_countdown = small_block_countdown;
    small_block_countdown = detail_is_on() ? 0 : detail_draw_countdown();
    return ends_a_countdown;
}

/* Returns true with probability bytes / COARSE_BYTES. */
bool detail_takes_coarse_sample(size_t bytes);

/* Notes that a block of up to COARSE_BYTES has been recorded or, if `change` is negative,
 * removed. */
void detail_count(int64_t change, bool is_coarse);
void detail_reset(void);

#endif
