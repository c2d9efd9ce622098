/* Records the libraries' lines, below the user's own, under which a sample of each line's blocks
 * was allocated. One line of the user's can stand for a whole framework. */
#ifndef TFLEAK_LIBRARY_SAMPLES_H
#define TFLEAK_LIBRARY_SAMPLES_H

#include "holders.h"

enum { LIBRARY_DEPTH = 10, LIBRARY_SAMPLE_SLOTS = 2048 };

/* `Sample` in ledger/library_samples.py mirrors this. */
struct library_sample {
    int64_t holder, generation, bytes;
    int64_t weight;                   /* the bytes that it stands for */
    struct place path[LIBRARY_DEPTH]; /* outermost first, up to a file of 0 */
};

/* Call this for a line's block that has just been recorded. It may take a sample. */
void library_sample(const void *address, size_t size, int holder);
void library_samples_reset(void);

/* Writes the samples of a holder's live blocks, and returns how many. Later samples have a higher
 * generation than these. */
EXPORT int tfleak_read_library_samples(int holder, struct library_sample *out);
EXPORT const char *tfleak_library_file_name(int number);

#endif
