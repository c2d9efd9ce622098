"""Runs a recorded job again, once unchanged and once for each change."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tfleak.agent.trials import changes as change_types
from tfleak.agent.trials.changes import Change
from tfleak.analysis import trials
from tfleak.experiments import compare
from tfleak.experiments.rerun import RecordedJob, new_folder, ran_without_failing, rerun
from tfleak.recording.events import Trial, UserText
from tfleak.recording.writer import StreamWriter
from tfleak.report import Finding, Report
from tfleak.report.words import round_down, size
from tfleak.session import changes, folders, reports
from tfleak.session.errors import Misuse
from tfleak.session.run import Options

_MAX_STAGE_CHANGES = 3
# The shares of the suspect's memory that a change must save for each outcome.
_SHARE_TO_CONFIRM = 0.5
_SHARE_TO_HELP = 0.25
_LEAST_SHARE_OF_STEPS = 0.9  # with fewer of the unchanged run's steps, a trial stopped early


@dataclass(frozen=True)
class Plan:
    job: RecordedJob
    options: Options
    changes: list[Change]
    left_out: list[Trial]  # common remedies that will not be tried, with the reasons
    needs_edit: list[Finding]  # findings that no change from outside the job can fix


def plan(folder: Path, chosen: Sequence[Change], max_steps: int | None) -> Plan:
    """Plan the reruns of a recorded job, with the `chosen` changes or else the likely ones."""
    job = RecordedJob.load(folder)
    report = job.report
    if not report.findings and not chosen:
        raise Misuse(f"The run in {folder} has no finding to verify. Name a change with --try.")
    changes.applied_to({}, chosen)  # refuses an allocator that is not installed
    stage_changes = []
    needs_edit = []
    for finding in report.findings:
        change = _stage_change(finding, report)
        if change:
            stage_changes.append(change)
        elif finding.line:
            needs_edit.append(finding)
    left_out: list[Trial] = []
    if chosen:
        to_try = list(chosen)
    else:
        remedies, left_out = _common_remedies(report)
        distinct_changes = list(dict.fromkeys(stage_changes))
        to_try = distinct_changes[:_MAX_STAGE_CHANGES] + remedies

    return Plan(job, job.options(max_steps), to_try, left_out, needs_edit)


def run(plan: Plan) -> Iterator[Trial]:
    """Run the job unchanged and then with each change. Save and yield each trial as it ends."""
    job = plan.job
    runs = new_folder(job.folder, "verify")
    before = rerun(job.command, replace(plan.options, output=runs / "unchanged"))
    if not ran_without_failing(before.report):
        raise Misuse(
            "The job failed with nothing changed, so there is nothing to compare with. "
            f"{before.report.run.ending} Its output is in {before.log}."
        )
    writer = StreamWriter(str(job.folder / folders.RECORDING), "verify")
    try:
        for number, change in enumerate(plan.changes, start=1):
            name = re.sub(r"[^A-Za-z_-]", "", change.name)
            options = replace(plan.options, output=runs / f"{number}-{name}", changes=[change])
            after = rerun(job.command, options)
            trial = judge(change, _target_of(change, job.report), before.report, after.report)
            writer.write(trial)
            yield trial
        writer.write(*plan.left_out)
        yield from plan.left_out
    finally:
        writer.close()
        reports.write_files(job.folder)


def _target_of(change: Change, report: Report) -> Finding | None:
    """Return the finding that a change is aimed at, or None if it is a general remedy."""
    for finding in report.findings:
        if change.file and (finding.stage, finding.line) == (change.name, change.line):
            return finding
    return None


def _stage_change(finding: Finding, report: Report) -> Change | None:
    """Return a change that shrinks or bypasses the finding's stage, if there is one."""
    stage, file, line = finding.stage, finding.file, finding.line
    rows = (r for r in report.stages if (r.name, r.file, r.line) == (stage, file, line))
    row = next(rows, None)
    if not (stage and file and line and row):
        return None
    if stage in change_types.CAN_BE_BYPASSED and stage not in change_types.SIZE_ARGUMENTS:
        return Change(stage, None, file, line)
    if stage not in change_types.SIZE_ARGUMENTS:
        return None
    if stage.endswith("Dataset"):
        return Change(stage, 1 << 18, file, line)
    if stage in ("prefetch", "map", "interleave"):
        return Change(stage, 1, file, line)
    return Change(stage, round_down((row.peak_elements or 160) / 16), file, line)


def _common_remedies(report: Report) -> tuple[list[Change], list[Trial]]:
    """Return the commonly suggested remedies to try, and a trial for each one that is left out."""
    names = [*change_types.CALLS, "arena-max", *change_types.ALLOCATORS]
    if any(finding.verdict == "allocator" for finding in report.findings):
        names.insert(0, "mmap-threshold")
    to_try = []
    left_out = []
    for change in map(change_types.parse, names):
        if change.name in report.remedies:
            left_out.append(_not_tried(change, "The job already applies it."))
        elif change.name in change_types.ALLOCATORS and not changes.find_allocator(change.name):
            left_out.append(_not_tried(change, "It is not installed."))
        else:
            to_try.append(change)
    return to_try, left_out


def _not_tried(change: Change, reason: str) -> Trial:
    description = UserText(change.in_words)
    return Trial(UserText(str(change)), description, trials.NOT_TRIED, UserText(reason))


def judge(change: Change, target: Finding | None, before: Report, after: Report) -> Trial:
    """Return the outcome of a change, given the reports of the reruns without it and with it.

    `target` is the finding of the recorded run that the change is aimed at, if there is one.
    """
    trial = Trial(UserText(str(change)), UserText(change.in_words), trials.NO_EFFECT)
    [attempt] = after.run.changes
    if attempt.error or not ran_without_failing(after):
        trial.outcome = trials.BROKE
        trial.reason = UserText(attempt.error or after.run.ending or "")
    elif not attempt.applied:
        trial.outcome = trials.NOT_TRIED
        if change.file:
            trial.reason = UserText("The job never built that stage.")
        else:
            trial.reason = UserText("It could not be applied to this job.")
    elif after.run.end == "limit" and _made_fewer_steps(before, after):
        trial.outcome = trials.BROKE
        trial.reason = UserText(
            f"It was so slow that the job made only {after.run.steps:,} steps in the time allowed."
        )
    else:
        _judge_saving(trial, target, before, after)
    return trial


def _judge_saving(trial: Trial, target: Finding | None, before: Report, after: Report) -> None:
    """Fill in the figures and the outcome of a trial that ran, from the memory that it saved."""
    # The reruns are shorter than the recorded run, so the bytes at stake come from the first rerun.
    targeted = compare.same_findings(target, before) if target else []
    suspects = targeted or before.findings
    suspect = suspects[0] if suspects else None
    if suspect and suspect.held_bytes:
        at_stake = suspect.held_bytes
    else:
        at_stake = (before.run.peak_host_bytes or 0) // 2

    enough_to_confirm = _SHARE_TO_CONFIRM * at_stake
    enough_to_help = max(_SHARE_TO_HELP * at_stake, min(compare.NOISE_BYTES, enough_to_confirm))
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
    trial.outcome = trials.CONFIRMED if is_confirmed else trials.HELPS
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
    return after.run.steps < _LEAST_SHARE_OF_STEPS * before.run.steps
