"""Finds the lines that had much of the peak, beyond the job's ordinary step and its data.

No cause is known for these, so their findings give only what was measured.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise
from statistics import median_low

from tfleak.analysis import trend
from tfleak.analysis.accounts.account import Account
from tfleak.analysis.arbiter.peaks import LargePeak
from tfleak.analysis.large_peaks.moment import (
    Moment,
    describe_origin,
    keeper_evidence,
    total_bytes,
)
from tfleak.analysis.model.keepers import bytes_from
from tfleak.analysis.model.libraries import without_install_folder
from tfleak.analysis.model.lines import Place, place_of
from tfleak.analysis.model.timeline import Series
from tfleak.analysis.rules.rule import Description
from tfleak.analysis.sections.peaks import role_of
from tfleak.recording.events import Frame, Keeper, Part
from tfleak.report import Kind, Role
from tfleak.report.fixes import Advice
from tfleak.report.words import counted, format_location, size

# Preparing data takes temporaries of up to this many times its size: float64 is 8 times uint8.
_COPIES_WHILE_PREPARING = 10
# Later, a checkpoint or a new split of the data takes up to this many copies of what it handles.
_COPIES_LATER = 4
# A container of these is no part of a graph, even if TensorFlow or Keras allocated it.
_PLAIN_VALUES = ("int", "float", "str", "bytes")
# A job that exits may have let go of its functions' variables by its last sample.
_LAST_SAMPLES = 2
# A line that gained this share of its peak between two samples did not pile it up gradually.
_SUDDEN_SHARE = 0.25
# A line is still rising if its last gain is this share of its average gain.
_LEAST_LAST_GAIN = 0.1


def find(moment: Moment) -> list[LargePeak]:
    """Return a candidate for each line that has a large peak for no known reason."""
    ordinary = _Ordinary(moment)
    candidates = []
    for spike in _spikes(moment, ordinary):
        if moment.is_large(spike.bytes) and spike.bytes > ordinary.copies(spike.step):
            description = _describe(moment, spike, ordinary)
            candidate = moment.candidate(Kind.LARGE_PEAK, description, spike.bytes)
            is_early = spike.step <= _steps_before_the_last_loop(moment)
            candidates.append(replace(candidate, is_before_the_work=is_early))
    return candidates


def _steps_before_the_last_loop(moment: Moment) -> int:
    samples = moment.process.timeline.samples
    return max((samples[phase.indices[0]].steps for phase in moment.process.phases), default=0)


@dataclass(frozen=True)
class _Spike:
    """What one line had at the peak, above what it has while the job works."""

    frame: Frame
    bytes: float
    step: int  # the step by which it was reached
    parts: Sequence[Part] = ()  # largest first. There are none if it is made of small blocks


@dataclass(frozen=True)
class _Ordinary:
    """The memory that a job needs for its steps and its data."""

    moment: Moment

    @cached_property
    def step_bytes(self) -> float:
        """The tensors and large blocks that are live at the height of a typical step."""
        pool = self.moment.space.pool
        if pool:
            levels = [state.peak for state in pool.states]
        else:
            levels = [sample.live_peak or 0 for sample in self.moment.process.timeline.samples]
        return max(map(median_low, self._by_repetition(levels)), default=0)

    def explains(self, part: Part) -> bool:
        """Return whether a part of the peak is the model's, its input's, or a graph."""
        if part.layer or role_of(part) not in (Role.INTERMEDIATES, Role.OTHER):
            return True
        if part.kind != "blocks":
            return self.moment.is_in_a_step
        frame = self.moment.frame_of(part)
        accounts = self.moment.lines_at(place_of(frame)) if frame else []
        lines = [account.line for account in accounts if account.line]
        in_graphs = sum(line.peak * line.framework_share for line in lines)
        return in_graphs >= self.moment.process.policy.cause_share * part.bytes

    def kept_by(self, account: Account) -> float:
        """Return what an account holds while the job works, other than TensorFlow's graphs."""
        shape = account.shape
        level = shape.gained if shape.has_risen else 0  # Growth is for the rules to judge.
        for levels in self._by_repetition(account.bytes):
            sustained = trend.sustained_level(levels, self.moment.process.policy)
            level = max(level, sustained, median_low(levels))
        first = next((index for index, held in enumerate(account.bytes) if held), 0)
        phases = self.moment.process.phases
        is_made_in_a_loop = any(phase.indices[0] <= first <= phase.indices[-1] for phase in phases)
        is_in_time_for_work = first <= self._end_of_training and not self.piles_up(account)
        if is_in_time_for_work and not is_made_in_a_loop:
            # Not all work is in a loop that was seen, so what lasts is taken for its data.
            level = max(level, median_low(account.bytes[first:]))
            if self.moment.run.end != "exited":
                level = max(level, account.bytes[-1])  # the work may be still to come
        return level * (1 - account.line.framework_share) if account.line else level

    def piles_up(self, account: Account) -> bool:
        """Return whether a line gained little by little until a job with no loop had finished.

        The job then had no time left to work on that memory, so it is not the job's data.
        """
        process, run = self.moment.process, self.moment.run
        if process.phases or (run.end, run.exit_code) != ("exited", 0):
            return False
        peak = max(account.bytes)
        fullest = account.bytes.index(peak)
        if not peak or fullest < len(account.bytes) - _LAST_SAMPLES:
            return False
        gains = [later - earlier for earlier, later in pairwise([0, *account.bytes[: fullest + 1]])]
        # A few bytes more on a line whose data is long complete are no sign of piling up.
        is_still_rising = gains[-1] >= _LEAST_LAST_GAIN * peak / len(gains)
        return is_still_rising and max(gains) < _SUDDEN_SHARE * peak

    def copies(self, step: int) -> float:
        """Return the most that copies of the job's data or variables can explain at a step."""
        copies_of_data = _COPIES_LATER if step else _COPIES_WHILE_PREPARING
        variable_roles = (Role.WEIGHTS, Role.OPTIMIZER)
        variables = [part for part in self.moment.recorded.parts if role_of(part) in variable_roles]
        return max(copies_of_data * self._largest_data, _COPIES_LATER * total_bytes(variables))

    @cached_property
    def _largest_data(self) -> float:
        accounts = self.moment.breakdown.accounts
        holders = [account for account in accounts if account.line or account.stage]
        return max(map(self.kept_by, holders), default=0)

    @cached_property
    def _end_of_training(self) -> int:
        """The last sample of the last phase that trains, or else of the whole run."""
        process = self.moment.process
        ends = [phase.indices[-1] for phase in process.phases if phase.trains]
        return max(ends, default=len(process.timeline.samples))

    def _by_repetition(self, series: Series) -> Iterator[Series]:
        """Yield, for each phase, the highest value of a series in each of its repetitions."""
        for phase in self.moment.process.phases:
            points = zip(phase.axes[-1].values, phase.indices, strict=True)
            yield [
                max(series[index] for _, index in repetition)
                for _, repetition in groupby(points, lambda point: point[0])
            ]


def _spikes(moment: Moment, ordinary: _Ordinary) -> list[_Spike]:
    """Return each line's spike, largest first, by whichever measure shows more of it."""
    found = [*_spikes_of_large_blocks(moment, ordinary), *_spikes_in_samples(moment, ordinary)]
    by_place: dict[Place, _Spike] = {}
    for spike in found:
        place = place_of(spike.frame)
        # The ledger's moment says what the memory is, so it is preferred if it is large enough.
        if place not in by_place or not moment.is_large(by_place[place].bytes):
            by_place[place] = spike
    return sorted(by_place.values(), key=lambda spike: -spike.bytes)


def _spikes_of_large_blocks(moment: Moment, ordinary: _Ordinary) -> list[_Spike]:
    """Return the spikes among the tensors and large blocks of the ledger's fullest moment."""
    peak = moment.recorded
    live = total_bytes(peak.parts)
    parts_by_line: dict[int, list[Part]] = defaultdict(list)
    for part in peak.parts:
        if part.frame is not None and moment.frame_of(part):
            parts_by_line[part.frame].append(part)

    spikes = []
    for number, parts in parts_by_line.items():
        frame = peak.frames[number]
        suspects = [part for part in parts if not ordinary.explains(part)]
        suspect_bytes = total_bytes(suspects)
        if not moment.is_large(suspect_bytes):
            continue
        kept = sum(map(ordinary.kept_by, moment.lines_at(place_of(frame))))
        held = min(suspect_bytes, total_bytes(parts) - kept, live - ordinary.step_bytes)
        if not moment.space.pool:
            # An array takes no RAM until it is written, so the kernel must have seen it too.
            held = min(held, moment.peak_bytes - moment.bytes_after_imports - (live - held))
        spikes.append(_Spike(frame, held, peak.step, suspects))
    return spikes


def _spikes_in_samples(moment: Moment, ordinary: _Ordinary) -> list[_Spike]:
    """Return the spikes at the fullest sample, which also has the blocks that are small.

    Tensors are left out, since a sample does not have their roles. So are TensorFlow's graphs.
    """
    in_use = moment.breakdown.in_use[0]
    fullest = in_use.index(max(in_use))
    step = moment.process.timeline.samples[fullest].steps
    spikes = []
    for account in moment.lines:
        line = account.line
        assert line
        held = account.resident[fullest] * (1 - line.tensor_share - line.framework_share)
        in_framework = account.resident[fullest] * line.framework_share
        keeper = moment.main_keeper([account]) if moment.is_large(in_framework) else None
        if keeper and _is_a_librarys_values(keeper):
            held += min(bytes_from(keeper, line), in_framework)
        if moment.is_large(held):
            spikes.append(_Spike(line.frames[0], held - ordinary.kept_by(account), step))
    return spikes


def _is_a_librarys_values(keeper: Keeper) -> bool:
    """Return whether a keeper is a library's own container of numbers or strings."""
    return keeper.reference.scope == "library" and keeper.item_type in _PLAIN_VALUES


def _describe_library_values(moment: Moment, keeper: Keeper, place: Place) -> str:
    """Say how long a library's container is, and where the function that has it allocated."""
    text = f"That is a library's own variable, with {counted(keeper.items or 0, 'item')}."
    for part in moment.recorded.parts:
        frame = moment.frame_of(part)
        if not (frame and place_of(frame) == place and part.largest and part.largest.frames):
            continue
        origin = part.largest.frames[0]
        if origin.function == keeper.reference.owner:
            location = format_location(without_install_folder(origin.file), origin.line)
            block = size(part.largest.bytes)
            return f"{text} `{origin.function}` allocated a block of {block} at {location}."
    return text


def _describe(moment: Moment, spike: _Spike, ordinary: _Ordinary) -> Description:
    evidence = [moment.describe_share(spike.bytes)]
    if spike.parts:
        if ordinary.step_bytes:
            evidence[0] += (
                f" In a typical step, all tensors and arrays take {size(ordinary.step_bytes)}."
            )
        evidence.append(f"At the peak, the line had {moment.list_main_parts(spike.parts)}.")
        evidence += describe_origin(spike.parts[0])
    place = place_of(spike.frame)
    accounts = moment.lines_at(place)
    keeper = moment.main_keeper(accounts)
    if keeper:
        evidence.append(keeper_evidence(keeper))
        if _is_a_librarys_values(keeper):
            evidence[-1] += f" {_describe_library_values(moment, keeper, place)}"
    if accounts and ordinary.piles_up(max(accounts, key=lambda account: account.peak)):
        evidence.append(
            "It was still rising when the job ended, so it may be a leak. No loop was seen: call"
            " `tfleak.step()` once in each pass to have that judged."
        )
    evidence.append("The cause is unknown: tfleak cannot tell what this memory is for.")
    advice = Advice(
        "Check whether this line needs all of that at once. If it does, and the job fits, raise"
        " `--min-retained` to accept it."
    )
    return Description(
        summary=f"one line takes {size(spike.bytes)} at the job's peak",
        evidence=evidence,
        fixes=[advice],
        call=moment.call_at(spike.frame),
        kept_by=keeper.reference.expression if keeper else None,
    )
