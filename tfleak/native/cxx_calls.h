/* Lets C hooks call, and be called by, C++ functions that return objects or throw exceptions.
 *
 * A C++ function writes a Status, a string or a tensor to an address that its caller gives. On
 * x86-64 that address is a hidden first argument. On Arm it is in register x8, which C can
 * neither read nor set. There it travels in a floating-point register instead, which leaves
 * every other argument where it is.
 *
 * Declare such a function, or its hook, with a `struct result` first. Call it with
 * CALL_RETURNING, and bind the hook by its RETURNING_ENTRY.
 * https://itanium-cxx-abi.github.io/cxx-abi/abi.html#non-trivial-return-values */
#ifndef TFLEAK_CXX_CALLS_H
#define TFLEAK_CXX_CALLS_H

#include <stdbool.h>

#if defined(__x86_64__)

struct result {
    void *address;
};

static inline void *result_address(struct result result) { return result.address; }

#define CALL_RETURNING(function, address, ...) (function)((struct result){address}, __VA_ARGS__)
#define DEFINE_RETURNING_ENTRY(hook) __typeof__(hook) hook
#define RETURNING_ENTRY(hook) ((void (*)(void))(hook))

#elif defined(__aarch64__)

struct result {
    double address, function; /* in d0 and d1: the bits of two pointers */
};

union result_pointers {
    const void *pointers[2];
    struct result result;
};

static inline void *result_address(struct result result) {
    return (void *)(union result_pointers){.result = result}.pointers[0];
}

/* Each ends in a jump, and so leaves no frame for an exception to pass. `hint 34` is BTI's mark. */
#define DEFINE_JUMP(name, code)                                                          \
    __asm__(".pushsection .text\n.balign 4\n.globl " #name "\n.hidden " #name "\n"       \
            ".type " #name ", %function\n" #name ":\n.cfi_startproc\nhint 34\n" code "\n" \
            ".cfi_endproc\n.size " #name ", . - " #name "\n.popsection");                \
    __attribute__((visibility("hidden"))) void name(void)

__attribute__((visibility("hidden"))) void jump_with_result(void);

#define CALL_RETURNING(function, address, ...)                                        \
    ({                                                                                \
        void (*jump)(void) = jump_with_result;                                        \
        union result_pointers both = {{address, (const void *)(function)}};           \
        ((__typeof__(function))jump)(both.result, __VA_ARGS__);                       \
    })
#define DEFINE_RETURNING_ENTRY(hook) DEFINE_JUMP(enter_##hook, "fmov d0, x8\nb " #hook)
#define RETURNING_ENTRY(hook) enter_##hook

#else
#error "the ledger is for x86-64 and 64-bit Arm"
#endif

/* Declares a variable, and calls `restore(&name)` when its scope ends, by a return or by a C++
 * exception. TensorFlow's functions can throw, as on bad_alloc, and a hook's state must be
 * restored even then. */
#define SCOPE_GUARD(type, name, value, restore) \
    type name __attribute__((cleanup(restore))) = (value)

/* Call this before installing a hook that uses SCOPE_GUARD. Returns false if the process has no
 * unwinder. */
bool find_unwinder(void);

#endif
