/* Holds the peak against a copy that is made at every new one, and then under several threads. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "hash_table.h"
#include "peaks.h"

enum { THREADS = 4, SLOTS = 64, HOLDERS = 8, FIRST = MAX_STAGES + 1, CHANGES = 120000 };

struct tensorflow tensorflow;
THREAD_LOCAL bool heap_muted;
bool heap_is_watched(void) { return false; }

struct churn {
    int device;
    unsigned seed;
    int64_t sizes[SLOTS], total, highest, at_peak[HOLDERS];
};

/* Odd slots are labelled. Their sizes hardly repeat, so there are more labels than groups. */
static void toggle(struct churn *churn, int slot) {
    int holder = FIRST + slot % HOLDERS;
    int64_t *size = &churn->sizes[slot], change = *size ? -*size : 1 + rand_r(&churn->seed);
    struct label label = {.size = change, .holder = holder, .device = churn->device, .op = "Op"};
    if (slot % 2)
        assert(change > 0 ? peak_add_labelled(size, &label) : peak_take_labelled(size));
    else
        peak_add(churn->device, holder, change);
    *size += change;
    if ((churn->total += change) <= churn->highest) return;
    churn->highest = churn->total;
    memset(churn->at_peak, 0, sizeof churn->at_peak);
    for (int other = 0; other < SLOTS; other++)
        churn->at_peak[other % HOLDERS] += churn->sizes[other];
}

static void *run(void *state) {
    struct churn *churn = state;
    for (int i = 0; i < CHANGES; i++) toggle(churn, rand_r(&churn->seed) % SLOTS);
    for (int slot = 0; slot < SLOTS; slot++)
        if (churn->sizes[slot]) toggle(churn, slot);
    return NULL;
}

static void check_against_the_copy(void) {
    static struct churn alone = {.device = 1, .seed = 1};
    run(&alone);
    const struct moment *peak = tfleak_peak(1);
    assert(peak->bytes == alone.highest && tfleak_peak_bytes(1) == alone.highest);
    for (int i = 0; i < peak->count; i++)
        alone.at_peak[peak->parts[i].label.holder - FIRST] -= peak->parts[i].bytes;
    for (int holder = 0; holder < HOLDERS; holder++) assert(!alone.at_peak[holder]);
    tfleak_lower_peak(1, alone.highest - 1, 0); /* by a reader that has missed the last rise */
    assert(tfleak_peak_bytes(1) == alone.highest);
}

static void check_threads(void) {
    static struct churn churns[THREADS];
    static struct moment now;
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        churns[i] = (struct churn){.device = 2, .seed = (unsigned)i};
        pthread_create(&threads[i], NULL, run, &churns[i]);
    }
    for (int i = 0; i < 20; i++) tfleak_peak(2);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    peak_read_now(2, &now);
    assert(!now.bytes && tfleak_peak_bytes(2) >= churns[0].highest);
}

int main(void) {
    check_against_the_copy();
    check_threads();
    peaks_reset();
    assert(!tfleak_peak(1)->bytes && !tfleak_peak_bytes(1));
    puts("exact");
}
