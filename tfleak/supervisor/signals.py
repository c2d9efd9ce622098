"""Passes signals on to the job, so that it gets each one exactly once."""

import contextlib
import signal
import subprocess
from types import FrameType
from typing import Any

_RELAYED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_TIME_FOR_WITNESS = 0.1


class SignalRelay:
    """The job shares tfleak's process group, as it would share the shell's if it ran alone.

    Ctrl-C, `timeout` and schedulers signal the whole group, and `kill PID` only tfleak. A witness
    in the group tells them apart: if it died of the same signal, the job has had it too.
    """

    def __init__(self) -> None:
        self._pending: list[int] = []
        self._previous: dict[int, Any] = {}
        self._witness: subprocess.Popen[bytes] | None = None
        self.received: set[int] = set()

    def __enter__(self) -> "SignalRelay":
        for number in (getattr(signal, name) for name in _RELAYED if hasattr(signal, name)):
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
                went_to_group = self._witness.wait(_TIME_FOR_WITNESS) < 0
        pending, self._pending = self._pending, []
        if went_to_group:
            self._replace_witness()
        else:
            for number in pending:
                job.send_signal(number)

    def _receive(self, number: int, _: FrameType | None) -> None:
        self._pending.append(number)
        self.received.add(number)

    def _replace_witness(self) -> None:
        self._dismiss_witness()
        with contextlib.suppress(OSError):  # with no shell, every signal is passed on
            self._witness = subprocess.Popen(
                ["/bin/sh", "-c", "ulimit -c 0; read line"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
            )

    def _dismiss_witness(self) -> None:
        if self._witness:
            self._witness.communicate()
            self._witness = None
