"""Runs a recorded job again, once unchanged and once for each change."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tfleak.agent.trials import changes as change_types
from tfleak.agent.trials.changes import Change
from tfleak.experiments import candidates, compare
from tfleak.experiments.candidates import CandidateChange
from tfleak.experiments.rerun import RecordedJob, new_folder, ran_without_failing, rerun
from tfleak.recording.events import Trial, UserText, reruns
from tfleak.recording.writer import StreamWriter
from tfleak.report import Finding, Report
from tfleak.report.words import size
from tfleak.session import changes, folders, reports
from tfleak.session.errors import Misuse
from tfleak.session.run import Options

# The shares of the suspect's memory that a change must save for each outcome.
_SHARE_TO_CONFIRM = 0.5
_SHARE_TO_HELP = 0.25
_MIN_SHARE_OF_STEPS = 0.9  # with fewer of the unchanged run's steps, a trial stopped early


@dataclass(frozen=True)
class VerifyPlan:
    """The reruns that `tfleak verify` will make, and what it cannot try."""

    job: RecordedJob
    options: Options
    candidates: list[CandidateChange]
    left_out: list[Trial]  # common remedies that will not be tried, with the reasons
    needs_edit: list[Finding]  # findings that no change from outside the job can test


def plan(folder: Path, chosen: Sequence[Change], max_steps: int | None) -> VerifyPlan:
    """Plan the reruns of a recorded job, with the `chosen` changes or else the likely ones."""
    job = RecordedJob.load(folder)
    report = job.report
    if not report.findings and not chosen:
        raise Misuse(f"The run in {folder} has no finding to verify. Name a change with --try.")
    changes.applied_to({}, chosen)  # refuses an allocator that is not installed
    options = job.options(max_steps)
    if chosen:
        return VerifyPlan(job, options, candidates.for_chosen_changes(chosen, report), [], [])

    to_try = candidates.for_findings(report)
    recommended = {candidate.change for candidate in to_try}
    left_out = []
    for change in candidates.common_remedies(report):
        if change in recommended:
            continue
        reason = _reason_to_leave_out(change, report)
        if reason:
            left_out.append(_not_tried(change, reason))
        else:
            to_try.append(CandidateChange(change))
    needs_edit = [
        finding
        for finding in report.findings
        if finding.line and not candidates.for_finding(finding, report)
    ]
    return VerifyPlan(job, options, to_try, left_out, needs_edit)


def run(plan: VerifyPlan) -> Iterator[Trial]:
    """Run the job unchanged and then with each change. Save and yield each trial as it ends.

    A change's fallbacks are tried only until one of them, or the change itself, has saved memory.
    """
    job = plan.job
    runs = new_folder(job.folder, "verify")
    before = rerun(job.command, replace(plan.options, output=runs / "unchanged"))
    if not ran_without_failing(before.report):
        raise Misuse(
            "The job failed with nothing changed, so there is nothing to compare with. "
            f"{before.report.run.ending} Its output is in {before.log}."
        )
    writer = StreamWriter(str(job.folder / folders.RECORDING), "verify")
    numbers = itertools.count(1)
    try:
        for first_choice in plan.candidates:
            for candidate in (first_choice, *first_choice.fallbacks):
                change = candidate.change
                name = re.sub(r"[^A-Za-z_-]", "", change.name)
                output = runs / f"{next(numbers)}-{name}"
                after = rerun(job.command, replace(plan.options, output=output, changes=[change]))
                trial = judge(candidate, before.report, after.report)
                writer.write(trial)
                yield trial
                if has_saved_memory(trial):
                    break
        writer.write(*plan.left_out)
        yield from plan.left_out
    finally:
        writer.close()
        reports.write_files(job.folder)


def has_saved_memory(trial: Trial) -> bool:
    return trial.outcome in (reruns.CONFIRMED, reruns.HELPS)


def _reason_to_leave_out(remedy: Change, report: Report) -> str | None:
    if remedy.name in report.remedies:
        return "The job already applies it."
    if remedy.name in change_types.ALLOCATORS and not changes.find_allocator(remedy.name):
        return "It is not installed."
    return None


def _not_tried(change: Change, reason: str) -> Trial:
    description = UserText(change.in_words)
    return Trial(UserText(str(change)), description, reruns.NOT_TRIED, UserText(reason))


def judge(candidate: CandidateChange, before: Report, after: Report) -> Trial:
    """Return the outcome of a change, given the reports of the reruns without it and with it."""
    change = candidate.change
    trial = Trial(
        UserText(str(change)), UserText(change.in_words), reruns.NO_EFFECT, basis=candidate.basis
    )
    [attempt] = after.run.changes
    if attempt.error or not ran_without_failing(after):
        trial.outcome = reruns.BROKE
        trial.reason = UserText(attempt.error or after.run.ending or "")
    elif not attempt.applied:
        trial.outcome = reruns.NOT_TRIED
        if change.file:
            trial.reason = UserText("The job never built that stage.")
        else:
            trial.reason = UserText("It could not be applied to this job.")
    elif after.run.end == "limit" and _made_fewer_steps(before, after):
        trial.outcome = reruns.BROKE
        trial.reason = UserText(
            f"It was so slow that the job made only {after.run.steps:,} steps in the time allowed."
        )
    else:
        _judge_saving(trial, candidate.target, before, after)
    return trial


def _judge_saving(trial: Trial, target: Finding | None, before: Report, after: Report) -> None:
    """Fill in the figures and the outcome of a trial that ran, from the memory that it saved."""
    # The reruns are shorter than the recorded run, so the bytes at stake come from the first rerun.
    targeted = compare.same_findings(target, before) if target else []
    suspects = targeted or before.findings
    suspect = suspects[0] if suspects else None
    if suspect and suspect.held_bytes:
        at_stake = suspect.held_bytes
    else:  # with no finding to go by, assume that half of the job's memory could be saved
        at_stake = (before.run.peak_host_bytes or 0) // 2

    enough_to_confirm = _SHARE_TO_CONFIRM * at_stake
    # A saving must stand out from the noise, unless a smaller one would already confirm the cause.
    above_noise = min(compare.NOISE_BYTES, enough_to_confirm)
    enough_to_help = max(_SHARE_TO_HELP * at_stake, above_noise)
    saving = compare.measure_saving(before, after, enough_to_confirm)
    trial.measure = saving.measure
    trial.before_bytes, trial.after_bytes = saving.before_bytes, saving.after_bytes
    if saving.bytes < enough_to_help:
        return
    # All leaks count here, because a general remedy may only change how a leak is explained.
    leaks_as_much = _leaked_bytes(after) > (1 - _SHARE_TO_HELP) * _leaked_bytes(before)
    if suspect and suspect.verdict == "leak" and leaks_as_much and not targeted:
        trial.reason = UserText("The job is smaller, but leaks as fast.")
        return

    is_confirmed = targeted and saving.bytes >= enough_to_confirm
    trial.outcome = reruns.CONFIRMED if is_confirmed else reruns.HELPS
    leak = next((finding.growth for finding in after.findings if finding.growth), None)
    if leak:
        trial.reason = UserText(f"It still leaks {size(leak.bytes)} per {leak.per}.")
    elif _made_fewer_steps(before, after):
        trial.reason = UserText(
            f"The job ended after {after.run.steps:,} steps, not {before.run.steps:,}."
        )


def _leaked_bytes(report: Report) -> int:
    return sum(finding.held_bytes or 0 for finding in report.findings if finding.verdict == "leak")


def _made_fewer_steps(before: Report, after: Report) -> bool:
    return after.run.steps < _MIN_SHARE_OF_STEPS * before.run.steps
