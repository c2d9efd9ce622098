"""Gets the agent into a running job, and out again."""

import contextlib
import os
import pwd
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

import tfleak
from tfleak.agent import settings
from tfleak.recording import board, private_files
from tfleak.supervisor.injection import Refusal, obstacles
from tfleak.supervisor.injection.detour import Detour
from tfleak.supervisor.injection.memory import Memory

_PACKAGE = Path(tfleak.__file__).absolute().parent
_SECONDS_TO_ARRIVE, _SECONDS_TO_LEAVE, _SECONDS_BETWEEN_LOOKS = 60, 20, 0.02


def prepare(process: psutil.Process, undo: contextlib.ExitStack) -> Detour:
    """Raises Refusal. Root works as the job's user from now on, so that both can use the folder."""
    obstacles.check_machine()
    with _refusing(process):
        memory = undo.enter_context(contextlib.closing(Memory(process.pid)))
        python = obstacles.python_of(memory)
        _check_not_watched(process)
        obstacles.check_sees(process.pid, [_PACKAGE])
        obstacles.check_state(process.pid)
        detour = Detour(memory, python)
        if not os.geteuid() and process.uids().effective:
            _work_as(process)
        return detour


def begin(
    process: psutil.Process,
    detour: Detour,
    recording: Path,
    min_retained: int,
    undo: contextlib.ExitStack,
) -> None:
    """Raises Refusal. The agent stays until `undo` is closed, or tfleak dies."""
    invitation, failure = recording / board.INVITATION, recording / board.START_FAILED
    invitation.touch(private_files.FILE_MODE)
    with contextlib.ExitStack() as visit:
        visit.callback(_end, process, recording)
        with _refusing(process), _with_full_rights():
            obstacles.check_sees(process.pid, [recording])
            detour.run(settings.arrival(tfleak.__version__, str(recording), min_retained))
        answers = (recording / board.VISITING, failure)
        _wait(process, lambda: any(map(os.path.exists, answers)), _SECONDS_TO_ARRIVE)
        if failure.exists():
            raise Refusal(failure.read_text("utf-8", "replace").strip())
        if not any(recording.glob("agent-*")):
            raise Refusal(
                f"For {_SECONDS_TO_ARRIVE} s it ran no Python code, as when one call keeps the GIL."
                " Try again later."
                if _is_alive(process)
                else "It has ended."
            )
        undo.push(visit.pop_all())


def directory_of(process: psutil.Process) -> str | None:
    with contextlib.suppress(psutil.Error), _with_full_rights():
        return process.cwd()
    return None


def _end(process: psutil.Process, recording: Path) -> None:
    visiting = recording / board.VISITING
    (recording / board.INVITATION).unlink(missing_ok=True)
    _wait(process, lambda: not visiting.exists(), _SECONDS_TO_LEAVE)
    visiting.unlink(missing_ok=True)


def _wait(process: psutil.Process, is_over: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not is_over() and _is_alive(process) and time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _check_not_watched(process: psutil.Process) -> None:
    given = settings.from_environment(process.environ())
    if given and any(Path(given.recording).glob(f"agent-{process.pid}-*")):
        folder = Path(given.recording).parent
        raise Refusal(
            f"`tfleak run` has watched it from its start. `tfleak report {folder}` gives the report"
            " so far."
        )


@contextlib.contextmanager
def _refusing(process: psutil.Process) -> Iterator[None]:
    try:
        yield
    except (OSError, psutil.Error) as error:
        if not _is_alive(process):
            raise Refusal("It has ended.") from error
        if isinstance(error, (PermissionError, psutil.AccessDenied)):
            raise obstacles.forbidden(process.pid) from error
        raise Refusal(f"This system's ptrace or /proc failed: {error}.") from error


def _work_as(process: psutil.Process) -> None:
    """Root must not write in a folder where another user can put links."""
    user, groups = process.uids().effective, os.getgroups()
    os.setgroups(obstacles.groups_of(process.pid))
    os.setegid(process.gids().effective)
    os.seteuid(user)
    for path in (_PACKAGE, Path(os.__file__).parent, Path(sys.prefix)):
        if not os.access(path, os.R_OK | os.X_OK, effective_ids=True):
            os.seteuid(0)
            os.setegid(os.getgid())
            os.setgroups(groups)
            raise Refusal(
                f"Its user, {obstacles.name_of(user)}, cannot read {path}. Use a tfleak that is"
                " installed where they can."
            )
    with contextlib.suppress(KeyError):  # for the report to hide
        account = pwd.getpwuid(user)
        os.environ.update(HOME=account.pw_dir, LOGNAME=account.pw_name)


@contextlib.contextmanager
def _with_full_rights() -> Iterator[None]:
    user = os.geteuid()
    os.seteuid(os.getuid())
    try:
        yield
    finally:
        os.seteuid(user)
