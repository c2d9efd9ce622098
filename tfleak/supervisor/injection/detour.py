"""Borrows one of the job's threads for a moment, to start a new one that runs a script."""

import contextlib
import ctypes
import os
import struct
import time
from pathlib import Path
from typing import NamedTuple

from tfleak.supervisor.injection import Refusal, moments, x86_64
from tfleak.supervisor.injection.memory import Library, Memory
from tfleak.supervisor.injection.moments import Disturbance
from tfleak.supervisor.injection.ptrace import Stop, Tracee, traced

LIBRARY = Path(__file__).with_name("libtfleak_detour.so")
# All but the one by which glibc makes every thread take part in a setuid.
_SIGNALS = (1 << 64) - 1 - (1 << 32)
_OF_GLIBC = ("__errno_location", "pthread_create", "pthread_self", "pthread_detach")
_OF_PYTHON = (
    "Py_IsInitialized", "PyGILState_Ensure", "PyRun_SimpleStringFlags", "PyGILState_Release",
)  # fmt: skip
# Every script begins with this. The new thread adds the result of PyGC_Disable to the digit.
_SCRIPT_START = b"(lambda turned_off=0:"
_SECONDS_TO_TRY, _SECONDS_WITHOUT_EINTR, _SECONDS_BETWEEN_TRIES = 10, 0.3, 0.002
_TRIES_WITH_OLD_MAPPINGS = 50


class Parcel(NamedTuple):
    """What the detour works from."""

    functions: list[int]
    script: bytes

    def __bytes__(self) -> bytes:
        layout = f"<QQ16x{len(self.functions)}Q{len(self.script) + 1}s"
        return struct.pack(layout, struct.calcsize(layout), _SIGNALS, *self.functions, self.script)


def find_python(memory: Memory) -> Library | None:
    shared = (m.path for m in memory.mappings if os.path.basename(m.path).startswith("libpython"))
    executable = os.readlink(f"/proc/{memory.pid}/exe").removesuffix(" (deleted)")
    found = filter(None, map(memory.library, dict.fromkeys([executable, *shared])))
    return next((each for each in found if each.find(_OF_PYTHON[0])), None)


class Detour:
    """To make one only reads the job's memory."""

    def __init__(self, memory: Memory, python: Library) -> None:
        self._memory, self._python = memory, python.path
        native = ctypes.CDLL(str(LIBRARY))
        start, unmasked, end = (
            ctypes.addressof(ctypes.c_char.in_dll(native, f"detour_{name}"))
            for name in ("start", "unmasked", "end")
        )
        self._code = ctypes.string_at(start, end - start)
        paths = {m.path for m in memory.mappings if moments.GLIBC.fullmatch(m.path)}
        glibc = [*filter(None, map(memory.library, sorted(paths, reverse=True)))]
        functions = [next(filter(None, (g.find(name) for g in glibc)), 0) for name in _OF_GLIBC]
        self._functions = functions + [python.find(name) or 0 for name in _OF_PYTHON]
        if not all(self._functions):
            raise Refusal("Its Python is not linked with glibc. Start it with `tfleak run`.")
        self._functions.append(python.find("PyGC_Disable") or 0)  # since Python 3.10
        lasting = (m.path for m in memory.mappings if "/ld-" in m.path or "/libm." in m.path)
        hosts = (python, *glibc, *filter(None, map(memory.library, lasting)))
        self._address = next(filter(None, (h.spare_code(end - start) for h in hosts)), 0)
        if not self._address:
            raise Refusal("Its libraries have no room for tfleak. Start it with `tfleak run`.")
        self._unmasked = self._address + unmasked - start

    def run(self, expression: bytes) -> None:
        """Start a thread that evaluates a Python expression, and return without waiting for it.

        Its variable `turned_off` says whether the thread has turned the garbage collector off.
        """
        script = _SCRIPT_START + expression + b")()"
        parcel, began, tries = bytes(Parcel(self._functions, script)), time.monotonic(), 0
        while (seconds := time.monotonic() - began) < _SECONDS_TO_TRY:
            most = Disturbance.PAUSE if seconds < _SECONDS_WITHOUT_EINTR else Disturbance.EINTR
            if not tries % _TRIES_WITH_OLD_MAPPINGS:
                self._memory.look_again()
            for thread in moments.threads_to_try(self._memory.pid, most):
                with contextlib.suppress(ProcessLookupError), traced(thread) as tracee:
                    if self._try(tracee, thread, parcel):
                        return
            tries += 1
            time.sleep(_SECONDS_BETWEEN_TRIES)
        raise Refusal(
            f"For {_SECONDS_TO_TRY} s, none of its threads was at a place where it can safely be"
            " interrupted. Try again when it is doing something else."
        )

    def _try(self, tracee: Tracee, thread: int, parcel: bytes) -> bool:
        if tracee.stop() is not Stop.ASKED:
            return False
        usual = tracee.registers()
        if (call := usual.interrupted_call) and moments.of_call(*call) is Disturbance.NONE:
            usual.restart_call()
            tracee.set_registers(usual)
        if not moments.is_safe(self._memory, self._python, thread, usual):
            return False
        start, stack = x86_64.set_out(usual, self._address, parcel, tracee.vector_bytes())
        self._memory.write(start.stack, stack)
        tracee.write_code(self._address, self._code)
        tracee.set_registers(start)  # the first change that the job could notice, and the only one
        if tracee.run_to_system_call() is not Stop.SYSTEM_CALL:
            tracee.set_registers(usual)  # a signal came first, and must find it where it was
            return False
        while tracee.registers().instruction != self._unmasked:
            if tracee.run_to_system_call() is not Stop.SYSTEM_CALL:
                return True  # such as SIGSTOP. The thread will come back by itself
        # It could do that now, too. But only the kernel knows whether a signal that has come
        # meanwhile should cut short the call that was interrupted.
        tracee.finish_system_call()
        error = tracee.registers().error_of_detour
        tracee.set_registers(usual)
        if error:
            raise Refusal(f"It cannot start one more thread: {os.strerror(error)}.")
        return True
