"""Turns the ledger's counts of handlers' calls into events.

A handler is one of the user's functions that a library calls, as a server does for each request.
"""

from __future__ import annotations

from types import FrameType

from tfleak.agent.journal import Journal
from tfleak.agent.ledger.handlers import HandlerReading
from tfleak.agent.ledger.library import Ledger
from tfleak.agent.python import dispatchers, frames
from tfleak.agent.sampling.searches import SearchWatcher
from tfleak.recording.events import Event, Handled, Handler, Listening, Sample
from tfleak.recording.events.raw import AllocationPath, HandlerAllocations

_MIN_CALLS = 2  # `main` under absl or click is called once, and is of no interest
_MAX_ACCOUNTS = 64  # of one handler


class HandlerWatcher:
    """Reports each handler's calls and bytes, and tells the sampler whether the job is serving."""

    def __init__(self, journal: Journal, ledger: Ledger | None) -> None:
        self._journal = journal
        self._ledger = ledger
        self.forget_parent()

    def forget_parent(self) -> None:
        self.searches = SearchWatcher(self._journal)
        # These four are keyed by the ledger's number for the handler.
        self._known: dict[int, Handler] = {}
        self._written: dict[int, Handled] = {}
        self._earlier_calls: dict[int, int] = {}
        self._bytes_by_account: dict[int, dict[str, int]] = {}
        self._described_accounts: set[int] = set()
        self._is_listening = False

    def count_from_now(self) -> None:
        """Leave out the calls that have ended so far, for a watch that begins late."""
        self._earlier_calls = {number: reading.ended for number, reading in self._read().items()}

    @property
    def requests(self) -> int:
        """The requests of the busiest handler, since one request may pass through several."""
        most = 0
        for number, handled in self._written.items():
            if self._known[number].unit == "request":
                most = max(most, handled.ended)
        return most

    @property
    def is_busy(self) -> bool:
        """Whether a request is being handled, or a call of a handler that has returned before."""
        for number, handled in self._written.items():
            returns = handled.ended or self._known[number].unit == "request"
            if returns and handled.begun > handled.ended:
                return True
        return False

    def around(self, innermost: FrameType) -> list[int]:
        """Return the ids of the handlers that are running in these frames."""
        codes = (frame.f_code for frame in frames.outward(innermost))
        places = {(frames.absolute(code.co_filename), code.co_firstlineno) for code in codes}
        self._read()
        running = [
            handler.id
            for handler in self._known.values()
            if (handler.frame.file, handler.frame.line) in places
        ]
        return running + self.searches.around(innermost)

    def read(self, sample: Sample, innermost: FrameType | None) -> list[Event]:
        """Fill in the sample's count of calls, and return the events of what has changed."""
        events = self.searches.events()
        if not self._is_listening and dispatchers.is_serving(innermost):
            self._is_listening = True
            events.append(Listening())
        for number, reading in self._read().items():
            handler, written = self._known[number], self._written.get(number)
            if handler.unit == "call" and reading.begun < _MIN_CALLS:
                continue
            earlier = self._earlier_calls.get(number, 0)
            handled = Handled(
                handler.id,
                reading.begun - earlier,
                reading.ended - earlier,
                reading.allocated,
                reading.kept,
                is_counted=not reading.too_quick,
            )
            if handled != written:
                events += [handled] if written else [handler, handled]
                new_bytes = reading.allocated - (written.allocated if written else 0)
                events += self._charge(number, reading.last_line, new_bytes)
                self._written[number] = handled
        sample.calls = sum(handled.ended for handled in self._written.values()) or None
        return events

    def _charge(self, number: int, account_id: int, new_bytes: int) -> list[Event]:
        """Charge a handler's new bytes to the account that it last allocated in."""
        events: list[Event] = []
        totals = self._bytes_by_account.setdefault(number, {})
        key = str(account_id)
        if self._ledger and new_bytes and (key in totals or len(totals) < _MAX_ACCOUNTS):
            totals[key] = totals.get(key, 0) + new_bytes
            if account_id not in self._described_accounts:
                self._described_accounts.add(account_id)
                path = self._ledger.path_of(account_id)
                paths = [frames.refer_to(file) for file, _ in path]
                events.append(AllocationPath(account_id, paths, [line for _, line in path]))
        return [*events, HandlerAllocations(self._known[number].id, dict(totals))]

    def _read(self) -> dict[int, HandlerReading]:
        """Return the ledger's readings by handler number, and give each new handler an id."""
        if self._ledger is None:
            return {}
        handlers = self._ledger.handlers
        readings = handlers.read()
        for number, reading in readings.items():
            if number not in self._known:
                self._known[number] = Handler(
                    self._journal.new_id(),
                    frames.describe(handlers.file_of(reading), reading.line, ""),
                    dispatchers.unit_of(handlers.callers_of(number)),
                    self._known[reading.within].id if reading.within in self._known else None,
                )
        return readings
