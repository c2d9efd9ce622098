"""Finds threads that can safely be made to call pthread_create, which allocates and takes locks.

Such a thread is asleep in a call that no allocator or loader makes, or is running the code of
Python or of a package.
"""

import contextlib
import os
import re
from collections.abc import Sequence
from enum import IntEnum, auto
from pathlib import Path

from tfleak.supervisor.injection.memory import ProcessMemory
from tfleak.supervisor.injection.x86_64 import SYSTEM_CALLS, Registers

GLIBC = re.compile(r".*/lib(c|pthread)[-.][^/]*")
_PACKAGE_PATH = re.compile(r"/(site-packages|dist-packages|lib-dynload)/")
_FUTEX_COMMAND = 0x7F  # the mask
_WAIT_FOR_CONDITION = 9  # FUTEX_WAIT_BITSET
_WAIT_FOR_LOCK = 128  # FUTEX_WAIT_PRIVATE
_MSG_WAITALL = 0x100
_ROOM_ON_STACK = 64 << 10


class Disturbance(IntEnum):
    """The effect that being stopped has on a thread, from the least to the most."""

    NONE = auto()  # its call goes on afterwards
    PAUSE = auto()  # it is running
    EINTR = auto()  # its call returns early, as it does after Ctrl-Z and `fg`


def threads_to_try(pid: int, allowed: Disturbance) -> list[int]:
    """Return the threads that seem safe to stop, the least disturbed first, without stopping any.

    Among equals the main thread comes last, because Python handles signals on it.
    """
    found = []
    for folder in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            number, *arguments = (folder / "syscall").read_text().split()
            cost: Disturbance | None = Disturbance.PAUSE
            if number != "running":
                cost = disturbance(int(number), [int(word, 16) for word in arguments])
            if cost and cost <= allowed and b"malloc" not in (folder / "comm").read_bytes():
                found.append((cost, int(folder.name) == pid, int(folder.name)))
    return [thread for *_, thread in sorted(found)]


def disturbance(number: int, arguments: Sequence[int]) -> Disturbance | None:
    """Return the effect of stopping a thread that is asleep in this system call.

    Return None if that is unsafe, because the thread may be inside malloc or its call would return
    half done.
    """
    match SYSTEM_CALLS.get(number):
        case None:
            return None
        case "futex" if arguments[1] & _FUTEX_COMMAND != _WAIT_FOR_CONDITION:
            return None
        case "restart_syscall" if arguments[1] == _WAIT_FOR_LOCK:
            return None
        case "recvfrom" if arguments[3] & _MSG_WAITALL:
            return None
        case "recvmsg" if arguments[2] & _MSG_WAITALL:
            return None
        # The kernel does not keep the time that these have left.
        case "epoll_wait" if not arguments[3] & (1 << 31):  # a negative timeout is none
            return Disturbance.EINTR
        case "sigtimedwait" if arguments[2]:
            return Disturbance.EINTR
    return Disturbance.NONE


def is_safe(memory: ProcessMemory, python: str, thread: int, registers: Registers) -> bool:
    """Return whether a stopped thread is at a safe point. `python` is the interpreter's path."""
    code = memory.mapping_at(registers.instruction)
    stack = memory.mapping_at(registers.stack)
    if not code or not stack or registers.stack - stack.start < _ROOM_ON_STACK:
        return False
    if call := registers.interrupted_call:
        return bool(disturbance(*call) and GLIBC.fullmatch(code.path))
    if code.path != python and not _PACKAGE_PATH.search(code.path):
        return False
    library = memory.library(code.path)
    if library is None or library.find("calloc"):  # it has an allocator of its own
        return False
    return not _may_handle_a_signal(thread)


def _may_handle_a_signal(thread: int) -> bool:
    """Return whether a signal handler, which may have interrupted malloc, could be running.

    A handler's signal is blocked while it runs.
    """
    fields = status_of(thread)
    return bool(int(fields["SigBlk"], 16) & int(fields["SigCgt"], 16))


def status_of(thread: int) -> dict[str, str]:
    """Return the fields of /proc/THREAD/status."""
    fields = {}
    for line in os.fsdecode(Path(f"/proc/{thread}/status").read_bytes()).splitlines():
        name, _, value = line.partition(":")
        fields[name] = value.strip()
    return fields
