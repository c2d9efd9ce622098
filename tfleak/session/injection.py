"""Injects the agent into a running job, and stops it again afterwards."""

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
from tfleak.recording import private_files, status_file
from tfleak.supervisor.injection import Refusal, obstacles
from tfleak.supervisor.injection.memory import ProcessMemory
from tfleak.supervisor.injection.remote_thread import RemoteThread

_PACKAGE = Path(tfleak.__file__).absolute().parent
_START_TIMEOUT_SECONDS = 60
_STOP_TIMEOUT_SECONDS = 20
_POLL_SECONDS = 0.02


def prepare(process: psutil.Process, cleanup: contextlib.ExitStack) -> RemoteThread:
    """Check that the process can be injected into, or raise Refusal.

    If tfleak runs as root, it acts as the job's user from now on, so that both can use the run's
    folder.
    """
    obstacles.check_machine()
    with _errors_as_refusals(process):
        memory = cleanup.enter_context(contextlib.closing(ProcessMemory(process.pid)))
        python = obstacles.python_of(memory)
        _check_not_watched(process)
        obstacles.check_sees(process.pid, [_PACKAGE])
        obstacles.check_state(process.pid)
        remote_thread = RemoteThread(memory, python)
        if not os.geteuid() and process.uids().effective:
            _switch_to_job_user(process)
        return remote_thread


def begin(
    process: psutil.Process,
    remote_thread: RemoteThread,
    recording: Path,
    min_retained: int,
    cleanup: contextlib.ExitStack,
) -> None:
    """Start the agent in the process, or raise Refusal.

    The agent keeps running until `cleanup` is closed or tfleak dies.
    """
    failure = recording / status_file.START_FAILED
    (recording / status_file.ATTACH_REQUEST).touch(private_files.FILE_MODE)
    with contextlib.ExitStack() as stop_agent:
        stop_agent.callback(_stop_agent, process, recording)
        with _errors_as_refusals(process), _as_real_user():
            obstacles.check_sees(process.pid, [recording])
            remote_thread.run(
                settings.injection_script(tfleak.__version__, str(recording), min_retained)
            )
        answers = (recording / status_file.ATTACHED, failure)
        _wait_until(process, lambda: any(map(os.path.exists, answers)), _START_TIMEOUT_SECONDS)
        if failure.exists():
            raise Refusal(failure.read_text("utf-8", "replace").strip())
        if not any(recording.glob("agent-*")):
            if not _is_alive(process):
                raise Refusal("It has ended.")
            raise Refusal(
                f"For {_START_TIMEOUT_SECONDS} s it ran no Python code, as when one call keeps"
                " the GIL. Try again later."
            )
        cleanup.push(stop_agent.pop_all())


def working_directory(process: psutil.Process) -> str | None:
    with contextlib.suppress(psutil.Error), _as_real_user():
        return process.cwd()
    return None


def _stop_agent(process: psutil.Process, recording: Path) -> None:
    """Tell the agent to stop, and wait until it has."""
    attached = recording / status_file.ATTACHED
    (recording / status_file.ATTACH_REQUEST).unlink(missing_ok=True)
    _wait_until(process, lambda: not attached.exists(), _STOP_TIMEOUT_SECONDS)
    attached.unlink(missing_ok=True)


def _wait_until(process: psutil.Process, is_done: Callable[[], bool], seconds: float) -> None:
    """Wait until `is_done()` is true, the process ends or `seconds` have passed."""
    deadline = time.monotonic() + seconds
    while not is_done() and _is_alive(process) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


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
def _errors_as_refusals(process: psutil.Process) -> Iterator[None]:
    """Turn an error from the operating system into a Refusal that explains it."""
    try:
        yield
    except (OSError, psutil.Error) as error:
        if not _is_alive(process):
            raise Refusal("It has ended.") from error
        if isinstance(error, (PermissionError, psutil.AccessDenied)):
            raise obstacles.forbidden(process.pid) from error
        raise Refusal(f"This system's ptrace or /proc failed: {error}.") from error


def _switch_to_job_user(process: psutil.Process) -> None:
    """Switch the effective user and groups to the job's, or raise Refusal.

    Root must not write in a folder where another user can put links.
    """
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
    with contextlib.suppress(KeyError):  # so that redaction hides this user's home and name
        account = pwd.getpwuid(user)
        os.environ.update(HOME=account.pw_dir, LOGNAME=account.pw_name)


@contextlib.contextmanager
def _as_real_user() -> Iterator[None]:
    """Switch back to the real user for a moment, undoing `_switch_to_job_user`."""
    user = os.geteuid()
    os.seteuid(os.getuid())
    try:
        yield
    finally:
        os.seteuid(user)
