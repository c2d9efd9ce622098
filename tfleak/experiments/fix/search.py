"""Searches for a set of patches that saves a recorded job's memory.

Each candidate is run on top of those that were accepted before it, so the last accepted run has
tested the combined patch. The findings of that run are the ones to work on next.
"""

import difflib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from tfleak.analysis import Analysis
from tfleak.experiments import compare
from tfleak.experiments.compare import MeasuredSaving
from tfleak.experiments.fix import fitting, proposals, savings, testing
from tfleak.experiments.fix.plan import FixPlan, Request
from tfleak.experiments.fix.proposals import Proposals
from tfleak.experiments.fix.results import Agreement, ResultComparison
from tfleak.experiments.fix.testing import Attempt, Baseline, Tester
from tfleak.experiments.fix.versions import Runner, Version
from tfleak.patches.candidate import Candidate
from tfleak.patches.program import Program
from tfleak.recording.events import PatchOutcome, PatchTrial, UserText
from tfleak.recording.events.kinds import PatchVerdict
from tfleak.report import Finding, Verdict
from tfleak.report.fixes import Site
from tfleak.report.words import format_location

MAX_CANDIDATES = 8  # that are run, since each costs a rerun of the job
# A buffer that cannot make the job fit by itself is lowered only if it can save this share of what
# the job must lose. Otherwise the batch is the better thing to change.
_MIN_SHARE_OF_EXCESS = 0.5


@dataclass(frozen=True)
class FixResult:
    """The patches that a search accepted, and what became of the others."""

    version: Version
    outcome: PatchOutcome
    unfixed: Sequence[Finding]  # those that the job still has with the patches
    needed_bytes: int  # by the whole job with the patches
    fits: bool | None  # under the request's limit, if it has one


def search(plan: FixPlan, announce: Callable[[str], None]) -> FixResult:
    """Try the candidates of a plan. `announce` is called with a line before each rerun."""
    version = Version(plan.program)
    if not plan.needs_reruns:
        return _without_patches(plan, _explain_unfixed(plan, plan.proposals, set(), plan.program))
    runner = Runner(plan.job, plan.program, plan.options, announce)
    unchanged = runner.run(version, "the job unchanged.")
    failure = testing.describe_failure(unchanged)
    if failure:
        summary = "No patch could be tested."
        reason = f"With nothing changed, the job {failure}."
        return _without_patches(plan, [_trial(plan, "no patch", None, summary, reason)])
    return _Search(plan, Tester(runner, Baseline(version, unchanged))).run()


def _without_patches(plan: FixPlan, trials: list[PatchTrial]) -> FixResult:
    report = plan.job.report
    fits = None if plan.request.limit is None else not plan.is_over_limit
    outcome = PatchOutcome(trials)
    return FixResult(Version(plan.program), outcome, report.findings, fitting.need(report), fits)


class _Search:
    """The state of one search: the accepted patches, and the findings that are left."""

    def __init__(self, plan: FixPlan, tester: Tester) -> None:
        self._plan = plan
        self._tester = tester
        # The recorded run is the longest, so the first candidates come from its findings.
        self._open = plan.proposals
        self._tried: set[Hashable] = set()
        self._trials: list[PatchTrial] = []
        self._accepted: list[Finding | None] = []  # the finding that each accepted patch was for
        self._resized: set[Site] = set()

    def run(self) -> FixResult:
        self._try_safe_candidates()
        limit = self._plan.request.limit
        if self._plan.request.unsafe and limit is not None:
            self._make_it_fit(limit)
        elif self._plan.request.unsafe:
            while self._try_next(is_safe=False):
                self._try_safe_candidates()
        return self._result()

    @property
    def _program(self) -> Program:
        return self._tester.current.version.program

    def _try_safe_candidates(self) -> None:
        while self._try_next(is_safe=True):
            pass

    def _try_next(self, *, is_safe: bool, skipped_stages: Sequence[str] = ()) -> bool:
        """Try the untried candidate that should save most. Return False if there is none."""
        choices = []
        for one in self._open:
            for candidate in one.candidates:
                is_new = _identity(candidate, self._program) not in self._tried
                is_wanted = bool(candidate.argument) == is_safe
                if is_new and is_wanted and one.finding.stage not in skipped_stages:
                    choices.append((one.expected_saving(candidate), one.finding, candidate))
        if not choices or len(self._tried) >= MAX_CANDIDATES:
            return False
        _, finding, candidate = max(choices, key=lambda choice: choice[0])
        self._tried.add(_identity(candidate, self._program))
        self._test(candidate, finding)
        return True

    def _test(self, candidate: Candidate, finding: Finding) -> None:
        """Run a candidate, and then accept it or record why it is dropped."""
        tester = self._tester
        attempt = tester.attempt(candidate)
        fault = tester.why_it_failed(attempt) or tester.why_it_does_not_help(attempt, finding)
        if fault is None:
            results = tester.compare_results(attempt)
            if results.agreement is Agreement.SAME or self._needs_unsafe_patches():
                saving = savings.measure(finding, tester.current.run.report, attempt.run.report)
                self._accept(attempt, finding, saving, results)
                return
            fault = f"{results.description} It saves the memory, so --unsafe would offer it."
        self._trials.append(_trial(self._plan, "dropped", finding, candidate.summary, fault))

    def _needs_unsafe_patches(self) -> bool:
        request = self._plan.request
        if request.unsafe and request.limit is not None:
            return not fitting.fits(self._tester.current.run.report, request.limit)
        return request.unsafe

    def _accept(
        self,
        attempt: Attempt,
        finding: Finding | None,
        saving: MeasuredSaving,
        results: ResultComparison,
    ) -> None:
        candidate = attempt.candidate
        if candidate.argument and results.agreement is Agreement.SAME:
            trial = _trial(self._plan, "safe", finding, candidate.summary, candidate.argument)
        else:
            risk = candidate.risk or "The reruns did not show that the results stay the same."
            trial = _trial(self._plan, "unsafe", finding, candidate.summary, risk)
        trial.effect = testing.effect(self._tester.current.run, attempt.run, saving, results)
        self._trials.append(trial)
        self._accepted.append(finding)
        self._tester.accept(attempt, results)
        analysis = attempt.run.analysis
        self._open = proposals.gather(self._findings_that_matter(analysis), analysis, self._program)

    def _findings_that_matter(self, analysis: Analysis) -> list[Finding]:
        """Return a rerun's findings, without those that only its lower threshold lets through."""
        job = self._plan.job
        found = []
        for finding in analysis.report.findings:
            size = max(finding.held_bytes or 0, finding.ceiling_bytes or 0)
            is_large = finding.verdict is Verdict.LEAK or size >= job.launch.min_retained_bytes
            was_recorded = compare.same_findings(finding, job.report) and finding.still_filling
            if is_large or was_recorded:
                found.append(finding)
        return found

    def _make_it_fit(self, limit: int) -> None:
        """Add unsafe patches, the least harmful first, until the job fits or none is left.

        Smaller buffers come first if they are enough. Then come the findings' other patches, and
        last of all a smaller batch.
        """
        lowered: set[str] = set()  # the locations of the buffers that have been tried
        while not fitting.fits(self._tester.current.run.report, limit):
            run = self._tester.current.run
            if fitting.grows_without_end(run.report):  # no size is small enough for that
                if self._try_next(is_safe=False, skipped_stages=fitting.BUFFERS):
                    continue
                return
            excess = fitting.excess(run.report, limit)
            sizes = fitting.buffer_sizes(run, self._program)
            sizes = [size for size in sizes if _describe_size(size) not in lowered]
            are_enough = sum(size.most_saved for size in sizes) >= excess
            if not are_enough:
                if self._try_next(is_safe=False, skipped_stages=fitting.BUFFERS):
                    continue
                sizes = [one for one in sizes if one.most_saved >= _MIN_SHARE_OF_EXCESS * excess]
            if not sizes:
                batch = fitting.batch_size(run, self._program)
                if batch:
                    self._lower(batch, limit)
                return
            lowered.add(_describe_size(sizes[0]))
            self._lower(sizes[0], limit)

    def _lower(self, size: fitting.AdjustableSize, limit: int) -> None:
        """Accept the largest value of a size that fits, or record that none helps."""
        site = size.sites[0]
        finding = None
        for one in self._open:
            if (one.finding.stage, one.finding.line) == (site.name, site.line):
                finding = one.finding
        attempt = fitting.lower(size, self._tester, limit)
        if attempt is None:
            summary = f"Lower the size of {_describe_size(size)}."
            reason = "The job failed with a smaller one, or needed no less memory."
            self._trials.append(_trial(self._plan, "dropped", finding, summary, reason))
            return
        if size.name not in fitting.BUFFERS and not fitting.fits(attempt.run.report, limit):
            reason = "The job does not fit even so."  # and nothing more would be tried after it
            trial = _trial(self._plan, "dropped", finding, attempt.candidate.summary, reason)
            self._trials.append(trial)
            return
        self._resized.update(size.sites)
        saving = _forecast_saving(self._tester.current, attempt)
        self._accept(attempt, finding, saving, self._tester.compare_results(attempt))

    def _result(self) -> FixResult:
        plan, tester = self._plan, self._tester
        # A buffer that was sized to fit the limit is as large as it is on purpose.
        left = [one for one in self._open if not self._was_resized(one.finding)]
        trials = self._trials + _explain_unfixed(plan, left, self._tried, self._program)
        unfixed = [one.finding for one in left]
        outcome = PatchOutcome(trials)
        if self._accepted:
            unseen = self._findings_not_seen_again()
            for finding in unseen:
                reason = "The reruns did not show it. Try a larger --max-steps."
                trials.append(_trial(plan, "no patch", finding, _describe(finding), reason))
            unfixed += unseen
            offered = [trial.effect for trial in trials if trial.effect]
            outcome.combined = offered[0]
            if len(offered) > 1:
                before, after = tester.original.run.report, tester.current.run.report
                saving = savings.measure(self._accepted[0], before, after)
                outcome.combined = tester.effect_of_all(saving)
        report, limit = tester.current.run.report, plan.request.limit
        fits = None if limit is None else fitting.fits(report, limit)
        return FixResult(tester.current.version, outcome, unfixed, fitting.need(report), fits)

    def _was_resized(self, finding: Finding) -> bool:
        return Site(finding.file, finding.line, finding.stage or "") in self._resized

    def _findings_not_seen_again(self) -> list[Finding]:
        """Return the recorded run's findings that no patch was for and that no rerun had."""
        reruns = (self._tester.original.run.report, self._tester.current.run.report)
        unseen = []
        for finding in self._plan.job.report.findings:
            was_seen = any(compare.same_findings(finding, report) for report in reruns)
            if not was_seen and finding not in self._accepted:
                unseen.append(finding)
        return unseen


def _forecast_saving(before: Baseline, after: Attempt) -> MeasuredSaving:
    """Return what the whole job needs without a patch and with it."""
    report = after.run.report
    measure = "forecast peak" if report.run.end == "limit" else "peak"
    return MeasuredSaving(measure, fitting.need(before.run.report), fitting.need(report))


def _explain_unfixed(
    plan: FixPlan, unfixed: Sequence[Proposals], tried: set[Hashable], program: Program
) -> list[PatchTrial]:
    """Return the trials that say why each finding has no patch, unless a dropped one says so."""
    trials = []
    for one in unfixed:
        finding = one.finding
        if not one.candidates:
            obstacle = one.obstacles[0] if one.obstacles else "its remedy is not a mechanical edit"
            # The clause may start with a file's name, which must keep its case.
            reason = f"There is no edit, because {obstacle}."
            trials.append(_trial(plan, "no patch", finding, _describe(finding), reason))
        for candidate in one.candidates:
            if _identity(candidate, program) not in tried:
                reason = _why_not_tried(candidate, plan.request, len(tried))
                trials.append(_trial(plan, "not tried", finding, candidate.summary, reason))
    return trials


def _why_not_tried(candidate: Candidate, request: Request, tried: int) -> str:
    if candidate.risk and not request.unsafe:
        return f"It needs --unsafe. {candidate.risk}"
    if tried >= MAX_CANDIDATES:
        return f"At most {MAX_CANDIDATES} patches are tried at a time."
    return "With --limit, only the least harmful changes that make the job fit are made."


def _trial(
    plan: FixPlan, verdict: PatchVerdict, finding: Finding | None, summary: str, reason: str
) -> PatchTrial:
    """Return a trial that refers to the recorded run's own form of a finding, if it has one."""
    trial = PatchTrial(verdict, UserText(summary), UserText(reason))
    recorded = compare.same_findings(finding, plan.job.report) if finding else []
    if recorded:
        trial.kind, trial.line = recorded[0].kind, recorded[0].line
    return trial


def _identity(candidate: Candidate, program: Program) -> Hashable:
    """Return a value that is the same for one edit, even after other patches have moved it."""
    lines = []
    for path, text in candidate.texts.items():
        changes = difflib.unified_diff(program.texts[path].splitlines(), text.splitlines(), n=0)
        lines += [(path, line) for line in changes if not line.startswith("@@")]
    return tuple(lines), tuple(candidate.variables.items())


def _describe(finding: Finding) -> str:
    where = f" at {format_location(finding.file, finding.line)}" if finding.file else ""
    return f"The finding{where} ({finding.kind})."


def _describe_size(size: fitting.AdjustableSize) -> str:
    return f"`{size.name}` at {size.sites[0].location}"
