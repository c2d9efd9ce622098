/* The compiler's cleanups call these two functions of libgcc_s. To link to that library would
 * preload the system's copy, ahead of a newer one that the job brings. So they are passed on. */
#include "unwinding.h"

#include <dlfcn.h>
#include <stdlib.h>

static int (*personality)(int, int, unsigned long, void *, void *);
static void (*resume)(void *);

bool find_unwinder(void) {
    void *library = dlopen("libgcc_s.so.1", RTLD_LAZY | RTLD_NOLOAD);
    personality = library ? dlsym(library, "__gcc_personality_v0") : NULL;
    resume = library ? dlsym(library, "_Unwind_Resume") : NULL;
    return personality && resume;
}

int __gcc_personality_v0(int version, int actions, unsigned long kind, void *exception,
                         void *frame) {
    return personality(version, actions, kind, exception, frame);
}

void _Unwind_Resume(void *exception) {
    resume(exception);
    abort();
}
