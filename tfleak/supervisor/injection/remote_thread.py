"""Starts a new thread in a running job, and has it evaluate a Python expression.

One of the job's threads is stopped at a safe point and sent through a short stub (x86_64.c), which
calls `pthread_create` and then returns to where the thread was.
"""

import contextlib
import ctypes
import os
import struct
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tfleak.supervisor.injection import Refusal, safe_points, x86_64
from tfleak.supervisor.injection.memory import Library, ProcessMemory
from tfleak.supervisor.injection.ptrace import Stop, Tracee, traced
from tfleak.supervisor.injection.safe_points import Disturbance

LIBRARY = Path(__file__).with_name("libtfleak_stub.so")
# The stub blocks every signal but the one by which glibc makes each thread take part in a setuid.
_BLOCKED_SIGNALS = (1 << 64) - 1 - (1 << 32)
# These are in the order of their offsets in x86_64.c.
_GLIBC_FUNCTIONS = ("__errno_location", "pthread_create", "pthread_self", "pthread_detach")
_PYTHON_FUNCTIONS = (
    "Py_IsInitialized", "PyGILState_Ensure", "PyRun_SimpleStringFlags", "PyGILState_Release",
)  # fmt: skip
# Every script begins with this. The new thread adds the result of PyGC_Disable to the digit.
_SCRIPT_START = b"(lambda turned_off=0:"

_SECONDS_TO_TRY = 10
_SECONDS_WITHOUT_EINTR = 0.3  # after this long, a thread's system call may be cut short
_SECONDS_BETWEEN_TRIES = 0.002
_TRIES_PER_READ_OF_MAPPINGS = 50


class Payload(NamedTuple):
    """The data that the stub works from. x86_64.c has the offsets of its fields."""

    functions: list[int]
    script: bytes

    def __bytes__(self) -> bytes:
        layout = f"<QQ16x{len(self.functions)}Q{len(self.script) + 1}s"
        size = struct.calcsize(layout)
        return struct.pack(layout, size, _BLOCKED_SIGNALS, *self.functions, self.script)


def find_python(memory: ProcessMemory) -> Library | None:
    """Return the executable or shared library that has the process's Python interpreter."""
    paths = [os.readlink(f"/proc/{memory.pid}/exe").removesuffix(" (deleted)")]
    for mapping in memory.mappings:
        if os.path.basename(mapping.path).startswith("libpython") and mapping.path not in paths:
            paths.append(mapping.path)
    for path in paths:
        library = memory.library(path)
        if library and library.find("Py_IsInitialized"):
            return library
    return None


class RemoteThread:
    """Prepares to start a thread in the job. Until `run`, the job's memory is only read."""

    def __init__(self, memory: ProcessMemory, python: Library) -> None:
        self._memory = memory
        self._python_path = python.path
        self._stub, unmasked_offset = _read_stub()
        paths = {m.path for m in memory.mappings if safe_points.GLIBC.fullmatch(m.path)}
        glibc = list(filter(None, map(memory.library, sorted(paths, reverse=True))))
        self._functions = _find_functions(glibc, python)
        self._stub_address = _find_room(memory, [python, *glibc], len(self._stub))
        self._unmasked_address = self._stub_address + unmasked_offset

    def run(self, expression: bytes) -> None:
        """Start a thread that evaluates a Python expression, and return without waiting for it.

        Its variable `turned_off` says whether the thread has turned the garbage collector off.
        """
        payload = bytes(Payload(self._functions, _SCRIPT_START + expression + b")()"))
        began = time.monotonic()
        tries = 0
        while (seconds := time.monotonic() - began) < _SECONDS_TO_TRY:
            allowed = Disturbance.PAUSE if seconds < _SECONDS_WITHOUT_EINTR else Disturbance.EINTR
            if tries % _TRIES_PER_READ_OF_MAPPINGS == 0:
                self._memory.read_mappings()
            for thread in safe_points.threads_to_try(self._memory.pid, allowed):
                with contextlib.suppress(ProcessLookupError), traced(thread) as tracee:
                    if self._try_thread(tracee, thread, payload):
                        return
            tries += 1
            time.sleep(_SECONDS_BETWEEN_TRIES)
        raise Refusal(
            f"For {_SECONDS_TO_TRY} s, none of its threads was at a place where it can safely be"
            " interrupted. Try again when it is doing something else."
        )

    def _try_thread(self, tracee: Tracee, thread: int, payload: bytes) -> bool:
        """Send a thread through the stub, and return True, if it stops at a safe point."""
        if tracee.stop() is not Stop.REQUESTED:
            return False
        saved = tracee.registers()
        call = saved.interrupted_call
        if call and safe_points.disturbance(*call) is Disturbance.NONE:
            saved.restart_call()
            tracee.set_registers(saved)
        if not safe_points.is_safe(self._memory, self._python_path, thread, saved):
            return False
        start, stack = x86_64.stub_entry(saved, self._stub_address, payload, tracee.vector_bytes())
        self._memory.write(start.stack, stack)
        tracee.write_code(self._stub_address, self._stub)
        tracee.set_registers(start)  # the first change that the job could notice, and the only one
        if tracee.run_to_system_call() is not Stop.SYSTEM_CALL:
            tracee.set_registers(saved)  # a signal came first, and must find it where it was
            return False
        while tracee.registers().instruction != self._unmasked_address:
            if tracee.run_to_system_call() is not Stop.SYSTEM_CALL:
                return True  # on a stop such as SIGSTOP, the stub is left to return by itself
        # The stub could return by itself now, too. But only the kernel knows whether a signal that
        # has come meanwhile should cut short the call that was interrupted.
        tracee.finish_system_call()
        error = tracee.registers().stub_error
        tracee.set_registers(saved)
        if error:
            raise Refusal(f"It cannot start one more thread: {os.strerror(error)}.")
        return True


def _read_stub() -> tuple[bytes, int]:
    """Return the stub's machine code, and the offset at which it has unblocked signals again."""
    native = ctypes.CDLL(str(LIBRARY))
    start, unmasked, end = (
        ctypes.addressof(ctypes.c_char.in_dll(native, label))
        for label in ("stub_start", "stub_unmasked", "stub_end")
    )
    return ctypes.string_at(start, end - start), unmasked - start


def _find_functions(glibc: list[Library], python: Library) -> list[int]:
    """Return the addresses, in the job, of the functions that the stub calls."""
    functions = [_find_in(glibc, name) for name in _GLIBC_FUNCTIONS]
    functions += [_find_in([python], name) for name in _PYTHON_FUNCTIONS]
    if not all(functions):
        raise Refusal("Its Python is not linked with glibc. Start it with `tfleak run`.")
    return [*functions, _find_in([python], "PyGC_Disable")]  # that is 0 before Python 3.10


def _find_in(libraries: Iterable[Library], name: str) -> int:
    for library in libraries:
        if address := library.find(name):
            return address
    return 0


def _find_room(memory: ProcessMemory, preferred: list[Library], size: int) -> int:
    """Return an address for the stub, in the padding of a library that is never unloaded."""
    others = [m.path for m in memory.mappings if "/ld-" in m.path or "/libm." in m.path]
    for library in [*preferred, *map(memory.library, others)]:
        if library and (address := library.spare_code(size)):
            return address
    raise Refusal("Its libraries have no room for tfleak. Start it with `tfleak run`.")
