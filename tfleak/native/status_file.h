/* Writes a line's rapid growth, a surge, straight to the agent's status file. A call that keeps
 * the GIL stops the agent from sampling, and the job may be killed before that call returns. */
#ifndef TFLEAK_STATUS_FILE_H
#define TFLEAK_STATUS_FILE_H

#include "holders.h"

/* A surge is written each time that a line's bytes pass a multiple of 32 MiB. */
enum { SURGE_STEP_BITS = 25 };

void status_write_surge(int holder, int64_t bytes);
/* Says where to write a surge, and that the file has none now. A negative descriptor stops the
 * writing. */
EXPORT void tfleak_set_status_file(int descriptor, int offset);

#endif
