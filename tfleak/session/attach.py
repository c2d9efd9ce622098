"""Watches a job that is already running, either from outside or by injecting the agent."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from tfleak.recording import secrets
from tfleak.recording.events import Note, UserText
from tfleak.recording.events.supervisor import MIN_RETAINED_BYTES
from tfleak.session import folders, live
from tfleak.session.errors import Misuse
from tfleak.session.run import StatusLine, ranks_sharing_limit, shared_limit_facts
from tfleak.supervisor.injection import Refusal
from tfleak.supervisor.supervise import JobSpec, follow
from tfleak.supervisor.watcher import Status


def record(
    pid: int,
    output: Path | None,
    max_seconds: float | None,
    inject: bool,
    say: Callable[[str], None],
    monitor: live.LiveOptions,
) -> Path:
    """Record a running process and return the run's folder.

    If injection is refused, this says why through `say` and watches from outside instead.
    """
    try:
        process = psutil.Process(pid)
        if pid == os.getpid() or not process.memory_info().rss:
            raise Misuse(f"Process {pid} has ended, or has no memory of its own to watch.")
        command, age = process.cmdline(), time.time() - process.create_time()
    except psutil.NoSuchProcess:
        raise Misuse(f"There is no process {pid} on this machine.") from None
    except psutil.AccessDenied:
        raise Misuse(f"Process {pid} cannot be read. Run tfleak as its user.") from None
    requested_folder = output or folders.default_folder(f"pid{pid}")
    folder = None
    directory = None
    notes = []
    with contextlib.ExitStack() as cleanup:
        try:
            if inject:
                from tfleak.session import injection  # it can be imported only on Unix

                remote_thread = injection.prepare(process, cleanup)
                folder = folders.claim(requested_folder)
                directory = injection.working_directory(process)
                recording = (folder / folders.RECORDING).resolve()
                injection.begin(process, remote_thread, recording, MIN_RETAINED_BYTES, cleanup)
                until = f"for {max_seconds:g} s" if max_seconds else "until you press Ctrl-C"
                say(f"Watching inside process {pid} {until}. The job will go on afterwards.")
        except Refusal as refusal:
            say(f"Cannot inject into process {pid}. {refusal}\nWatching it from outside instead.")
            inject = False
            notes = [Note("--inject was not possible.", UserText(str(refusal)))]
        folder = folder or folders.claim(requested_folder)
        environment = _environment_of(process)
        facts = {
            "attached": pid,
            "ledger": inject,
            "injected_after": age if inject else None,
            "secret_checksums": secrets.in_environment(environment),
            **shared_limit_facts(environment, pid),
        }
        job = JobSpec(
            command, {}, MIN_RETAINED_BYTES, max_seconds, directory=directory, facts=facts
        )
        live_job = live.LiveJob(
            folder=folder,
            environment=environment,
            ranks_sharing_limit=ranks_sharing_limit(environment, pid),
        )
        with StatusLine() as line, live.monitoring(live_job, monitor) as poll:

            def show(status: Status) -> None:
                line.show(status)
                poll(status)

            follow(process, job, folder / folders.RECORDING, show, notes)
    return folder


def _environment_of(process: psutil.Process) -> dict[str, str]:
    try:
        return process.environ()
    except psutil.Error:
        # Such a process cannot be injected into either, so none of its names is recorded.
        return {}
