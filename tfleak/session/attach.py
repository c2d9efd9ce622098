"""Watches a job that is already running, from outside."""

import os
import sys
from pathlib import Path

import psutil

from tfleak.analysis.policy import LEAST_RETAINED
from tfleak.session import folders
from tfleak.session.errors import Misuse
from tfleak.session.status import StatusLine
from tfleak.supervisor.supervise import Job, follow


def record(pid: int, output: Path | None, max_seconds: float | None) -> Path:
    try:
        process = psutil.Process(pid)
        if pid == os.getpid() or not process.memory_info().rss:
            raise Misuse(f"Process {pid} has ended, or has no memory of its own to watch.")
        command = process.cmdline()
    except psutil.NoSuchProcess:
        raise Misuse(f"There is no process {pid} on this machine.") from None
    except psutil.AccessDenied:
        raise Misuse(f"Process {pid} cannot be read. Run tfleak as its user.") from None
    folder = folders.claim(output or folders.default_folder(f"pid{pid}"))
    job = Job(command, {}, LEAST_RETAINED, max_seconds, facts={"attached": pid, "ledger": False})
    with StatusLine(sys.stderr) as line:
        follow(pid, job, folder / folders.RECORDING, line.show)
    return folder
