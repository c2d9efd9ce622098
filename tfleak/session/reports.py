"""From a run's folder, or a bundle, to its report."""

import contextlib
import errno
import functools
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from tfleak.analysis.diagnose import diagnose
from tfleak.analysis.sections import nodes, ranks
from tfleak.bundle import archive
from tfleak.bundle.redaction import Redactor
from tfleak.recording import origin
from tfleak.recording.events import Ended, Launch, Sample, TreeSample
from tfleak.recording.reader import RecordingError, read_launch, read_recording
from tfleak.recording.snapshot import SharedStream
from tfleak.recording.streams import Recording
from tfleak.recording.writer import StreamWriter, now
from tfleak.render.formats import FILES
from tfleak.report import Report
from tfleak.session import folders, symbols
from tfleak.session.errors import Misuse
from tfleak.supervisor.supervise import Outcome

_SILENT_FOR = 5  # seconds, before a job is taken for dead
_MOST_RANKS = 1_000_000
# What events that contradict each other lead to.
_NONSENSE = (
    ArithmeticError, AssertionError, AttributeError, LookupError, MemoryError, RecursionError,
    StopIteration, TypeError, ValueError,
)  # fmt: skip


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Path]:
    """The latest attempt in a run's folder, or a bundle unpacked for as long as this lasts."""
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
        except _NONSENSE as error:
            raise Misuse(f"{path} seems damaged: analysis failed with {error!r:.200}.") from error


def load(folder: Path) -> Report:
    """Of one attempt, with all of its ranks. It is not redacted."""
    return merge([folder])


def shareable(*attempts: Path, no_source: bool = False) -> Report:
    """The same, made from the redacted recording. Several folders are the ranks of one job."""
    redactor = redactor_for(attempts, no_source)
    return merge(attempts, lambda run: diagnose(redactor.recording(read(run))))


def own_and_shareable(
    attempts: Sequence[Path], outcome: Outcome | None = None
) -> tuple[Report, Report]:
    """Both, from one reading. `outcome` is that of a run which has just ended."""
    redactor = redactor_for(attempts, no_source=False)

    @functools.cache
    def both(run: Path) -> tuple[Report, Report]:
        recording = read(run, outcome)
        return diagnose(recording), diagnose(redactor.recording(recording))

    return merge(attempts, lambda run: both(run)[0]), merge(attempts, lambda run: both(run)[1])


def merge(
    attempts: Sequence[Path], diagnosed: Callable[[Path], Report] = lambda run: diagnose(read(run))
) -> Report:
    """A run that does not know its rank is numbered by its place."""
    if _runs(attempts) == [attempts[0]]:
        return nodes.together([diagnosed(attempts[0])])[0]
    reports: dict[int, Report] = {}
    expected, problems = None, []
    for run in _runs(attempts):
        try:
            report = diagnosed(run)
        except Misuse as problem:  # a rank that has only just started, or died at once
            problems.append(problem)
            continue
        rank = len(reports) if report.run.rank is None else report.run.rank
        if rank in reports:
            raise Misuse(
                f"{run} is rank {rank}, like an earlier folder. To set two runs side by side, use"
                " `tfleak compare`."
            )
        reports[rank], expected = report, report.run.ranks or expected
    if not reports:
        raise problems[0]
    return ranks.merge(reports, expected if (expected or 0) < _MOST_RANKS else None)


def read(folder: Path, outcome: Outcome | None = None) -> Recording:
    try:
        recording = read_recording(str(folder / folders.RECORDING))
    except RecordingError as error:
        raise Misuse(str(error)) from error
    if isinstance(recording.streams[0], SharedStream):
        return recording
    if outcome and not recording.last(Ended):  # it could not be written
        first = recording.streams[0]
        first.events.append(outcome.ended)
        first.board = first.board._replace(write_error=outcome.write_error)
    _name_functions(recording, str(folder / folders.RECORDING))
    # The job can outlive its supervisor.
    jobs = (stream for stream in recording.streams if stream.opened.role != symbols.ROLE)
    samples = (s.last(Sample) or s.last(TreeSample) or s.opened for s in jobs)
    is_recent = now() - max(sample.time for sample in samples) < _SILENT_FOR
    recording.is_growing = is_recent and not recording.last(Ended)
    return recording


def _name_functions(recording: Recording, folder: str) -> None:
    """The names are saved, since the libraries may be gone when the recording is next read."""
    launch = recording.launch
    is_own = launch and launch.origin and launch.origin == origin.read(folder)
    if is_own and (names := symbols.missing(recording)):
        recording.streams[0].events += names
        writer = StreamWriter(folder, symbols.ROLE)
        writer.write(*names)
        writer.close()


def redactor_for(attempts: Sequence[Path], no_source: bool) -> Redactor:
    runs = _runs(attempts)
    launches: dict[int | None, Launch] = {}
    for place, run in enumerate(runs):
        if launch := read_launch(str(run / folders.RECORDING)):
            launches[place if launch.rank is None and len(runs) > 1 else launch.rank] = launch
    if not no_source:
        return Redactor(launches)
    from tfleak.bundle.placeholders import Anonymiser  # which a plain run need not load

    return Anonymiser(launches)


def lacks_source(attempt: Path) -> bool:
    """Whether it is from a bundle that was made with --no-source."""
    if not folders.is_bundle(attempt):
        return False
    return archive.check_unzipped(attempt).get("no_source") is True


def as_bytes(text: str) -> bytes:
    """A file's name need not be valid Unicode."""
    return text.encode("utf-8", "backslashreplace")


def save(folder: Path, shared: Report | None = None) -> None:
    """Write the report files that the folder does not have yet, from the redacted recording."""
    write_files(folder, [name for name in FILES if not (folder / name).exists()], shared)


def write_files(folder: Path, names: Collection[str] = FILES, shared: Report | None = None) -> None:
    """Each is tried, and then the first failure is raised as an OSError."""
    failures = []
    for name in names:
        try:
            shared = shared or shareable(folder)
            _write_whole(folder / name, as_bytes(FILES[name](shared)))
        except OSError as error:
            failures.append(error)
        except Exception as error:
            failures.append(OSError(errno.EIO, f"making {name} failed with {error!r}"))
    if failures:
        raise failures[0]


def save_for_all_ranks(attempt: Path) -> bool:
    """Once every rank has saved its own. So one or two do the work, and not each of hundreds."""
    if not all((each / "report.json").exists() for each in folders.ranks_in(attempt).values()):
        return False
    with contextlib.suppress(OSError):
        write_files(attempt)
        return True
    return False


def _runs(attempts: Sequence[Path]) -> list[Path]:
    return [run for each in attempts for run in folders.ranks_in(each).values() or [each]]


def _write_whole(path: Path, data: bytes) -> None:
    """Or not at all: a torn file would never be replaced."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
