/* This stub is copied into the job. It is never run from here, and refers to nothing outside
 * itself but the payload. x86_64.py sets its registers and lays out its stack.
 *
 * The stub needs no help to end: it puts back all that it has changed, and returns to where the
 * thread was. So the job survives if tfleak is killed at any moment. */

/* These offsets mirror `Payload` in remote_thread.py. */
#define SIZE "0"
#define SIGNALS "8"
#define SAVED_SIGNALS "16"
#define SCRATCH "24"
#define ERRNO_LOCATION "32"
#define PTHREAD_CREATE "40"
#define PTHREAD_SELF "48"
#define PTHREAD_DETACH "56"
#define IS_INITIALIZED "64"
#define TAKE_GIL "72"
#define RUN_STRING "80"
#define RELEASE_GIL "88"
#define DISABLE_COLLECTOR "96" /* or 0 */
#define SCRIPT "104"
#define SCRIPTS_DIGIT "123" /* the 0 of `_SCRIPT_START` in remote_thread.py */

#define MARK(name) ".globl " #name "\n" #name ":\n"

/* On entry rbx points to the payload, rsp to room for the vector registers, and rbp to the saved
 * general registers. */
__asm__(
    ".pushsection .rodata\n"
    MARK(stub_start)
    "   mov $14, %eax\n" /* rt_sigprocmask(SIG_BLOCK) */
    "   xor %edi, %edi\n"
    "   lea " SIGNALS "(%rbx), %rsi\n"
    "   lea " SAVED_SIGNALS "(%rbx), %rdx\n"
    "   mov $8, %r10d\n"
    "   syscall\n"
    "   mov $-1, %eax\n"
    "   mov $-1, %edx\n"
    "   xsave64 (%rsp)\n"
    "   cld\n"
    "   call *" ERRNO_LOCATION "(%rbx)\n"
    "   mov %rax, %r13\n"
    "   mov (%r13), %r14d\n"
    /* The new thread gets a copy of the payload, since this stack is about to be used again. */
    "   mov $9, %eax\n" /* mmap(PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS) */
    "   xor %edi, %edi\n"
    "   mov " SIZE "(%rbx), %rsi\n"
    "   mov $3, %edx\n"
    "   mov $0x22, %r10d\n"
    "   mov $-1, %r8\n"
    "   xor %r9d, %r9d\n"
    "   syscall\n"
    "   mov %eax, %r15d\n"
    "   neg %r15d\n"
    "   test %rax, %rax\n"
    "   js 1f\n"
    "   mov %rsi, %rcx\n"
    "   mov %rbx, %rsi\n"
    "   mov %rax, %rdi\n"
    "   rep movsb\n"
    "   lea " SCRATCH "(%rbx), %rdi\n"
    "   xor %esi, %esi\n"
    "   lea 2f(%rip), %rdx\n"
    "   mov %rax, %rcx\n"
    "   call *" PTHREAD_CREATE "(%rbx)\n"
    "   mov %eax, %r15d\n" /* an errno, or 0 */
    "1: mov %r14d, (%r13)\n"
    "   mov $-1, %eax\n"
    "   mov $-1, %edx\n"
    "   xrstor64 (%rsp)\n"
    "   mov $14, %eax\n" /* rt_sigprocmask(SIG_SETMASK) */
    "   mov $2, %edi\n"
    "   lea " SAVED_SIGNALS "(%rbx), %rsi\n"
    "   xor %edx, %edx\n"
    "   mov $8, %r10d\n"
    "   syscall\n"
    MARK(stub_unmasked)
    "   mov %rbp, %rsp\n"
    "   .irp name, rax, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r11, r12, r13, r14, r15\n"
    "   pop %\\name\n"
    "   .endr\n"
    "   popfq\n"
    "   ret $128\n" /* over the red zone */

    /* The new thread. It has every signal blocked, and waits for the GIL like any other. */
    "2: endbr64\n"
    "   push %rbx\n"
    "   mov %rdi, %rbx\n"
    "   call *" PTHREAD_SELF "(%rbx)\n"
    "   mov %rax, %rdi\n"
    "   call *" PTHREAD_DETACH "(%rbx)\n"
    "   call *" IS_INITIALIZED "(%rbx)\n"
    "   test %eax, %eax\n"
    "   jz 3f\n"
    "   call *" TAKE_GIL "(%rbx)\n"
    "   mov %eax, " SCRATCH "(%rbx)\n"
    /* To compile the script could start a garbage collection on this thread. The script is told
     * whether the collector was on, and turns it on again. */
    "   mov " DISABLE_COLLECTOR "(%rbx), %rax\n"
    "   test %rax, %rax\n"
    "   jz 4f\n"
    "   call *%rax\n"
    "   add %al, " SCRIPTS_DIGIT "(%rbx)\n"
    "4: lea " SCRIPT "(%rbx), %rdi\n"
    "   xor %esi, %esi\n"
    "   call *" RUN_STRING "(%rbx)\n"
    "   mov " SCRATCH "(%rbx), %edi\n"
    "   call *" RELEASE_GIL "(%rbx)\n"
    "3: mov $11, %eax\n" /* munmap */
    "   mov %rbx, %rdi\n"
    "   mov " SIZE "(%rbx), %rsi\n"
    "   syscall\n"
    "   pop %rbx\n"
    "   ret\n"
    MARK(stub_end)
    ".popsection\n");
