"""Controls one thread of another process with ptrace(2), while the others keep running.

Nothing here leaves a trap or a stop signal behind, so the kernel lets the thread go on by itself if
tfleak dies.
"""

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterator
from enum import Enum, auto

from tfleak.supervisor.injection.x86_64 import VECTOR_REGISTERS, Registers

# The requests, without the prefix PTRACE.
_POKETEXT, _CONT, _DETACH, _SYSCALL = 4, 7, 17, 24
_GETREGSET, _SETREGSET, _SEIZE, _INTERRUPT = 0x4204, 0x4205, 0x4206, 0x4207
_O_TRACESYSGOOD = 1
_NT_PRSTATUS = 1
_WALL = 0x40000000
# The statuses with which a thread stops.
_AT_SYSCALL = 0x80 | signal.SIGTRAP
_INTERRUPTED = 128 << 8 | signal.SIGTRAP  # PTRACE_EVENT_STOP
_MAX_VECTOR_BYTES = 1 << 16
_WORD = 8


class Stop(Enum):
    """Why a thread has stopped."""

    REQUESTED = auto()
    SYSTEM_CALL = auto()  # on the way in or out
    SIGNAL = auto()  # one of the job's own, which it gets once it is let go


class _IoVec(ctypes.Structure):
    _fields_ = (("address", ctypes.c_size_t), ("size", ctypes.c_size_t))


class Tracee:
    """A traced thread. Every method raises ProcessLookupError if the thread has ended."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._signal = 0  # one that it stopped for, and must get when it is released
        self._ptrace = ctypes.CDLL(None, use_errno=True).ptrace
        self._request(_SEIZE, 0, _O_TRACESYSGOOD)

    def stop(self) -> Stop:
        self._request(_INTERRUPT)
        return self._wait()

    def run_to_system_call(self) -> Stop:
        self._request(_SYSCALL)
        return self._wait()

    def finish_system_call(self) -> Stop:
        """Let the current system call return, and stop again before any signal is delivered."""
        self._request(_INTERRUPT)
        self._request(_CONT)
        return self._wait()

    def registers(self) -> Registers:
        found = Registers()
        self._transfer(_GETREGSET, _NT_PRSTATUS, found)
        return found

    def set_registers(self, registers: Registers) -> None:
        self._transfer(_SETREGSET, _NT_PRSTATUS, registers)

    def vector_bytes(self) -> int:
        """Return how many bytes it takes to save the thread's vector registers."""
        room = ctypes.create_string_buffer(_MAX_VECTOR_BYTES)
        return self._transfer(_GETREGSET, VECTOR_REGISTERS, room)

    def write_code(self, address: int, code: bytes) -> None:
        for at in range(0, len(code), _WORD):
            self._request(_POKETEXT, address + at, int.from_bytes(code[at : at + _WORD], "little"))

    def release(self) -> None:
        try:
            self._request(_DETACH, 0, self._signal)
        except ProcessLookupError:  # if it has been killed, its parent must get to know
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._thread, _WALL)

    def _wait(self) -> Stop:
        # With WNOWAIT a stop keeps its signal, which is then delivered even if tfleak dies.
        options = os.WSTOPPED | os.WEXITED | os.WNOWAIT | _WALL
        try:
            found = os.waitid(os.P_PID, self._thread, options)
        except ChildProcessError:  # an exec has given it another id
            raise ProcessLookupError from None
        if not found or found.si_code != os.CLD_TRAPPED:
            raise ProcessLookupError
        self._signal = found.si_status if found.si_status < signal.NSIG else 0
        stops = {_INTERRUPTED: Stop.REQUESTED, _AT_SYSCALL: Stop.SYSTEM_CALL}
        return stops.get(found.si_status, Stop.SIGNAL)

    def _transfer(
        self, request: int, kind: int, data: "Registers | ctypes.Array[ctypes.c_char]"
    ) -> int:
        span = _IoVec(ctypes.addressof(data), ctypes.sizeof(data))
        self._request(request, kind, ctypes.addressof(span))
        return int(span.size)

    def _request(self, request: int, address: int = 0, data: int = 0) -> None:
        if self._ptrace(request, self._thread, ctypes.c_void_p(address), ctypes.c_void_p(data)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextlib.contextmanager
def traced(thread: int) -> Iterator[Tracee]:
    # Ctrl-Z would stop tfleak, and leave the thread stopped with it.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
    try:
        tracee = Tracee(thread)
        try:
            yield tracee
        finally:
            tracee.release()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
