"""The parts of injection that depend on the processor. The rest of them is in x86_64.c."""

import ctypes
import errno
import struct
from collections.abc import Sequence

MACHINE = "x86_64"
ELF_MACHINE = 62  # EM_X86_64
VECTOR_REGISTERS = 0x202  # NT_X86_XSTATE
# The system calls in which a thread may be waiting, by their numbers.
SYSTEM_CALLS = {
    0: "read", 7: "poll", 23: "select", 34: "pause", 35: "nanosleep", 43: "accept", 45: "recvfrom",
    47: "recvmsg", 61: "wait4", 128: "sigtimedwait", 130: "sigsuspend", 202: "futex",
    219: "restart_syscall", 230: "clock_nanosleep", 232: "epoll_wait", 247: "waitid",
    270: "select", 271: "poll", 281: "epoll_wait", 288: "accept",
}  # fmt: skip

_RESTART_SYSCALL = 219
_SYSCALL_INSTRUCTION_BYTES = 2
_RED_ZONE = 128
# These are the kernel's own results for a call that it will make again. They never reach the job.
_ERESTARTSYS, _ERESTARTNOINTR, _ERESTARTNOHAND, _ERESTART_RESTARTBLOCK = -512, -513, -514, -516
_RESTARTS = (_ERESTARTSYS, _ERESTARTNOINTR, _ERESTARTNOHAND, _ERESTART_RESTARTBLOCK)
# The fields of `struct user_regs_struct`, in <sys/user.h>.
_REGISTER_NAMES = (
    "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss"
    " fs_base gs_base ds es fs gs"
)
# The registers that the stub takes from its stack as it returns, in order.
_POPPED = "rax rbx rcx rdx rsi rdi rbp r8 r9 r10 r11 r12 r13 r14 r15 eflags rip"


class Registers(ctypes.Structure):
    """A thread's general registers, as ptrace reads and writes them."""

    rax: int
    _fields_ = tuple((name, ctypes.c_int64) for name in _REGISTER_NAMES.split())

    @property
    def instruction(self) -> int:
        return int(self.rip)

    @property
    def stack(self) -> int:
        return int(self.rsp)

    @property
    def interrupted_call(self) -> tuple[int, Sequence[int]] | None:
        """The number and arguments of the system call in which the thread was asleep."""
        was_asleep = self.orig_rax >= 0 and self.rax in (*_RESTARTS, -errno.EINTR)
        return (self.orig_rax, (self.rdi, self.rsi, self.rdx, self.r10)) if was_asleep else None

    @property
    def stub_error(self) -> int:
        """The errno with which the stub failed to start a thread, or 0."""
        return int(self.r15)

    def restart_call(self) -> None:
        """Have the kernel repeat a call that would fail with EINTR, unless a handler runs."""
        if self.rax == -errno.EINTR:
            self.rax = _ERESTARTNOHAND


def stub_entry(
    registers: Registers, code: int, payload: bytes, vector_bytes: int
) -> tuple[Registers, bytes]:
    """Return the registers with which a thread enters the stub, and the bytes for its stack."""
    resumed = Registers.from_buffer_copy(registers)
    if resumed.orig_rax >= 0 and resumed.rax in _RESTARTS:  # as the kernel would have done
        resumed.rax = (
            _RESTART_SYSCALL if resumed.rax == _ERESTART_RESTARTBLOCK else resumed.orig_rax
        )
        resumed.rip -= _SYSCALL_INSTRUCTION_BYTES
    saved = b"".join(struct.pack("<q", getattr(resumed, name)) for name in _POPPED.split())
    start = Registers.from_buffer_copy(registers)
    start.rip = code
    start.orig_rax = -1  # so that the kernel does not restart a call
    start.rbp = registers.rsp - _RED_ZONE - len(saved)
    start.rbx = (start.rbp - len(payload)) & -8
    start.rsp = (start.rbx - vector_bytes) & -64
    room_for_vectors = bytes(start.rbx - start.rsp)
    return start, room_for_vectors + payload.ljust(start.rbp - start.rbx, b"\0") + saved
