"""Tells whether memory is moving, so that a job whose memory is level takes few samples.

Memory is *flat* while it reaches no new high, though it may swing widely below its earlier ones.
It is *still* while it does not even do that.
"""

from __future__ import annotations

from typing import Hashable, NamedTuple

from tfleak.agent.ledger.library import Ledger
from tfleak.agent.sampling.process_memory import anonymous_bytes
from tfleak.recording.events import Sample

_MIN_RISE = 256 << 10  # below this, memory counts as flat
# After this much growth, no sample is skipped. The process's size swings with its buffers, so it
# has more room than the lines have.
_LARGE_PROCESS_GROWTH = 32 << 20
_LARGE_LINE_GROWTH = 16 << 20
# Still memory stays within this much. The smallest leak that is reported is 16 times as large.
_STILL_WITHIN = 1 << 20
# The memory that malloc keeps for reuse swings by tens of MiB in a healthy job. Beyond this much it
# counts as growth, since it may become a finding.
_USUAL_FREE_MEMORY = 64 << 20


def _usual_free_bytes(sample: Sample) -> int:
    return min(sample.heap_free or 0, _USUAL_FREE_MEMORY)


class Flatness:
    """Keeps high-water marks of the process and of its lines, to tell whether memory is flat."""

    def __init__(self, ledger: Ledger | None) -> None:
        self._ledger = ledger
        self._sampled_anonymous = self._sampled_free = 0  # at the last sample
        self._process_peak = self._line_peak = 0
        self._used_peak = 0  # of the process, without the memory that malloc keeps for reuse
        self._used_baseline = self._line_baseline = 0  # the peaks at the end of the warm-up

    def update(self, sample: Sample) -> None:
        self._sampled_anonymous = sample.anonymous or 0
        self._sampled_free = _usual_free_bytes(sample)

    def check(self, is_warming_up: bool) -> bool:
        """Update the marks, and return whether memory has stayed below them.

        After large growth this is never true again, because analysis weighs what follows by its
        number of samples.
        """
        if self._ledger and self._ledger.sees_lines:
            # Growth that the ledger does not see is left to the samples that are taken anyway.
            process, lines = self._sampled_anonymous, self._ledger.line_bytes()
            used = process - self._sampled_free
        else:
            process, lines = anonymous_bytes(), 0
            used = process
        self._used_peak = max(used, self._used_peak)
        has_risen = (
            process >= self._process_peak + _MIN_RISE or lines >= self._line_peak + _MIN_RISE
        )
        if has_risen:
            self._process_peak = max(process, self._process_peak)
            self._line_peak = max(lines, self._line_peak)
        if is_warming_up:
            self._used_baseline = self._used_peak
            self._line_baseline = self._line_peak
            return False
        has_grown = (
            self._used_peak >= self._used_baseline + _LARGE_PROCESS_GROWTH
            or self._line_peak >= self._line_baseline + _LARGE_LINE_GROWTH
        )
        return process > 0 and not (has_risen or has_grown)


class _Levels(NamedTuple):
    """The bytes of a process, as one sample has them."""

    lines: int
    devices: int
    process: int  # without the memory that malloc keeps for reuse
    stages: int


class Stillness:
    """Measures for how long the samples have shown the same thing.

    The lines and the GPUs must stay where they were as that period began, so a slow leak ends it
    too. The process and its stages swing with a pipeline's buffers, and must only reach no new
    high. Without the ledger's lines, memory is never taken to be still.
    """

    def __init__(self) -> None:
        self.seconds = 0.0  # as of the last sample
        self._began = 0.0
        self._reference: _Levels | None = None
        self._first_checked_lines: int | None = None  # in this period
        self._most_anonymous = 0  # in any sample
        self._phase: int | None = None
        self._iterations: Hashable = None
        self._counted_work: Hashable = None

    def update(self, sample: Sample, device_bytes: int) -> None:
        """Take in a new sample, which either prolongs the period or begins another."""
        if sample.line_bytes is None:
            return
        anonymous = sample.anonymous or 0
        self._most_anonymous = max(anonymous, self._most_anonymous)
        process = anonymous - _usual_free_bytes(sample)
        levels = _Levels(sample.line_bytes, device_bytes, process, sample.stage_bytes or 0)
        needs_samples = self._check_loops(sample)
        if needs_samples or not self._is_near_reference(levels):
            self._began = sample.time
            self._first_checked_lines = None
            earlier = self._reference or levels
            self._reference = levels._replace(
                process=max(levels.process, earlier.process),
                stages=max(levels.stages, earlier.stages),
            )
        self.seconds = sample.time - self._began

    def check(self, line_bytes: int) -> bool:
        """Return whether the lines and the process are still now, between two samples.

        `line_bytes` is the ledger's quick total. Unlike a sample's it leaves out malloc's overhead,
        so it is compared only with an earlier one of its kind.
        """
        if self._reference is None:
            return False
        if self._first_checked_lines is None:
            self._first_checked_lines = line_bytes
        return (
            abs(line_bytes - self._first_checked_lines) < _STILL_WITHIN
            and anonymous_bytes() - self._most_anonymous < _STILL_WITHIN
        )

    def _check_loops(self, sample: Sample) -> bool:
        """Return whether the job is in a new loop, or in one that only the samples can count."""
        iterations = (sample.rounds, sample.inner_rounds)
        counted_work = (sample.steps, sample.calls)
        is_uncounted = iterations != self._iterations and counted_work == self._counted_work
        is_new = sample.phase != self._phase
        self._phase, self._iterations, self._counted_work = sample.phase, iterations, counted_work
        return is_new or is_uncounted

    def _is_near_reference(self, levels: _Levels) -> bool:
        reference = self._reference
        return (
            reference is not None
            and abs(levels.lines - reference.lines) < _STILL_WITHIN
            and abs(levels.devices - reference.devices) < _STILL_WITHIN
            and levels.process - reference.process < _STILL_WITHIN
            and levels.stages - reference.stages < _STILL_WITHIN
        )
