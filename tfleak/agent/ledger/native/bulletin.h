/* Posts a line's rapid growth on the agent's board. A call that keeps the GIL stops the agent from
 * sampling, and the job may be killed before that call returns. */
#ifndef TFLEAK_BULLETIN_H
#define TFLEAK_BULLETIN_H

#include "holders.h"

enum { BULLETIN_STEP_BITS = 25 };

void bulletin_post(int holder, int64_t bytes);
/* Where to write it, and that nothing stands there now. A negative descriptor stops it. */
EXPORT void tfleak_post_to(int descriptor, int offset);

#endif
