"""Records the raw facts from which `tfleak.resolve.loops` works out each loop's progress.

A loop that is seen for the first time gets a Loop event, its context, and a table of its frame's
values. After that, a sample records only what has changed in the table.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
from types import FrameType
from typing import Any, Callable, Hashable, NamedTuple, Sequence

from tfleak.agent.journal import Journal
from tfleak.agent.python import bytecode, frames, value_table, variables
from tfleak.agent.python.code_loops import CodeLoop, loops_at
from tfleak.recording.events import Loop, raw
from tfleak.recording.events.kinds import KerasRunKind, LoopKind
from tfleak.recording.events.progress import KERAS_RUNS
from tfleak.recording.events.raw import LoopState

# The attributes and keys that are followed from the variables of Keras's frame.
KERAS_MENTIONS = (
    "params", "steps",
    # `tfleak.source.keras_fit` reads these of each callback.
    "callbacks", "on_train_batch_begin", "on_batch_begin", "on_train_batch_end", "on_batch_end",
    "on_epoch_begin", "on_test_begin", "on_test_end", "on_epoch_end", "on_train_end", "save_freq",
    "histogram_freq", "embeddings_freq", "restore_best_weights", "patience", "start_from_epoch",
)  # fmt: skip
_PROGRESS_BAR_MENTIONS = ("n", "total", "disable", "iterable")  # tqdm's attributes

_MAX_LOOPS = 400
_DEEPEST_LOOP = 4
_DEEPEST_INPUT = 4  # containers inside one another, in Keras's `x`
# These count the entries in all the tables of a process, each about 100 bytes of the recording.
# Callers stop getting tables first, so that a main loop still has one after a long set-up.
_MAX_ENTRIES_FOR_CALLERS, _MAX_ENTRIES = 30_000, 60_000
_TABLE_NUMBER_BITS = 24
_MAX_ITERATORS = 1000
_LONGEST_SEARCH = 2000  # items of a container
_SEARCHED_CONTAINERS = (list, tuple, dict)


class RunningLoop(NamedTuple):
    """One of the user's loops on the stack. Do not keep it, since it refers to a frame."""

    frame: FrameType
    code: CodeLoop


class KerasRun(NamedTuple):
    """A running call of `fit`, `evaluate` or `predict`. Do not keep it either."""

    caller: FrameType  # the user's
    frame: FrameType  # Keras's

    @property
    def kind(self) -> KerasRunKind:
        return KERAS_RUNS[self.frame.f_code.co_name]


class IteratorCounts:
    """Counts the elements that each of the user's calls has drawn from a dataset's iterator."""

    def __init__(self) -> None:
        self._iterators: dict[int, list[int]] = {}  # by id: its Consumer, and its count
        self._latest: dict[Hashable, list[int]] = {}  # by call site

    def started(self, iterator: Any, consumer: int | None) -> None:
        if len(self._iterators) >= _MAX_ITERATORS:
            self._iterators.clear()
        self._iterators[id(iterator)] = [consumer or 0, 0]

    def drawn(self, site: Hashable, iterator_id: int) -> None:
        counted = self._iterators.get(iterator_id)
        if counted and len(self._latest) < _MAX_ITERATORS:
            counted[1] += 1
            self._latest[site] = counted

    def read(self, loop: RunningLoop) -> tuple[int | None, int | None]:
        """Return the Consumer that a `for` last drew from, and the elements before the latest."""
        if loop.code.is_while:
            return None, None
        # FOR_ITER may have a prefix, and before 3.11 the frame may still stand at GET_ITER.
        for offset in (loop.code.head, loop.code.head + 2, loop.code.head - 2):
            counted = self._latest.get((id(loop.frame.f_code), offset))
            if counted:
                consumer, count = counted
                return consumer or None, count - 1
        return None, None


class _Site:
    """A loop or a call of Keras, together with the calls that led to it. Do not keep it."""

    def __init__(self, frame: FrameType, line: int, enclosing: Sequence[RunningLoop]) -> None:
        self.frame, self.line = frame, line
        self.enclosing = enclosing
        # The user's frames above this one, as far as that of the enclosing loop.
        self.callers: list[FrameType] = []
        last = enclosing[-1].frame if enclosing else None
        caller = frame
        while caller is not last and caller.f_back is not None:
            caller = caller.f_back
            if frames.owner(caller) == frames.USER:
                self.callers.append(caller)
        # A function's loop is followed by other work each time that it is called from elsewhere.
        lines = [caller.f_lineno for caller in self.callers]
        self.key = (frame.f_code.co_filename, line, len(enclosing), *lines)


class _Table:
    """A table that has been recorded, and what is needed to read it again."""

    def __init__(self, recorded: raw.FrameValues, mentions: Sequence[str | int]) -> None:
        self.id = recorded.id
        self.watcher = value_table.ChangeReader(recorded.values, preferred=mentions)
        self._values = recorded.values
        self._counters: set[str] | None = None  # the names that `counters_among` looks for
        self._containers: dict[CodeLoop, list[int]] = {}  # the entries that its header mentions

    def counters_among(self, changes: list[raw.ChangedValue], loop: RunningLoop) -> list[Any]:
        """Return the numbers of the attributes that a loop assigns, and of its progress bars."""
        if self._counters is None:
            code = loop.frame.f_code
            stores = bytecode.find(code, ["STORE_ATTR"], loop.code.head, loop.code.end)
            self._counters = {"n", *(bytecode.name_of(code, store) for store in stores)}
        entries = self._values.entries
        return [
            change.value.number
            for change in changes
            if change.value.kind == "int" and entries[change.entry].name in self._counters
        ]

    def positions_of(self, item: Any, loop: RunningLoop) -> list[list[int]]:
        """Return the entry of each container that a `for` may be going through, and its index."""
        if loop.code not in self._containers:
            self._containers[loop.code] = self._containers_in_header(loop)
        positions = []
        for entry in self._containers[loop.code]:
            container = value_table.object_at(loop.frame, self._values, entry)
            if type(container) in _SEARCHED_CONTAINERS:
                members = list(map(id, itertools.islice(container, _LONGEST_SEARCH)))
                if members.count(id(item)) == 1:
                    positions.append([entry, members.index(id(item))])
        return positions

    def _containers_in_header(self, loop: RunningLoop) -> list[int]:
        code, start, head = loop.frame.f_code, loop.code.start, loop.code.head
        names = {str(mention) for mention in value_table.mentions_in(code, start, head)}
        names.update(_PROGRESS_BAR_MENTIONS)
        for instruction in bytecode.between(code, start, head):
            if instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
                names.add(bytecode.name_of(code, instruction))
        return [
            position
            for position, entry in enumerate(self._values.entries)
            if entry.name in names and entry.value.kind in ("list", "tuple", "dict")
        ]


class LoopRecorder:
    """Records each loop when it is first seen, and reads its state at each sample.

    `subject_of` gives the id of the Node that a dataset's tensor belongs to.
    """

    def __init__(self, journal: Journal, subject_of: Callable[[Any], int | None]) -> None:
        self.iterator_counts = IteratorCounts()
        # The attributes that counted at the last reading. They show that a loop is not stalled.
        self.counter_values: list[float | None] = []
        self._journal = journal
        self._subject_of = subject_of
        self._loop_ids: dict[Hashable, int] = {}
        self._tables: dict[Hashable, _Table | None] = {}
        self._entries = 0

    def read(self, loops: Sequence[RunningLoop], keras_run: KerasRun | None) -> list[LoopState]:
        """Return the state of each running loop, outermost first, or none if there are too many."""
        states: list[LoopState] = []
        self.counter_values = []
        followed = loops[:_DEEPEST_LOOP]
        for _, group in itertools.groupby(followed, key=lambda loop: loop.frame):
            self._read_frame(followed[: len(states) + len(list(group))], states)
        if keras_run and len(loops) < _DEEPEST_LOOP:
            self._read_keras_run(keras_run, loops, states)
        return states if all(state.loop for state in states) else []

    def _read_frame(self, loops: Sequence[RunningLoop], states: list[LoopState]) -> None:
        """Add a state for each of the loops that has none yet. They are all in one frame."""
        depths = range(len(states), len(loops))
        frame, outermost = loops[len(states)]
        sites = [_Site(frame, loops[depth].code.first_line, loops[:depth]) for depth in depths]
        # The innermost loop has the newest table, with the objects that were made just for it.
        key = (sites[0].key, loops[-1].code)
        if key not in self._tables:
            offsets = (outermost.start, outermost.end + 2)
            mentions = value_table.mentions_in(frame.f_code, *offsets)
            self._record_table(key, frame, [*mentions, *_PROGRESS_BAR_MENTIONS], offsets)
        table = self._tables.get(key)
        changes = table.watcher.changes(frame) if table else None
        if table and changes:
            self.counter_values += table.counters_among(changes, loops[-1])

        for depth, site in zip(depths, sites):
            loop = loops[depth]
            consumer, drawn = self.iterator_counts.read(loop)
            state = LoopState(0, table.id if table else None, changes, drawn=drawn)
            if loop.code.variable and not loop.code.is_while:
                item = variables.read(frame, loop.code.variable)
                state.item = value_table.describe(item)
                if table and item is not None and not loop.code.counts_by_one:
                    state.positions = table.positions_of(item, loop) or None
            loop_key = (site.key, loop.code.is_while, consumer)
            if self._is_new(loop_key):
                event = self._new_loop(loop_key, "loop", site, consumer)
                context = self._context(event, site, state, states)
                context.is_while, context.last_line = loop.code.is_while, loop.code.last_line
                self._define(event, context)
            state.loop = self._loop_ids.get(loop_key, 0)
            if depth != depths[-1]:
                state.changes = None
            states.append(state)

    def _read_keras_run(
        self, run: KerasRun, loops: Sequence[RunningLoop], states: list[LoopState]
    ) -> None:
        """Add the state of the epochs of a `fit`, and that of the run's batches."""
        site = _Site(run.caller, run.caller.f_lineno, loops)
        has_begun = _has_begun(run)
        # Keras soon replaces the user's list by a CallbackList, which has the number of steps.
        callbacks = value_table.describe(variables.read(run.frame, "callbacks"))
        key = (site.key, run.kind, has_begun, callbacks.kind)
        if key not in self._tables:
            self._record_table(key, run.frame, KERAS_MENTIONS)
        table = self._tables.get(key)
        changes = table.watcher.changes(run.frame) if table else None

        dataset = self._dataset(run, "x")
        levels: list[tuple[LoopKind, int | None]] = [(run.kind, dataset)]
        if run.kind == "fit":
            levels = [("fit", None), ("epoch", dataset)]
        for kind, dataset in levels:
            state = LoopState(0, table.id if table else None, changes)
            loop_key = (site.key, kind, dataset, has_begun)
            if self._is_new(loop_key):
                event = self._new_loop(loop_key, kind, site, dataset)
                if kind == "fit":
                    event.validation = self._dataset(run, "validation_data")
                context = self._context(event, site, state, states)
                context.has_begun = has_begun
                context.first_input = value_table.describe(_first_input(run))
                self._define(event, context)
            state.loop = self._loop_ids.get(loop_key, 0)
            if kind == "fit":
                state.changes = None
            states.append(state)

    def _dataset(self, run: KerasRun, argument: str) -> int | None:
        """Return the id of the Node that was given to Keras as this argument, if one was."""
        given = variables.read(run.frame, argument)
        return self._subject_of(value_table.attribute(given, "_variant_tensor_attr"))

    def _is_new(self, key: Hashable) -> bool:
        return key not in self._loop_ids and len(self._loop_ids) < _MAX_LOOPS

    def _new_loop(self, key: Hashable, kind: LoopKind, site: _Site, dataset: int | None) -> Loop:
        code = site.frame.f_code
        self._loop_ids[key] = self._journal.new_id()
        place = frames.describe(code.co_filename, site.line, code.co_name)
        return Loop(self._loop_ids[key], kind, place, dataset)

    def _context(
        self, event: Loop, site: _Site, state: LoopState, enclosing: list[LoopState]
    ) -> raw.LoopContext:
        """Return the raw fact that says where a new loop is, and what will run after it."""
        callers = [self._caller(site.frame, site.line)]
        callers += [self._caller(frame, frame.f_lineno) for frame in site.callers]
        first_state = dataclasses.replace(state, loop=event.id)
        return raw.LoopContext(first_state, callers, enclosing[-1].loop if enclosing else None)

    def _define(self, event: Loop, context: raw.LoopContext) -> None:
        self._journal.define(event)
        self._journal.define(context)

    def _caller(self, frame: FrameType, line: int) -> raw.Caller:
        """Describe a frame that waits for a loop, with a table for the rest of its code."""
        code = frame.f_code
        key = (code.co_filename, code.co_name, line)
        if key not in self._tables and self._entries < _MAX_ENTRIES_FOR_CALLERS:
            loops = loops_at(frame)
            start = loops[0].start if loops else max(frame.f_lasti, 0)
            self._record_table(key, frame, value_table.mentions_in(code, start))
        table = self._tables.get(key)
        return raw.Caller(frames.refer_to(code.co_filename), line, table.id if table else None)

    def _record_table(
        self,
        key: Hashable,
        frame: FrameType,
        mentions: Sequence[str | int],
        repeated: tuple[int, int] = (0, 0),
    ) -> None:
        """Read a frame's table and write it. `repeated` is as for `value_table.read`."""
        self._tables[key] = None  # if the reading fails, it is not tried again in every sample
        if self._entries >= _MAX_ENTRIES:
            return
        values = value_table.read(frame, mentions, repeated)
        self._entries += len(values.entries)
        # Tables are too large for every forked worker to write again. A worker refers to its
        # parent's, so the id is unique among processes.
        recorded = raw.FrameValues((os.getpid() << _TABLE_NUMBER_BITS) + len(self._tables), values)
        self._journal.write(recorded)
        self._tables[key] = _Table(recorded, mentions)


def _has_begun(run: KerasRun) -> bool:
    """Return False for a `fit` that is still splitting off its validation data, or the like."""
    has_epochs = "epoch" in run.frame.f_code.co_varnames  # before TensorFlow 2.2, it does not
    return not has_epochs or variables.read(run.frame, "epoch") is not None


def _first_input(run: KerasRun) -> Any:
    """Return the run's `x`, or the first thing in it if it is a container of inputs."""
    data = variables.read(run.frame, "x")
    for _ in range(_DEEPEST_INPUT):
        if type(data) in _SEARCHED_CONTAINERS and data:
            data = next(iter(data.values() if type(data) is dict else data))
    return data
