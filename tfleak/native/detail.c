#include "detail.h"

/* Memory is level if at most 1% of a window of allocated bytes is still alive at its end. A
 * window is long enough that tracing a model, which keeps memory in bursts, does not pass. */
enum { WINDOW_BYTES = 32 << 20, MAX_SURVIVING_BYTES = WINDOW_BYTES / 100 };
/* Detail is on again once this many more coarse samples are alive, which is half a MiB. */
enum { SAMPLES_PER_BUDGET = 16 };
/* A slow leak passes for level in every window, so the budgets together are limited, to 2 MiB.
 * But a long, healthy job uses up a budget with each new thing that it does, and would be left with
 * detail on. So there is one more after this many level windows, and each time that they double. */
enum { FIRST_BUDGETS = 4, WINDOWS_FOR_ANOTHER_BUDGET = 256 };

_Atomic int coarse_budget;
THREAD_LOCAL unsigned small_block_countdown;

/* These change often, so they stay out of the cache lines that every allocation reads. */
static struct {
    _Alignas(64) _Atomic int64_t allocated, surviving; /* in this window */
    _Atomic int64_t level_windows;
    _Atomic int coarse_alive;
} counts;

/* Coarse samples are not chosen by their addresses, as others are. Freeing one can turn detail off,
 * and the next block would get the same address, and be chosen far too often. */
static uint64_t random_bits(void) {
    static THREAD_LOCAL uint64_t state;
    if (!state) state = table_hash((uintptr_t)&state);
    state = table_hash(state) + 1;
    return state ^ state >> 32;
}

/* Counts bits up to the first that is set, which each is with a chance of 1 in 16. So every block
 * has the same chance of ending the countdown, however regular the job's allocations are. */
unsigned detail_draw_countdown(void) {
    _Static_assert(COARSE_BYTES / SAMPLE_BYTES == 1 << 4, "four random words are combined");
    for (unsigned passed = 0;; passed += 64) {
        uint64_t bits = random_bits() & random_bits() & random_bits() & random_bits();
        if (bits) return passed + (unsigned)__builtin_ctzll(bits) + 1;
    }
}

bool detail_takes_coarse_sample(size_t bytes) { return random_bits() % COARSE_BYTES < bytes; }

static void end_level_window(void) {
    int budgets = FIRST_BUDGETS;
    for (int64_t left = ++counts.level_windows; left >= WINDOWS_FOR_ANOTHER_BUDGET; left /= 2)
        budgets++;
    int room = budgets * SAMPLES_PER_BUDGET - counts.coarse_alive;
    if (detail_is_on()) coarse_budget = room < SAMPLES_PER_BUDGET ? room : SAMPLES_PER_BUDGET;
}

void detail_count(int64_t change, bool is_coarse) {
    if (is_coarse) {
        counts.coarse_alive += change > 0 ? 1 : -1;
        coarse_budget -= change > 0 ? 1 : -1;
        return;
    }
    /* Detail stays on under `tfleak.watch()`, which looks for far smaller leaks. */
    if (ledger_loaded_late) return;
    counts.surviving += change;
    if (change < 0 || (counts.allocated += change) < WINDOW_BYTES) return;
    counts.allocated = 0;
    if (atomic_exchange(&counts.surviving, 0) <= MAX_SURVIVING_BYTES) end_level_window();
}

void detail_reset(void) {
    counts.allocated = counts.surviving = counts.level_windows = 0;
    coarse_budget = counts.coarse_alive = 0;
}
