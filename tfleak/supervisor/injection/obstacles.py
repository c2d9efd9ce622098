"""Checks what can prevent an injection, and tells the user what to do about each obstacle."""

import contextlib
import os
import platform
import pwd
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil

from tfleak.report.words import size
from tfleak.supervisor.injection import Refusal, remote_thread, x86_64
from tfleak.supervisor.injection.memory import Library, ProcessMemory
from tfleak.supervisor.injection.safe_points import status_of
from tfleak.supervisor.limits import ADDRESS_SPACE, MemoryLimit

_ROOM_FOR_THE_AGENT = 128 << 20
_ADDRESSES_FOR_THE_AGENT = 512 << 20  # with its threads' stacks and arenas
_SINCE_PYTHON_3_7 = "PyContextVar_New"
_MAX_CHILDREN_LISTED = 5
_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")


def check_machine() -> None:
    if (sys.platform, platform.machine()) != ("linux", x86_64.MACHINE):
        raise Refusal("That needs Linux on x86-64. Start the job with `tfleak run`.")
    if not remote_thread.LIBRARY.exists():
        raise Refusal("tfleak was installed without a working C compiler. Reinstall it with one.")


def check_state(pid: int) -> None:
    """Raise Refusal if the process is traced, stopped, locked down or short of memory."""
    status = status_of(pid)
    if status["TracerPid"] != "0":
        raise Refusal(f"A debugger, process {status['TracerPid']}, is attached to it. Quit that.")
    if status["State"].startswith("T"):
        raise Refusal(f"It is stopped. Let it go on first, with `kill -CONT {pid}`.")
    if status.get("Seccomp") == "1" or "shstk" in status.get("x86_Thread_features", ""):
        raise Refusal("It has locked itself against new code. Start it with `tfleak run`.")
    limit = MemoryLimit(pid=pid)
    used = psutil.Process(pid).memory_info()
    if limit.source == ADDRESS_SPACE:
        room, needed = limit.bytes - used.vms, _ADDRESSES_FOR_THE_AGENT
    else:
        room, needed = limit.bytes - limit.in_use(used.rss), _ROOM_FOR_THE_AGENT
    if room < needed:
        raise Refusal(
            f"It has only {size(max(room, 0))} left of its memory limit ({limit.source}), and the"
            " agent could take it over that. Raise the limit, or attach earlier next time."
        )


def check_sees(pid: int, paths: Iterable[Path]) -> None:
    """Raise Refusal unless the job shares tfleak's pid namespace, and sees the same `paths`."""
    namespace_pids = status_of(pid).get("NSpid", str(pid)).split()
    is_isolated = not os.path.samefile(f"/proc/{pid}/ns/pid", "/proc/self/ns/pid")
    for path in paths:
        seen = Path(f"/proc/{pid}/root{path}")
        is_isolated |= not (seen.exists() and seen.samefile(path))
    if is_isolated:
        raise Refusal(
            "It is in a container, or sees other files than tfleak does. Install tfleak there, and"
            f" run `tfleak attach --inject {namespace_pids[-1]}` inside, as with `docker exec"
            " --privileged`, or in a pod that has the SYS_PTRACE capability."
        )


def python_of(memory: ProcessMemory) -> Library:
    """Return the process's interpreter, or raise Refusal if the agent cannot run in it."""
    python = remote_thread.find_python(memory)
    if not python or python.machine != x86_64.ELF_MACHINE:
        children = ", ".join(map(str, python_children(memory.pid)[:_MAX_CHILDREN_LISTED]))
        hint = f" Give the pid of a Python process under it: {children}." if children else ""
        raise Refusal(f"It is not Python.{hint}")
    if not python.find(_SINCE_PYTHON_3_7):
        raise Refusal("Its Python is older than 3.7.")
    return python


def python_children(pid: int) -> list[int]:
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "python" in os.path.basename(child.exe()):
                found.append(child.pid)
    return sorted(found)


def groups_of(pid: int) -> list[int]:
    return [int(group) for group in status_of(pid)["Groups"].split()]


def name_of(user: int) -> str:
    try:
        return pwd.getpwuid(user).pw_name
    except KeyError:
        return f"#{user}"


def forbidden(pid: int) -> Refusal:
    """Return a Refusal with the likeliest reason why ptrace failed, which the kernel omits."""
    owner = psutil.Process(pid).uids().real
    scope = _YAMA.read_text().strip() if _YAMA.exists() else "0"
    again = f'Run `sudo "$(command -v tfleak)" attach --inject {pid}`'
    if scope == "3":
        return Refusal("ptrace is off until this machine restarts. Start it with `tfleak run`.")
    if not os.getuid():
        return Refusal(
            "ptrace is forbidden here, even to root. A container needs `--cap-add=SYS_PTRACE`, or"
            " `docker exec --privileged`. Or start the job with `tfleak run`."
        )
    if owner != os.getuid():
        return Refusal(f"It belongs to {name_of(owner)}. {again}.")
    if scope != "0":
        return Refusal(
            f"This machine lets only root use ptrace (kernel.yama.ptrace_scope is {scope})."
            f" {again}, or start the job with `tfleak run`."
        )
    return Refusal(f"ptrace is forbidden here. {again}, or start the job with `tfleak run`.")
