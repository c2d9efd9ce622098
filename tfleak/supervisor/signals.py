"""Passes signals on to the job, so that it gets each one exactly once."""

import contextlib
import signal
import subprocess
import sys
from types import FrameType
from typing import Any


def _signal_numbers(names: str) -> list[int]:
    """Return the numbers of those of the named signals that this platform has."""
    numbers = [getattr(signal, f"SIG{name}", 0) for name in names.split()]
    return [number for number in numbers if number]


_FATAL_NAMES = "INT TERM HUP QUIT USR1 USR2 ALRM XCPU VTALRM PROF PWR IO ABRT"
_NON_FATAL_NAMES = "URG CONT"  # these end no process by default, so the witness has to trap them
_NON_FATAL = set(_signal_numbers(_NON_FATAL_NAMES))
_REAL_TIME = range(getattr(signal, "SIGRTMIN", 0), getattr(signal, "SIGRTMAX", -1) + 1)
_RELAYED = [*_signal_numbers(_FATAL_NAMES), *_NON_FATAL, *_REAL_TIME]
_WITNESS_TIMEOUT_SECONDS = 0.1


def die_of_sigint() -> None:
    """Flush the output and kill this process with SIGINT.

    A shell stops its loop for a command that died of Ctrl-C, but not for exit code 130.
    """
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)


class SignalRelay:
    """Catches the signals sent to tfleak, and forwards those that missed the job.

    The job shares tfleak's process group, as it would share the shell's if it ran alone. Ctrl-C,
    `timeout` and schedulers signal the whole group, but `kill PID` signals only tfleak. An idle
    shell in the group, the witness, tells them apart: if it died of the signal, the job got it too.
    """

    def __init__(self) -> None:
        self._pending: list[int] = []
        self._previous: dict[int, Any] = {}
        self._witness: subprocess.Popen[bytes] | None = None
        self.received: set[int] = set()  # the signals so far that would have ended tfleak

    def __enter__(self) -> "SignalRelay":
        for number in _RELAYED:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup; the job inherits it
                self._previous[number] = signal.signal(number, self._receive)
        self._restart_witness()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_witness()
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def relay(self, job: subprocess.Popen[bytes]) -> None:
        """Forward the signals caught since the last call, unless the whole group got them."""
        if not self._pending:
            return
        went_to_group = False
        if self._witness:
            with contextlib.suppress(subprocess.TimeoutExpired):
                went_to_group = self._witness.wait(_WITNESS_TIMEOUT_SECONDS) != 0
        pending, self._pending = self._pending, []
        if went_to_group:
            self._restart_witness()
        else:
            for number in pending:
                job.send_signal(number)

    def _receive(self, number: int, _: FrameType | None) -> None:
        self._pending.append(number)
        if number not in _NON_FATAL:
            self.received.add(number)

    def _restart_witness(self) -> None:
        self._stop_witness()
        with contextlib.suppress(OSError):  # with no shell, every signal is passed on
            self._witness = subprocess.Popen(
                ["/bin/sh", "-c", f"ulimit -c 0; trap 'exit 1' {_NON_FATAL_NAMES}; read line"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
            )

    def _stop_witness(self) -> None:
        if self._witness:
            self._witness.communicate()
            self._witness = None
