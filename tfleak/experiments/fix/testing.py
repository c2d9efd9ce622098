"""Tests one candidate on top of the patches that have been accepted so far."""

from dataclasses import dataclass

from tfleak.experiments.compare import MeasuredSaving
from tfleak.experiments.fix import savings
from tfleak.experiments.fix.results import Agreement, ResultComparison, compare_results
from tfleak.experiments.fix.step_time import step_time_ratio
from tfleak.experiments.fix.versions import Runner, Version
from tfleak.experiments.rerun import Rerun, ran_without_failing
from tfleak.patches.candidate import Candidate
from tfleak.recording.events import Ended, PatchEffect, UserText
from tfleak.report import Finding
from tfleak.report.words import size

# A patch slows the steps badly if even the low end of its ratio's interval is above this.
_MAX_STEP_TIME_RATIO = 1.5


@dataclass
class Baseline:
    """A version of the job and its run, with which patched runs are compared."""

    version: Version
    run: Rerun
    repeat: Rerun | None = None  # a second run, which is made only if a comparison needs it


@dataclass(frozen=True)
class Attempt:
    """A candidate that has been run."""

    candidate: Candidate
    version: Version
    run: Rerun


class Tester:
    """Keeps the version that has all the accepted patches, and compares candidates with it."""

    def __init__(self, runner: Runner, original: Baseline) -> None:
        self._runner = runner
        self.original = original
        self.current = original
        # The earliest version that has the same results as the current one. It is the original
        # until an unsafe patch changes them.
        self._reference = original

    def attempt(self, candidate: Candidate) -> Attempt:
        version = self.current.version.with_candidate(candidate)
        return Attempt(candidate, version, self._runner.run(version, candidate.summary))

    def accept(self, attempt: Attempt, results: ResultComparison) -> None:
        self.current = Baseline(attempt.version, attempt.run)
        if results.agreement is not Agreement.SAME:
            self._reference = self.current

    def why_it_failed(self, attempt: Attempt) -> str | None:
        """Return a sentence on why an attempt's run shows nothing about its patch, or None."""
        failure = describe_failure(attempt.run)
        if failure:
            return f"With it, the job {failure}."
        if not self._runner.has_run_all_of(attempt.version, attempt.run):
            return "The rerun did not execute the changed code."
        ran_out_of_time = _limit_reached(attempt.run) == "seconds"
        if ran_out_of_time and _limit_reached(self.current.run) != "seconds":
            return "With it, the job was too slow to finish the rerun."
        return None

    def why_it_does_not_help(self, attempt: Attempt, finding: Finding) -> str | None:
        """Return a sentence on why a patch that ran is not worth having, or None."""
        before, after = self.current.run.report, attempt.run.report
        if not savings.saves_enough(finding, before, after):
            saving = savings.measure(finding, before, after)
            figures = f"{size(saving.before_bytes)} -> {size(saving.after_bytes)}"
            return f"It saved too little ({saving.measure} {figures})."
        slowdown = self._slowdown(attempt)
        if slowdown:
            return f"It made each step take {slowdown:.1f} times as long."
        return None

    def compare_results(self, attempt: Attempt) -> ResultComparison:
        return self._compare(self._reference, attempt.run)

    def effect_of_all(self, saving: MeasuredSaving) -> PatchEffect:
        """Return the effect of all the accepted patches together."""
        results = self._compare(self.original, self.current.run)
        return effect(self.original.run, self.current.run, saving, results)

    def _compare(self, baseline: Baseline, run: Rerun) -> ResultComparison:
        """Compare results. If they differ, check that the baseline agrees with itself."""
        results = compare_results(baseline.run, run, baseline.repeat)
        if results.agreement is Agreement.DIFFERENT and baseline.repeat is None:
            description = "the results differ, so once more without that patch."
            baseline.repeat = self._runner.run(baseline.version, description)
            results = compare_results(baseline.run, run, baseline.repeat)
        return results

    def _slowdown(self, attempt: Attempt) -> float | None:
        """Return the factor by which a patch slows the steps, if it does so badly.

        Other work on the machine can slow one run as much, so a second pair must show it too.
        """
        first = step_time_ratio(self.current.run, attempt.run)
        if first is None or first.low <= _MAX_STEP_TIME_RATIO:
            return None
        plain = self._runner.run(self.current.version, "that was slow, so again without it,")
        second = step_time_ratio(plain, self._runner.run(attempt.version, "and again with it."))
        if second is None or second.low <= _MAX_STEP_TIME_RATIO:
            return None
        return min(first.ratio, second.ratio)


def describe_failure(run: Rerun) -> str | None:
    """Return how a rerun failed, as the rest of a sentence about the job, or None if it did not."""
    if _limit_reached(run) == "memory" or run.report.run.end == "oom-killed":
        return "ran out of memory"
    if not ran_without_failing(run.report):
        return f"failed. Its output is in {run.log}"
    return None


def effect(
    before: Rerun, after: Rerun, saving: MeasuredSaving, results: ResultComparison
) -> PatchEffect:
    """Return the figures that a report shows for a patch."""
    measured = PatchEffect(
        saving.measure, saving.before_bytes, saving.after_bytes, results.description
    )
    rates = savings.growth_rates(before.report, after.report)
    if rates:
        unit, measured.growth_before, measured.growth_after = rates
        measured.growth_unit = UserText(unit)
    time = step_time_ratio(before, after)
    if time:
        measured.step_time_ratio = round(time.ratio, 3)
        measured.step_time_low = round(time.low, 3)
        measured.step_time_high = round(time.high, 3)
    return measured


def _limit_reached(run: Rerun) -> str | None:
    ended = run.recording.last(Ended)
    return ended.limit if ended else None
