"""Turns the ledger's accounts into events."""

from __future__ import annotations

import heapq
import os
from typing import Any, Container, Hashable

from tfleak.agent.journal import Journal
from tfleak.agent.ledger.library import (
    FIRST_LINE,
    IMPORTS,
    OTHER_LINES,
    OTHER_STAGES,
    POOL_BOOKKEEPING,
    Ledger,
    Reading,
)
from tfleak.agent.python import frames
from tfleak.agent.sampling.process_memory import LoadedLibraries
from tfleak.agent.tensorflow import datasets
from tfleak.recording.events import (
    Event,
    Flow,
    Frame,
    Holding,
    Line,
    Reserve,
    RuntimeNode,
    Sample,
    Stage,
    UserText,
)
from tfleak.recording.events.holders import Views

_MIN_LINE_CHANGE = 256 << 10  # a smaller change of a line's bytes is not written
# A line's peak between two samples is written as a spike if it is this far above both its level
# and this multiple of its highest written peak. Smaller temporaries are of no interest.
_MIN_SPIKE, _SPIKE_RISE = 16 << 20, 1.05
_MAX_HOLDERS_SHOWN = 5
# A line has done work if it kept this much more than ever before, or had temporaries this large.
# Polling for work takes less.
_MIN_KEPT_BY_WORK = 8 << 10
_MIN_TEMPORARIES_OF_WORK = 64 << 10
_FLOW_RISE = 1.2  # the factor by which a stage's count of elements rises between two Flow events
# The ledger charges these two accounts when it has run out of numbers.
_OVERFLOW_NOTES = {
    OTHER_STAGES: "The job has more stages than the ledger can tell apart. The rest are counted"
    " together, as other stages.",
    OTHER_LINES: "The job allocates on more lines than the ledger can tell apart. The rest are"
    " counted together, as other lines.",
}


class Accounts:
    """Reads the ledger at each sample, and returns a Holding event for each holder that changed.

    Two kinds of number meet here. An `account_id` is the ledger's number for a holder. A `holder`
    is the id of the event that describes it in the recording: a Line, a Reserve or a pipeline's
    node. Without a ledger there is nothing to report.
    """

    def __init__(self, journal: Journal, ledger: Ledger | None) -> None:
        self._journal = journal
        self._ledger = ledger
        self.element_counts = ElementCounts()
        self.device_names: dict[int, str] = {}  # by the ledger's number for the device
        self.forked = False
        self.has_unknown_sources = False  # there is a stage that no named stage is known to feed
        self.smallest_change = _MIN_LINE_CHANGE

        # These are keyed by account.
        self._holder_of_account: dict[int, int] = {}
        self._levels: dict[int, int] = {}  # the bytes on the host
        self._device_levels: dict[int, dict[int, int]] = {}  # the bytes last written, by device
        self._level_at_last_work: dict[int, int] = {}
        self._highest_written: dict[int, int] = {}  # a line's `peak_bytes`
        self._paths: dict[int, list[Frame]] = {}  # of the lines that have been written

        # These are keyed by holder.
        self._account_of_node: dict[int, int] = {}
        self._labels: dict[int, str] = {}
        self._written: dict[int, Holding] = {}
        self._inherited: dict[int, int] = {}  # the bytes that it had when this process was forked

        self._first_account_of_stage: dict[int, int] = {}
        self._reserve_accounts: list[int] = []
        self._working_accounts: list[int] = []
        self._stage_bytes = 0
        self._line_bytes = 0

    def open(self, node: int, stage: int, name: bytes) -> bool:
        """Open an account for the datasets of this name, and return whether that was possible."""
        if not self._ledger:
            return False
        account_id = self._ledger.open_holder(name, self._first_account_of_stage.get(stage))
        if not account_id:
            return False
        self._first_account_of_stage.setdefault(stage, account_id)
        self._holder_of_account[account_id] = node
        self._account_of_node[node] = account_id
        return True

    def claim(self, node: int, tensors: list[Any]) -> None:
        """Charge a source for its tensors, which it keeps even if no element is ever drawn."""
        account_id = self._account_of_node.get(node)
        if self._ledger and account_id:
            for address in filter(None, map(datasets.host_address, tensors)):
                self._ledger.claim(address, account_id)

    def label(self, node: int, stage: Stage) -> None:
        """Choose the text by which the progress line shows a pipeline's node."""
        label: str = stage.call.name
        if stage.call.frames:
            label += f" at {_place(stage.call.frames[0])}"
        self._labels[node] = label

    def read(self, sample: Sample) -> list[Holding]:
        """Fill in the sample's ledger figures, and return the holdings that have changed."""
        ledger = self._ledger
        if not ledger:
            return []
        if not self.forked:  # the loader's lock may have been taken at the fork
            ledger.hook_new_libraries()
        if ledger.overflowed():
            self._journal.note("The ledger's table filled up, so holders may have more than shown.")
        shared = ledger.update_mappings()
        sample.line_shared = shared.mapped or None
        sample.line_detached = shared.detached or None

        readings = ledger.changed_holders()
        self._working_accounts = [r.holder for r in readings if self._check_for_work(r)]
        changed = []
        for reading in readings:
            holding = self._update_host(ledger, reading)
            if holding:
                changed.append(holding)
        self._written.update((holding.holder, holding) for holding in changed)
        for reading in readings:
            if reading.on_devices or reading.holder in self._device_levels:
                changed += self._update_devices(reading)

        if ledger.sees_lines:
            sample.line_bytes = self._line_bytes
            sample.import_bytes = self._levels.get(IMPORTS, 0)
        if ledger.hooked:
            sample.stage_bytes = self._stage_bytes
            sample.drawn = ledger.elements_drawn()
        return changed

    @property
    def pool_bookkeeping(self) -> int:
        """The bytes that TensorFlow's pools have allocated for their own records."""
        return self._levels.get(POOL_BOOKKEEPING, 0)

    def level(self, account_id: int) -> int:
        """Return an account's bytes on the host and on all devices together."""
        return self._levels.get(account_id, 0) + sum(
            self._device_levels.get(account_id, {}).values()
        )

    def holder_id_of(self, account_id: int) -> int:
        """Return an account's id in the recording. A line is described there first if need be."""
        if self._ledger and account_id > OTHER_LINES:
            return self._define_line(self._ledger, account_id)
        return self._stage_holder(account_id)

    def working_paths(self) -> list[list[tuple[str, int]]] | None:
        """Return the call paths of the lines that did work between the last two samples.

        Return None if lines are not measured.
        """
        if not (self._ledger and self._ledger.sees_lines):
            return None
        return [self._ledger.path_of(account_id) for account_id in self._working_accounts]

    def stages_at_work(self) -> list[int]:
        """Return the ids of the pipeline nodes that some thread is inside."""
        accounts = self._ledger.stages_at_work() if self._ledger else []
        return sorted(set(map(self._stage_holder, accounts)))

    def line_accounts(self) -> dict[int, int]:
        """Map the account of each line that has been written to the id of its Line event."""
        return {account_id: self._holder_of_account[account_id] for account_id in self._paths}

    def files_of(self, account_id: int) -> list[str]:
        """Return the files on a line's call path, innermost first."""
        return [frame.file for frame in self._paths.get(account_id, ())]

    def accounts_at(self, places: Container[Hashable]) -> list[int]:
        """Return the accounts whose innermost (file, line) is one of `places`."""
        return [
            account_id for account_id, path in self._paths.items() if _innermost(path) in places
        ]

    def lines_by_place(self) -> dict[Hashable, int]:
        """Map each (file, line) to its bytes. A library's own pool is keyed by its account."""
        sizes: dict[Hashable, int] = {}
        for account_id in self._reserve_accounts:
            sizes[account_id] = self.level(account_id)
        for account_id, path in self._paths.items():
            place = _innermost(path)
            sizes[place] = sizes.get(place, 0) + self.level(account_id)
        return sizes

    def places_mostly_in_tensorflow(self) -> set[Hashable]:
        """Return each (file, line) whose memory is mostly TensorFlow's own, such as graphs."""
        places: set[Hashable] = set()
        for account_id, path in self._paths.items():
            holding = self._written.get(self._holder_of_account[account_id])
            if holding and (holding.framework_bytes or 0) > holding.bytes / 2:
                places.add(_innermost(path))
        return places

    def largest(self) -> list[tuple[int, str]]:
        """Return (bytes, label) for the largest holders, for the status file."""
        sizes: dict[str, int] = {}
        for holder, holding in self._written.items():
            label = self._labels.get(holder, "a pipeline stage")
            sizes[label] = sizes.get(label, 0) + holding.bytes - self._inherited.get(holder, 0)
        positive = [(size, label) for label, size in sizes.items() if size > 0]
        return heapq.nlargest(_MAX_HOLDERS_SHOWN, positive)

    def forget_parent(self) -> None:
        """In a forked child, leave it to the parent to report the memory that was inherited."""
        self.forked = True
        self._inherited = {holder: holding.bytes for holder, holding in self._written.items()}

    def _check_for_work(self, reading: Reading) -> bool:
        """Return whether this is a line that has allocated much since the last sample.

        Kept bytes count only once, because this remembers the level at which they counted.
        """
        account_id = reading.holder
        if account_id <= OTHER_LINES:
            return False
        level = reading.bytes
        if reading.on_devices:
            level += sum(reading.device_bytes)
        if level - self._level_at_last_work.get(account_id, 0) >= _MIN_KEPT_BY_WORK:
            self._level_at_last_work[account_id] = level
            return True
        temporaries: int = reading.peak_bytes - self._levels.get(account_id, 0)
        return temporaries >= _MIN_TEMPORARIES_OF_WORK

    def _update_host(self, ledger: Ledger, reading: Reading) -> Holding | None:
        """Take in an account's bytes on the host, and return an event if one should be written."""
        account_id = reading.holder
        level = reading.bytes + reading.overhead
        change = level - self._levels.get(account_id, 0)
        self._levels[account_id] = level
        if account_id <= POOL_BOOKKEEPING:
            return None
        is_stage = account_id < FIRST_LINE
        if is_stage:
            self._stage_bytes += change
        else:
            self._line_bytes += change
        if account_id in _OVERFLOW_NOTES:
            self._journal.note(_OVERFLOW_NOTES[account_id])
            return None

        written = self._written.get(self._holder_of_account.get(account_id, 0))
        if is_stage:
            holding = _stage_holding(self._define_stage(reading), reading, ledger.sees_lines)
            holding.views = self._views(reading)
            self.element_counts.count(holding.holder, reading.received)
            return None if holding == written else holding
        written_level = written.bytes if written else 0
        highest = self._highest_written.get(account_id, 0)
        is_spike = reading.peak_bytes >= max(level + _MIN_SPIKE, highest * _SPIKE_RISE)
        if abs(level - written_level) < self.smallest_change and not is_spike:
            return None
        peak = reading.peak_bytes if is_spike else level
        self._highest_written[account_id] = max(peak, highest)
        if reading.reserver:
            return _line_holding(self._define_reserve(reading), reading, level, peak)
        return _line_holding(self._define_line(ledger, account_id), reading, level, peak)

    def _update_devices(self, reading: Reading) -> list[Holding]:
        """Return an event for each device on which an account's bytes have changed enough."""
        account_id = reading.holder
        written = self._device_levels.setdefault(account_id, {})
        if account_id <= POOL_BOOKKEEPING or account_id in _OVERFLOW_NOTES:
            return []
        changed = []
        for device, name in self.device_names.items():
            size = reading.device_bytes[device - 1]
            if abs(size - written.get(device, 0)) >= _MIN_LINE_CHANGE:
                written[device] = size
                changed.append(Holding(self.holder_id_of(account_id), name, "measured", size, size))
        return changed

    def _stage_holder(self, account_id: int) -> int:
        """Return a stage's id. That of an unnamed stage is its negated account.

        Its neighbour can therefore refer to it before it has been read itself.
        """
        return self._holder_of_account.get(account_id, -account_id)

    def _views(self, reading: Reading) -> Views | None:
        """Return a stage's counts of views, if it has kept any."""
        if not reading.parents:
            return None
        return Views(
            maker=self._stage_holder(reading.view_maker),
            pinned=max(reading.pinned, 0),
            pinned_bytes=max(reading.pinned_bytes, 0),
            used_bytes=max(reading.used_bytes, 0),
            elements=reading.received,
            view_bytes=reading.view_bytes,
            parents=reading.parents,
            parent_bytes=reading.parent_bytes,
            parent_bytes_by_view=reading.parent_bytes_by_view,
        )

    def _define_stage(self, reading: Reading) -> int:
        """Return a stage's id, and write a RuntimeNode if only the ledger knows of it."""
        account_id = reading.holder
        if account_id not in self._holder_of_account:
            node = RuntimeNode(
                self._stage_holder(account_id), reading.kind.decode("ascii", "replace")
            )
            if reading.neighbour > 0:
                node.input = self._stage_holder(reading.neighbour)
            else:
                self.has_unknown_sources = True
                if reading.neighbour < 0:
                    node.output = self._stage_holder(-reading.neighbour)
            self._holder_of_account[account_id] = node.id
            self._journal.define(node)
        return self._holder_of_account[account_id]

    def _define_line(self, ledger: Ledger, account_id: int) -> int:
        """Return a line's id, and write its Line event if it is new."""
        if account_id not in self._holder_of_account:
            path = [frames.describe(file, line, "") for file, line in ledger.path_of(account_id)]
            holder = self._holder_of_account[account_id] = self._journal.new_id()
            self._labels[holder] = f"{_place(path[0])}  {path[0].source}"
            self._paths[account_id] = path
            self._journal.define(Line(holder, path))
        return self._holder_of_account[account_id]

    def _define_reserve(self, reading: Reading) -> int:
        """Return the id of a library's own pool, and write its Reserve event if it is new."""
        account_id = reading.holder
        if account_id not in self._holder_of_account:
            holder = self._holder_of_account[account_id] = self._journal.new_id()
            library = _library_name(reading.reserver)
            self._labels[holder] = f"the pool of {library}"
            self._reserve_accounts.append(account_id)
            self._journal.define(Reserve(holder, UserText(library)))
        return self._holder_of_account[account_id]


def _library_name(address: int) -> str:
    """Return the name of the package, or else of the file, whose code is at this address."""
    path, _ = LoadedLibraries().at(address) or ("a native library", 0)
    return frames.installed_package(path) or os.path.basename(path)


def _innermost(path: list[Frame]) -> tuple[str, int]:
    return path[0].file, path[0].line


def _place(frame: Frame) -> str:
    return f"{os.path.basename(frame.file)}:{frame.line}"


def _line_holding(holder: int, reading: Reading, level: int, peak: int) -> Holding:
    holding = Holding(holder, "host", "measured", level, peak)
    holding.tensor_bytes = reading.tensor_bytes
    holding.framework_bytes = reading.framework_bytes
    holding.coarse = reading.coarse_bytes or None
    holding.kernels = reading.kernels or None
    holding.room = reading.room or None
    holding.detached = reading.detached or None
    return holding


def _stage_holding(node: int, reading: Reading, sees_overhead: bool) -> Holding:
    """Return the Holding of a pipeline's node, with any negative count raised to 0."""
    holding = Holding(node, "host", "measured", max(reading.bytes, 0), max(reading.peak_bytes, 0))
    if reading.peak_together > reading.peak_bytes:
        holding.stage_peak_bytes = reading.peak_together
    holding.overhead = max(reading.overhead, 0) if sees_overhead else None
    holding.iterators = reading.iterators
    holding.peak_iterators = reading.peak_iterators
    holding.iterators_made = reading.iterators_made
    if reading.peak_queued > 0:
        holding.elements = max(reading.queued, 0)
        holding.peak_elements = reading.peak_queued
    if reading.received and reading.received_bytes:
        holding.element_bytes = reading.received_bytes // reading.received
        holding.foreign_share = round(reading.received_foreign_bytes / reading.received_bytes, 2)
    return holding


class ElementCounts:
    """Writes how many elements each stage has taken in, which shows what a `filter` lets through.

    Only the ratios of the counts matter, so they are written together, and ever more rarely.
    """

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._written: dict[str, int] = {}
        self._is_due = False

    def count(self, holder: int, received: int) -> None:
        self._counts[str(holder)] = received
        if received > _FLOW_RISE * self._written.get(str(holder), 0):
            self._is_due = True

    def events(self, _: Sample) -> list[Event]:
        if not self._is_due:
            return []
        self._is_due = False
        self._written = {holder: count for holder, count in self._counts.items() if count}
        return [Flow(self._written)]
