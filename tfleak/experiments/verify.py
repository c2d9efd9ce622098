"""Runs a recorded job again, once unchanged and once for each change."""

import itertools
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tfleak.agent.trials import changes as known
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

_LONGEST_RERUN = 120  # seconds, as the recorded run took them
_FEWEST_REPETITIONS = 30
_SHORT_OF_THE_END = 0.8
_MOST_STAGES = 3
_LOG = "output.log"


@dataclass(frozen=True)
class Plan:
    folder: Path
    launch: Launch
    options: Options
    changes: list[Change]
    left_out: list[Trial]
    beyond_reach: list[Finding]  # no change from outside mends these


def plan(folder: Path, chosen: Sequence[Change], max_steps: int | None) -> Plan:
    if folders.ranks_in(folder):
        raise Misuse(
            "A job of several ranks needs its launcher. Start it with `tfleak run --try CHANGE`."
        )
    recording = reports.read(folder)
    launch = _own_launch(folder, recording)
    report = diagnose(recording)
    if recording.is_growing:
        raise Misuse(f"The run in {folder} is still going. Verify it once it has ended.")
    if not report.findings and not chosen:
        raise Misuse(f"The run in {folder} has no finding to verify. Name a change with --try.")
    changes.applied_to({}, chosen)  # refuses an allocator that is not installed
    stages = [_change_for(finding, report) for finding in report.findings]
    left_out: list[Trial] = []
    wanted = list(chosen) or [
        *list(dict.fromkeys(filter(None, stages)))[:_MOST_STAGES],
        *_folk_remedies(report, left_out),
    ]
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    options = Options(
        ledger=launch.ledger,
        min_retained=launch.min_retained_bytes,
        directory=launch.directory,
        environment={**environment, **launch.environment},
        log=_LOG,
    )
    beyond = [f for f, change in zip(report.findings, stages, strict=True) if not change and f.line]
    return Plan(
        folder,
        launch,
        _bounded(options, recording, report.run, max_steps),
        wanted,
        left_out,
        beyond,
    )


def run(plan: Plan) -> Iterator[Trial]:
    """Each outcome is saved as soon as it is known."""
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
            after = _rerun(
                plan, runs / f"{number}-{re.sub(r'[^A-Za-z_-]', '', change.name)}", (change,)
            )
            stage = (change.name, change.line) if change.file else None
            trial = trials.judge(str(change), change.in_words, stage, before, after)
            writer.write(trial)
            yield trial
        writer.write(*plan.left_out)
        yield from plan.left_out
    finally:
        writer.close()
        reports.write_files(plan.folder)


def _own_launch(folder: Path, recording: Recording) -> Launch:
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
    if not shutil.which(os.path.join(launch.directory, program) if os.sep in program else program):
        raise Misuse(f"The job's command, {program}, no longer exists.")
    if launch.command[1:2] == ["-"]:
        raise Misuse("The job's script came from standard input, so it cannot be run again.")
    return launch


def _change_for(finding: Finding, report: Report) -> Change | None:
    stage, file, line = finding.stage, finding.file, finding.line
    rows = (r for r in report.stages if (r.name, r.file, r.line) == (stage, file, line))
    row = next(rows, None)
    if not (stage and file and line and row):
        return None
    if stage in known.CAN_BE_BYPASSED and stage not in known.SIZE_ARGUMENTS:
        return Change(stage, None, file, line)
    if stage not in known.SIZE_ARGUMENTS:
        return None
    if stage.endswith("Dataset"):
        return Change(stage, 1 << 18, file, line)
    if stage in ("prefetch", "map", "interleave"):
        return Change(stage, 1, file, line)
    return Change(stage, round_down((row.peak_elements or 160) / 16), file, line)


def _folk_remedies(report: Report, left_out: list[Trial]) -> Iterator[Change]:
    names = [*known.CALLS, "arena-max", *known.ALLOCATORS]
    if any(finding.verdict == "allocator" for finding in report.findings):
        names.insert(0, "mmap-threshold")
    for change in map(known.parse, names):
        if change.name in report.remedies:
            reason = "The job already applies it."
        elif change.name in known.ALLOCATORS and not changes.find_allocator(change.name):
            reason = "It is not installed."
        else:
            yield change
            continue
        words, why = UserText(change.in_words), UserText(reason)
        left_out.append(Trial(UserText(str(change)), words, trials.NOT_TRIED, why))


def _bounded(options: Options, recording: Recording, run: Run, max_steps: int | None) -> Options:
    """By repetitions and not by time, since a remedy that slows the job would seem to help."""
    samples, start = recording.all(Sample), recording.streams[0].opened.time
    by_steps = any(sample.steps for sample in samples)
    done = [(s.steps if by_steps else s.rounds, s.time - start) for s in samples]
    most, seconds = max((count for count, _ in done), default=0), run.seconds or 0
    if not most:
        return replace(options, max_seconds=min(seconds, _LONGEST_RERUN) + 10)
    in_time = max([_FEWEST_REPETITIONS, *(count for count, at in done if at <= _LONGEST_RERUN)])
    # A run that was killed would be killed again.
    safe = most if run.end in ("exited", "limit") else max(int(most * _SHORT_OF_THE_END), 1)
    limit = max_steps or min(in_time, safe)
    expected = min((at for count, at in done if count >= limit), default=seconds * limit / most)
    options = replace(options, max_seconds=60 + 5 * expected)
    return replace(options, max_steps=limit) if by_steps else replace(options, max_rounds=limit)


def _new_folder(folder: Path) -> Path:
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
