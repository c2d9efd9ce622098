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

_SMALLEST_CHANGE_OF_LINE = 256 << 10
_LARGEST_SHOWN = 5
# A line has done work if it kept this much more than ever before, or had temporaries this large.
# Polling for work takes less.
_LEAST_KEPT, _LEAST_TEMPORARY = 8 << 10, 64 << 10
_SPILLED = {
    OTHER_STAGES: "The job has more stages than the ledger can tell apart. The rest are counted"
    " together, as other stages.",
    OTHER_LINES: "The job allocates on more lines than the ledger can tell apart. The rest are"
    " counted together, as other lines.",
}


class Accounts:
    """With no ledger, it has nothing to report."""

    def __init__(self, journal: Journal, ledger: Ledger | None) -> None:
        self._journal = journal
        self._ledger = ledger
        self._holder_of_account: dict[int, int] = {}
        self._account_of_node: dict[int, int] = {}
        self._leaders: dict[int, int] = {}
        self._labels: dict[int, str] = {}
        self._written: dict[int, Holding] = {}
        self._levels: dict[int, int] = {}
        self._paths: dict[int, list[Frame]] = {}  # of the lines that are written, by account
        self._reserves: list[int] = []  # their accounts
        self._highest: dict[int, int] = {}  # each line's level when it last kept more
        self._working_lines: list[int] = []  # accounts
        self.element_counts = ElementCounts()
        self.forked = False
        self.has_unknown_sources = False  # stages that no named one is known to feed
        self.smallest_change = _SMALLEST_CHANGE_OF_LINE
        self._inherited: dict[int, int] = {}
        self._stage_bytes = self._line_bytes = 0
        self._on_devices: dict[int, dict[int, int]] = {}  # by account, then device: as written
        self.device_names: dict[int, str] = {}

    def open(self, node: int, stage: int, name: bytes) -> bool:
        account = self._ledger.open_holder(name, self._leaders.get(stage)) if self._ledger else None
        if account:
            self._leaders.setdefault(stage, account)
            self._holder_of_account[account] = node
            self._account_of_node[node] = account
        return bool(account)

    def claim(self, node: int, tensors: list[Any]) -> None:
        """A source keeps its data from the start, whether or not an element is ever drawn."""
        account = self._account_of_node.get(node)
        if self._ledger and account:
            for address in filter(None, map(datasets.host_address, tensors)):
                self._ledger.claim(address, account)

    def label(self, node: int, stage: Stage) -> None:
        places = (f" at {_place(frame)}" for frame in stage.call.frames)
        self._labels[node] = stage.call.name + next(places, "")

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
        sample.line_shared, sample.line_detached = shared.mapped or None, shared.detached or None
        readings = ledger.changed_holders()
        self._working_lines = [each.holder for each in readings if self._has_worked(each)]
        changed = list(filter(None, (self._changed(ledger, reading) for reading in readings)))
        self._written.update((holding.holder, holding) for holding in changed)
        for reading in readings:
            if reading.on_devices or reading.holder in self._on_devices:
                changed += self._changed_on_devices(reading)
        if ledger.sees_lines:
            sample.line_bytes, sample.import_bytes = self._line_bytes, self._levels.get(IMPORTS, 0)
        if ledger.hooked:
            sample.stage_bytes, sample.drawn = self._stage_bytes, ledger.elements_drawn()
        return changed

    @property
    def pool_bookkeeping(self) -> int:
        return self._levels.get(POOL_BOOKKEEPING, 0)

    def level(self, account: int) -> int:
        """On the host and on all devices."""
        return self._levels.get(account, 0) + sum(self._on_devices.get(account, {}).values())

    def holder_of(self, account: int) -> int:
        if self._ledger and account > OTHER_LINES:
            return self._line(self._ledger, account)
        return self._id_of(account)

    def working_paths(self) -> list[list[tuple[str, int]]] | None:
        """Return the call paths of the lines that did work between the last two samples.

        Return None if lines are not measured.
        """
        if not (self._ledger and self._ledger.sees_lines):
            return None
        return [self._ledger.path_of(account) for account in self._working_lines]

    def stages_at_work(self) -> list[int]:
        accounts = self._ledger.stages_at_work() if self._ledger else []
        return sorted(set(map(self._id_of, accounts)))

    def line_accounts(self) -> dict[int, int]:
        """The id of each one's Line."""
        return {account: self._holder_of_account[account] for account in self._paths}

    def files_of(self, account: int) -> list[str]:
        return [frame.file for frame in self._paths.get(account, ())]

    def accounts_at(self, places: Container[Hashable]) -> list[int]:
        return [a for a, path in self._paths.items() if (path[0].file, path[0].line) in places]

    def lines_by_place(self) -> dict[Hashable, int]:
        sizes: dict[Hashable, int] = {account: self.level(account) for account in self._reserves}
        for account, path in self._paths.items():
            place = (path[0].file, path[0].line)
            sizes[place] = sizes.get(place, 0) + self.level(account)
        return sizes

    def places_mostly_in_tensorflow(self) -> set[Hashable]:
        """Those whose memory is mostly TensorFlow's own, such as graphs."""
        written = (
            (path, self._written.get(self._holder_of_account[a])) for a, path in self._paths.items()
        )
        return {
            (p[0].file, p[0].line)
            for p, h in written
            if h and 2 * (h.framework_bytes or 0) > h.bytes
        }

    def largest(self) -> list[tuple[int, str]]:
        sizes: dict[str, int] = {}
        for holder, holding in self._written.items():
            label = self._labels.get(holder, "a pipeline stage")
            sizes[label] = sizes.get(label, 0) + holding.bytes - self._inherited.get(holder, 0)
        return heapq.nlargest(
            _LARGEST_SHOWN, ((size, label) for label, size in sizes.items() if size > 0)
        )

    def forget_parent(self) -> None:
        """What a child inherits is its parent's to report."""
        self.forked = True
        self._inherited = {holder: holding.bytes for holder, holding in self._written.items()}

    def _has_worked(self, reading: Reading) -> bool:
        """Return whether this is a line that has allocated much since the last sample."""
        account = reading.holder
        if account <= OTHER_LINES:
            return False
        level = reading.bytes + sum(reading.device_bytes) if reading.on_devices else reading.bytes
        if level - self._highest.get(account, 0) >= _LEAST_KEPT:
            self._highest[account] = level
            return True
        temporaries: int = reading.peak_bytes - self._levels.get(account, 0)
        return temporaries >= _LEAST_TEMPORARY

    def _changed(self, ledger: Ledger, reading: Reading) -> Holding | None:
        account, level = reading.holder, reading.bytes + reading.overhead
        change = level - self._levels.get(account, 0)
        self._levels[account] = level
        if account <= POOL_BOOKKEEPING:
            return None
        written = self._written.get(self._holder_of_account.get(account, 0))
        if account < FIRST_LINE:
            self._stage_bytes += change
        else:
            self._line_bytes += change
        if account in _SPILLED:
            self._journal.note(_SPILLED[account])
            return None
        if account < FIRST_LINE:
            holding = _of_stage(self._stage(reading), reading, ledger.sees_lines)
            self.element_counts.count(holding.holder, reading.received)
            return None if holding == written else holding
        if abs(level - (written.bytes if written else 0)) < self.smallest_change:
            return None
        holder = self._reserve(reading) if reading.reserver else self._line(ledger, account)
        holding = Holding(holder, "host", "measured", level, level)
        holding.tensor_bytes, holding.framework_bytes = (
            reading.tensor_bytes,
            reading.framework_bytes,
        )
        holding.kernels, holding.room = reading.kernels or None, reading.room or None
        holding.detached = reading.detached or None
        return holding

    def _stage(self, reading: Reading) -> int:
        if reading.holder not in self._holder_of_account:
            node = RuntimeNode(self._id_of(reading.holder), reading.kind.decode("ascii", "replace"))
            if reading.neighbour > 0:
                node.input = self._id_of(reading.neighbour)
            elif reading.neighbour < 0:
                node.output = self._id_of(-reading.neighbour)
            self.has_unknown_sources |= reading.neighbour <= 0
            self._holder_of_account[reading.holder] = node.id
            self._journal.define(node)
        return self._holder_of_account[reading.holder]

    def _id_of(self, account: int) -> int:
        """An unnamed stage may be mentioned by its neighbour before it is read itself."""
        return self._holder_of_account.get(account, -account)

    def _line(self, ledger: Ledger, account: int) -> int:
        if account not in self._holder_of_account:
            path = [frames.describe(file, line, "") for file, line in ledger.path_of(account)]
            holder = self._holder_of_account[account] = self._journal.new_id()
            self._labels[holder] = f"{_place(path[0])}  {path[0].source}"
            self._paths[account] = path
            self._journal.define(Line(holder, path))
        return self._holder_of_account[account]

    def _reserve(self, reading: Reading) -> int:
        if reading.holder not in self._holder_of_account:
            holder = self._holder_of_account[reading.holder] = self._journal.new_id()
            library = _library_at(reading.reserver)
            self._labels[holder] = f"the pool of {library}"
            self._reserves.append(reading.holder)
            self._journal.define(Reserve(holder, UserText(library)))
        return self._holder_of_account[reading.holder]

    def _changed_on_devices(self, reading: Reading) -> list[Holding]:
        written = self._on_devices.setdefault(reading.holder, {})
        changed = []
        is_named = reading.holder > POOL_BOOKKEEPING and reading.holder not in _SPILLED
        for device, name in self.device_names.items() if is_named else ():
            size = reading.device_bytes[device - 1]
            if abs(size - written.get(device, 0)) >= _SMALLEST_CHANGE_OF_LINE:
                written[device] = size
                changed.append(
                    Holding(self.holder_of(reading.holder), name, "measured", size, size)
                )
        return changed


def _library_at(address: int) -> str:
    path, _ = LoadedLibraries().at(address) or ("a native library", 0)
    return frames.installed_package(path) or os.path.basename(path)


def _place(frame: Frame) -> str:
    return f"{os.path.basename(frame.file)}:{frame.line}"


def _of_stage(node: int, reading: Reading, sees_overhead: bool) -> Holding:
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


_RISE = 1.2


class ElementCounts:
    """Only their ratios matter, so they are written together, and ever more rarely."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._written: dict[str, int] = {}
        self._is_due = False

    def count(self, holder: int, received: int) -> None:
        self._counts[str(holder)] = received
        self._is_due |= received > _RISE * self._written.get(str(holder), 0)

    def events(self, _: Sample) -> list[Event]:
        if not self._is_due:
            return []
        self._is_due, self._written = False, {k: n for k, n in self._counts.items() if n}
        return [Flow(self._written)]
