"""Reads a run's folder or a bundle, and makes and saves its report."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tfleak.analysis import Analysis, Diagnosis, report_for_ranks, report_for_run
from tfleak.bundle import archive
from tfleak.bundle.excerpts import with_excerpts
from tfleak.bundle.redaction import Redactor
from tfleak.recording import status_file
from tfleak.recording.events import Ended, Launch, Sample, TreeSample
from tfleak.recording.reader import RecordingError, read_launch, read_recording
from tfleak.recording.snapshot import SharedStream
from tfleak.recording.streams import Recording
from tfleak.recording.writer import now
from tfleak.render.formats import FILES
from tfleak.report import Report
from tfleak.report.notes import describe_write_error
from tfleak.resolve import local_files
from tfleak.resolve.pipeline import resolve
from tfleak.session import folders
from tfleak.session.errors import Misuse
from tfleak.supervisor.supervise import Outcome

MAX_SILENCE_SECONDS = 5  # a job that has written no sample for this long is assumed dead
_MAX_RANKS = 1_000_000
# The analysis raises these when a recording's events contradict each other.
_DAMAGED_RECORDING_ERRORS = (
    ArithmeticError, AssertionError, AttributeError, LookupError, MemoryError, RecursionError,
    StopIteration, TypeError, ValueError,
)  # fmt: skip


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Path]:
    """Yield a run's latest attempt, or a bundle's contents, unpacked until the context exits."""
    if not folders.is_bundle(path):
        yield folders.latest_attempt(path)
        return
    with tempfile.TemporaryDirectory(prefix="tfleak-") as unpacked:
        try:
            if path.is_file():
                archive.unpack(path, Path(unpacked))
            else:
                archive.check_unzipped(path)
        except archive.BundleError as error:
            raise Misuse(f"{path} {error}") from error
        try:
            yield Path(unpacked) if path.is_file() else path
        except _DAMAGED_RECORDING_ERRORS as error:
            raise Misuse(f"{path} seems damaged: analysis failed with {error!r:.200}.") from error


def load(folder: Path) -> Report:
    """Return the unredacted report of one attempt, with all of its ranks."""
    return merge([folder])


def shareable(*attempts: Path, no_source: bool = False) -> Report:
    """Return a report of the redacted recording. Several folders are the ranks of one job."""
    redactor = redactor_for(attempts, no_source)
    return merge(attempts, lambda run: _diagnose_redacted(read(run), redactor))


def _diagnose_redacted(recording: Recording, redactor: Redactor) -> Diagnosis:
    """Diagnose the redacted form of a recording, and add the source around its findings."""
    diagnosis = Analysis(redactor.recording(recording)).diagnosis
    findings = with_excerpts(diagnosis.draft.findings, recording, redactor)
    return replace(diagnosis, draft=replace(diagnosis.draft, findings=findings))


@dataclass(frozen=True)
class RunReports:
    """Everything that is shown, saved or judged when a run has ended."""

    own: Report  # not redacted
    shared: Report  # redacted
    at_gate_limit: Report  # `own`, with a forecast against the size of --fail-over if it needs one
    gap: str | None  # a clause that says what the recording lacks, if anything
    analysis: Analysis | None = None  # behind `own`, unless that merges several ranks


def of_ended_run(
    folder: Path, outcome: Outcome | None = None, gate_limit: int | None = None
) -> RunReports:
    """Return the reports of a run, reading each of its recordings only once.

    `outcome` is how the run ended, if it has just ended. `gate_limit` is the size of --fail-over.
    """
    redactor = redactor_for([folder], no_source=False)
    shared: dict[Path, Diagnosis] = {}
    at_gate_limit: dict[Path, Diagnosis] = {}
    analyses: dict[Path, Analysis] = {}
    gaps = []

    def read_and_diagnose(run: Path) -> Diagnosis:
        """Return a run's own diagnosis, and store the other two and its gap on the way."""
        try:
            recording = read(run, outcome)
        except Misuse as problem:
            gaps.append(str(problem))
            raise
        gap = _gap_in_recording(run, recording, outcome)
        if gap:
            gaps.append(gap)
        analysis = Analysis(recording)
        if run == folder:
            analyses[run] = analysis
        own = analysis.diagnosis
        shared[run] = _diagnose_redacted(recording, redactor)
        at_gate_limit[run] = own
        if gate_limit is not None and own.draft.run.end == "limit" and recording.launch:
            # Whether something that the forecast could not measure matters depends on the room.
            recording.launch.given_limit_bytes = gate_limit
            at_gate_limit[run] = Analysis(recording).diagnosis
        return own

    def merge_from(diagnoses: dict[Path, Diagnosis]) -> Report:
        def look_up(run: Path) -> Diagnosis:
            if run not in diagnoses:
                raise Misuse(f"{run} could not be read.")
            return diagnoses[run]

        return merge([folder], look_up)

    own = merge([folder], read_and_diagnose)
    gap = gaps[0] if gaps else None
    return RunReports(own, merge_from(shared), merge_from(at_gate_limit), gap, analyses.get(folder))


def find_gap(attempt: Path) -> str | None:
    """Return a clause that says what the recording of any rank lacks, or None if all are whole."""
    for run in folders.runs_in(attempt):
        try:
            gap = _gap_in_recording(run, read(run))
        except Misuse as problem:
            return str(problem)
        if gap:
            return gap
    return None


def merge(
    attempts: Sequence[Path],
    analyse_run: Callable[[Path], Diagnosis] = lambda run: Analysis(read(run)).diagnosis,
) -> Report:
    """Diagnose each rank in these folders with `analyse_run`, and return the job's report.

    A run that does not know its rank is numbered by its position.
    """
    if _run_folders(attempts) == [attempts[0]]:
        return report_for_run(analyse_run(attempts[0]))
    diagnoses: dict[int, Diagnosis] = {}
    expected_ranks, problems = None, []
    for run in _run_folders(attempts):
        try:
            diagnosis = analyse_run(run)
        except Misuse as problem:  # a rank that has only just started, or died at once
            problems.append(problem)
            continue
        facts = diagnosis.draft.run
        rank = len(diagnoses) if facts.rank is None else facts.rank
        if rank in diagnoses:
            raise Misuse(
                f"{run} is rank {rank}, like an earlier folder. To set two runs side by side, use"
                " `tfleak compare`."
            )
        diagnoses[rank] = diagnosis
        expected_ranks = facts.ranks or expected_ranks
    if not diagnoses:
        raise problems[0]
    if expected_ranks and expected_ranks >= _MAX_RANKS:
        expected_ranks = None
    return report_for_ranks(diagnoses, expected_ranks)


def read(folder: Path, outcome: Outcome | None = None) -> Recording:
    """Read the recording in a run's folder, and resolve it.

    `outcome` is how the run ended, if it has just ended.
    """
    path = str(folder / folders.RECORDING)
    try:
        recording = read_recording(path)
    except RecordingError as error:
        raise Misuse(str(error)) from error
    if isinstance(recording.streams[0], SharedStream):
        return resolve(recording)
    local_files.look_up_and_save(recording, path)
    resolve(recording)
    if outcome and not recording.last(Ended):  # the supervisor failed to write the event
        first = recording.streams[0]
        first.events.append(outcome.ended)
        first.progress = first.progress._replace(write_error=outcome.write_error)
    # A job can outlive its supervisor, so any process's samples show that it is still running.
    is_recent = now() - _last_sample_time(recording) < MAX_SILENCE_SECONDS
    recording.is_growing = is_recent and not recording.last(Ended)
    return recording


def _last_sample_time(recording: Recording) -> float:
    times = []
    for stream in recording.streams:
        if stream.opened.role != local_files.ROLE:
            latest = stream.last(Sample) or stream.last(TreeSample) or stream.opened
            times.append(latest.time)
    return max(times)


def redactor_for(attempts: Sequence[Path], no_source: bool) -> Redactor:
    """Return a redactor that knows the user, the paths and the secrets of every rank."""
    runs = _run_folders(attempts)
    launches: dict[int | None, Launch] = {}
    for position, run in enumerate(runs):
        launch = read_launch(str(run / folders.RECORDING))
        if not launch:
            continue
        if launch.rank is None and len(runs) > 1:
            launches[position] = launch
        else:
            launches[launch.rank] = launch
    if not no_source:
        return Redactor(launches)
    from tfleak.bundle.anonymiser import Anonymiser  # imported late, as most runs never need it

    return Anonymiser(launches)


def lacks_source(attempt: Path) -> bool:
    """Return whether the attempt comes from a bundle that was made with --no-source."""
    if not folders.is_bundle(attempt):
        return False
    return archive.check_unzipped(attempt).get("no_source") is True


def as_bytes(text: str) -> bytes:
    """Encode text as UTF-8, escaping the lone surrogates that an undecodable file name leaves."""
    return text.encode("utf-8", "backslashreplace")


def save(folder: Path, shared: Report | None = None) -> None:
    """Write the final report files that the folder lacks, from the redacted recording."""
    write_files(folder, [name for name in FILES if not _has_final_file(folder, name)], shared)


def _has_final_file(folder: Path, name: str) -> bool:
    # The marker is made before the file, so it is looked for afterwards.
    return (folder / name).exists() and not folders.interim_marker(folder).exists()


def write_files(folder: Path, names: Collection[str] = FILES, shared: Report | None = None) -> None:
    """Write these report files. If any fails, write the rest and then raise the first OSError."""
    failures = []
    for name in names:
        try:
            shared = shared or shareable(folder)
            write_atomically(folder / name, as_bytes(FILES[name](shared)))
        except OSError as error:
            failures.append(error)
        except Exception as error:
            failures.append(OSError(errno.EIO, f"making {name} failed with {error!r}"))
    if failures:
        raise failures[0]
    if set(names) == set(FILES):
        folders.interim_marker(folder).unlink(missing_ok=True)


def save_for_all_ranks(attempt: Path) -> bool:
    """Write the merged report if every rank has saved its own, and return whether it did.

    Waiting for the others means that one or two ranks do this work, and not each of hundreds.
    """
    if not all(_has_final_file(run, "report.json") for run in folders.ranks_in(attempt).values()):
        return False
    with contextlib.suppress(OSError):
        write_files(attempt)
        return True
    return False


def _run_folders(attempts: Sequence[Path]) -> list[Path]:
    """Return the folders that hold a recording: each attempt's ranks, or else the attempt."""
    runs: list[Path] = []
    for attempt in attempts:
        runs.extend(folders.runs_in(attempt))
    return runs


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file completely or not at all, because `save` would never replace a partial one."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _gap_in_recording(
    folder: Path, recording: Recording, outcome: Outcome | None = None
) -> str | None:
    """Return a clause that says what a run's recording lacks, or None if it lacks nothing.

    A gate may rely only on a complete recording. `folder` is the run's folder. `outcome` is how
    the run ended, if it has just ended.
    """
    if outcome and outcome.left_work_running:
        return "the command has ended, but the job is still running in the background"
    for stream in recording.streams:
        if stream.progress.write_error:
            reason = describe_write_error(stream.progress.write_error)
            return f"the recording stops early, as {reason}"
    if recording.launch is None:
        return "the start of the recording is missing"
    if recording.is_growing:
        return "the job is still running"
    if recording.last(Ended) is None:
        return "the recording has no end"
    if not recording.agents and not recording.launch.attached:
        return "no Python process could be watched"
    if (folder / folders.RECORDING / status_file.START_FAILED).exists():
        return "tfleak's agent failed to start in a Python process, which ran unwatched"
    return None
