"""Passes signals on to the job, so that it gets each one exactly once."""

import contextlib
import signal
import subprocess
import sys
from types import FrameType
from typing import Any

_FATAL = "INT TERM HUP QUIT USR1 USR2 ALRM XCPU VTALRM PROF PWR IO ABRT"
_HARMLESS = "URG CONT"  # these end no process by themselves, so the witness has to catch them
_LIVED_THROUGH = {getattr(signal, f"SIG{name}", 0) for name in _HARMLESS.split()}
_RELAYED = [
    *(getattr(signal, f"SIG{name}", 0) for name in _FATAL.split()),
    *_LIVED_THROUGH,
    *range(getattr(signal, "SIGRTMIN", 0), getattr(signal, "SIGRTMAX", -1) + 1),
]
_TIME_FOR_WITNESS = 0.1


def die_of_sigint() -> None:
    """A shell stops its loop for a command that died of Ctrl-C, and not for exit code 130."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)


class SignalRelay:
    """The job shares tfleak's process group, as it would share the shell's if it ran alone.

    Ctrl-C, `timeout` and schedulers signal the whole group, and `kill PID` only tfleak. A witness
    in the group tells them apart: if it died of the same signal, the job has had it too.
    """

    def __init__(self) -> None:
        self._pending: list[int] = []
        self._previous: dict[int, Any] = {}
        self._witness: subprocess.Popen[bytes] | None = None
        self.received: set[int] = set()  # of those that would have ended tfleak

    def __enter__(self) -> "SignalRelay":
        for number in filter(None, _RELAYED):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup; the job inherits it
                self._previous[number] = signal.signal(number, self._receive)
        self._replace_witness()
        return self

    def __exit__(self, *_: object) -> None:
        self._dismiss_witness()
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def relay(self, job: subprocess.Popen[bytes]) -> None:
        if not self._pending:
            return
        went_to_group = False
        if self._witness:
            with contextlib.suppress(subprocess.TimeoutExpired):
                went_to_group = self._witness.wait(_TIME_FOR_WITNESS) != 0
        pending, self._pending = self._pending, []
        if went_to_group:
            self._replace_witness()
        else:
            for number in pending:
                job.send_signal(number)

    def _receive(self, number: int, _: FrameType | None) -> None:
        self._pending.append(number)
        self.received |= {number} - _LIVED_THROUGH

    def _replace_witness(self) -> None:
        self._dismiss_witness()
        with contextlib.suppress(OSError):  # with no shell, every signal is passed on
            self._witness = subprocess.Popen(
                ["/bin/sh", "-c", f"ulimit -c 0; trap 'exit 1' {_HARMLESS}; read line"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
            )

    def _dismiss_witness(self) -> None:
        if self._witness:
            self._witness.communicate()
            self._witness = None
