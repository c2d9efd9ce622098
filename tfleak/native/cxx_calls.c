#include "cxx_calls.h"

#include <dlfcn.h>
#include <stdlib.h>

#ifdef __aarch64__
DEFINE_JUMP(jump_with_result, "fmov x8, d0\nfmov x16, d1\nbr x16");
#endif

/* The compiler's cleanups call two functions of libgcc_s. Linking to that library would preload
 * the system's copy, ahead of a newer one that the job brings. So they are defined here, and
 * forwarded. */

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
