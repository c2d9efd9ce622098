"""Runs a recorded job again, once unchanged and once for each change."""

import itertools
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tfleak.agent.trials import changes as change_types
from tfleak.agent.trials.changes import Change
from tfleak.analysis import trials
from tfleak.analysis.diagnose import diagnose
from tfleak.recording import origin
from tfleak.recording.events import VARIABLES, Launch, Sample, Trial, UserText
from tfleak.recording.streams import Recording
from tfleak.recording.writer import StreamWriter
from tfleak.report import Finding, Report, Run
from tfleak.report.words import round_down
from tfleak.session import changes, folders, reports
from tfleak.session.commands import Command
from tfleak.session.errors import Misuse
from tfleak.session.run import Options, record_one_of_several

_MAX_RERUN_SECONDS = 120  # at the speed of the recorded run
_MIN_REPETITIONS = 30
_SAFE_SHARE_OF_KILLED_RUN = 0.8
_MAX_STAGE_CHANGES = 3
_LOG = "output.log"


@dataclass(frozen=True)
class Plan:
    folder: Path
    launch: Launch
    options: Options
    changes: list[Change]
    left_out: list[Trial]  # common remedies that will not be tried, with the reasons
    needs_edit: list[Finding]  # findings that no change from outside the job can fix


def plan(folder: Path, chosen: Sequence[Change], max_steps: int | None) -> Plan:
    """Plan the reruns of a recorded job, with the `chosen` changes or else the likely ones."""
    if folders.ranks_in(folder):
        raise Misuse(
            "A job of several ranks needs its launcher. Start it with `tfleak run --try CHANGE`."
        )
    recording = reports.read(folder)
    launch = _trusted_launch(folder, recording)
    report = diagnose(recording)
    if recording.is_growing:
        raise Misuse(f"The run in {folder} is still going. Verify it once it has ended.")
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

    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    options = Options(
        ledger=launch.ledger,
        min_retained=launch.min_retained_bytes,
        directory=launch.directory,
        environment={**environment, **launch.environment},
        log=_LOG,
    )
    options = _with_limits(options, recording, report.run, max_steps)
    return Plan(folder, launch, options, to_try, left_out, needs_edit)


def run(plan: Plan) -> Iterator[Trial]:
    """Run the job unchanged and then with each change. Save and yield each trial as it ends."""
    runs = _new_folder(plan.folder)
    before = _rerun(plan, runs / "unchanged", ())
    if not trials.ran_well(before):
        raise Misuse(
            "The job failed with nothing changed, so there is nothing to compare with. "
            f"{before.run.ending} Its output is in {runs / 'unchanged' / _LOG}."
        )
    writer = StreamWriter(str(plan.folder / folders.RECORDING), "verify")
    try:
        for number, change in enumerate(plan.changes, start=1):
            name = re.sub(r"[^A-Za-z_-]", "", change.name)
            after = _rerun(plan, runs / f"{number}-{name}", (change,))
            stage = (change.name, change.line) if change.file else None
            trial = trials.judge(str(change), change.in_words, stage, before, after)
            writer.write(trial)
            yield trial
        writer.write(*plan.left_out)
        yield from plan.left_out
    finally:
        writer.close()
        reports.write_files(plan.folder)


def _trusted_launch(folder: Path, recording: Recording) -> Launch:
    """Return the recorded launch, or raise Misuse if it is unsafe or impossible to run again."""
    launch = recording.launch
    mark = origin.read(str(folder / folders.RECORDING))
    if launch and (launch.attached or launch.rank is not None):
        raise Misuse(
            f"tfleak cannot start the job in {folder} by itself. Use `tfleak run --try CHANGE`."
        )
    if launch is None or mark is None or launch.origin != mark:
        raise Misuse(
            f"{folder} was not recorded here by you: it is a copy, another user's, or from an older"
            " tfleak. tfleak does not run a command from such a folder. Record the job yourself"
            " with `tfleak run`, or apply one change with `tfleak run --try CHANGE`."
        )
    if launch.changes:
        raise Misuse(f"The run in {folder} was made with --try. Verify a run without it.")
    if not os.path.isdir(launch.directory):
        raise Misuse(f"The job ran in {launch.directory}, which no longer exists.")
    program = launch.command[0]
    program_path = os.path.join(launch.directory, program) if os.sep in program else program
    if not shutil.which(program_path):
        raise Misuse(f"The job's command, {program}, no longer exists.")
    if launch.command[1:2] == ["-"]:
        raise Misuse("The job's script came from standard input, so it cannot be run again.")
    return launch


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


def _with_limits(
    options: Options, recording: Recording, run: Run, max_steps: int | None
) -> Options:
    """Return `options` with limits that keep a rerun short.

    The limit is a number of steps or loop iterations where possible. With a time limit, a remedy
    that only slows the job would seem to help.
    """
    samples = recording.all(Sample)
    start = recording.streams[0].opened.time
    has_steps = any(sample.steps for sample in samples)
    progress = []  # (repetitions done, seconds since the start)
    for sample in samples:
        count = sample.steps if has_steps else sample.rounds
        progress.append((count, sample.time - start))
    total = max((count for count, _ in progress), default=0)
    seconds = run.seconds or 0
    if not total:
        return replace(options, max_seconds=min(seconds, _MAX_RERUN_SECONDS) + 10)

    counts_in_time = [count for count, elapsed in progress if elapsed <= _MAX_RERUN_SECONDS]
    quick_limit = max([_MIN_REPETITIONS, *counts_in_time])
    safe_limit = total
    if run.end not in ("exited", "limit"):  # it was killed, and would be killed again at that point
        safe_limit = max(int(total * _SAFE_SHARE_OF_KILLED_RUN), 1)
    limit = max_steps or min(quick_limit, safe_limit)

    times_at_limit = [elapsed for count, elapsed in progress if count >= limit]
    expected_seconds = min(times_at_limit, default=seconds * limit / total)
    options = replace(options, max_seconds=60 + 5 * expected_seconds)
    if has_steps:
        return replace(options, max_steps=limit)
    return replace(options, max_rounds=limit)


def _new_folder(folder: Path) -> Path:
    """Create the first of verify-1, verify-2 and so on that does not exist in `folder`."""
    for number in itertools.count(1):
        try:
            (folder / f"verify-{number}").mkdir()
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise Misuse(f"Cannot write to {folder}: {error.strerror}.") from error
    return folder / f"verify-{number}"


def _rerun(plan: Plan, output: Path, tried: tuple[Change, ...]) -> Report:
    command = Command(plan.launch.command, output.name)
    folder = record_one_of_several(command, replace(plan.options, output=output, changes=tried))
    report, shared = reports.own_and_shareable([folder])
    reports.save(folder, shared)
    return report
