"""From a run's folder to one zip that is safe to share."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tfleak.analysis.diagnose import diagnose
from tfleak.bundle import archive, manifest, packing
from tfleak.render.formats import FILES
from tfleak.report import Report
from tfleak.session import folders, reports
from tfleak.session.errors import Misuse

# Well within what may be opened, and little enough to be analysed in seconds.
_RECORDING_BUDGET = 48_000_000
_LARGEST_REPORT = 8_000_000
_SMALLEST_BUDGET = 1_000_000


@dataclass(frozen=True)
class Bundle:
    zipped: bytes
    sizes: dict[str, int]  # of each file in it
    no_source: bool
    notes: list[str]


def make(attempt: Path, no_source: bool, earlier: Sequence[Path] = ()) -> Bundle:
    no_source = no_source or reports.lacks_source(attempt)
    streams: list[packing.Packed] = []
    report = _collect(attempt, "", no_source, streams)
    notes = ["The job was still running."] if report.run.is_running else []
    for number, folder in reversed(list(enumerate(earlier, start=1))):
        try:
            _collect(folder, f"earlier-{number}/", no_source, streams)
        except Misuse:
            notes.append(f"Attempt {number} left no readable recording.")
    if any(stream.run.startswith("earlier-") for stream in streams):
        notes.append(
            "The report is of the latest attempt. For another, unzip the bundle and run"
            " `tfleak report earlier-N`."
        )
    files = {}
    for name, render in FILES.items():
        try:
            text = reports.as_bytes(render(report))
        except Exception as error:  # the recording is worth sending all the more
            notes.append(f"There is no {name}: making it failed with {type(error).__name__}.")
            continue
        if len(text) > _LARGEST_REPORT:
            notes.append(f"There is no {name}, as it is too large. `tfleak report` can make it.")
        else:
            files[name] = text
    packer, budget = packing.Packer(streams), _RECORDING_BUDGET
    while budget >= _SMALLEST_BUDGET:
        packer.shrink_to(budget, archive.MOST_ENTRIES - len(FILES) - 2)
        all_notes = notes + packer.losses()
        everything = manifest.described(files | packer.files(), no_source, all_notes)
        zipped = archive.pack(everything)
        if len(zipped) < archive.LARGEST_ZIP and packer.size <= _RECORDING_BUDGET:
            sizes = {name: len(data) for name, data in everything.items()}
            return Bundle(zipped, sizes, no_source, all_notes)
        budget = min(budget, packer.size) // 2
    raise Misuse(f"The recording in {attempt} cannot be made small enough. Share report.html.")


def write(bundle: Bundle, output: Path | None, name: str) -> Path:
    """With no `output`, a free name is found. Nothing is ever overwritten."""
    for path in [output] if output else _names(name):
        try:
            file = path.open("xb")
        except FileExistsError:
            continue
        except OSError as error:
            raise Misuse(
                f"Cannot write {path}: {error.strerror}. Choose a file with -o."
            ) from error
        try:
            with file:
                file.write(bundle.zipped)
        except OSError as error:
            path.unlink(missing_ok=True)
            raise Misuse(f"Cannot write {path}: {error.strerror}.") from error
        return path
    raise Misuse(f"{output} already exists. Give -o a new name.")


def _collect(attempt: Path, prefix: str, no_source: bool, streams: list[packing.Packed]) -> Report:
    """Adds its streams, those of the ranks with findings first."""
    redactor = reports.redactor_for([attempt], no_source)
    runs: list[tuple[bool, list[packing.Packed]]] = []
    share = 8 * _RECORDING_BUDGET // max(len(folders.ranks_in(attempt)), 1)

    def diagnosed(run: Path) -> Report:
        recording = redactor.recording(reports.read(run))
        report = diagnose(recording)
        inside = prefix if run == attempt else f"{prefix}{run.name}/"
        guilty = {finding.pid for finding in report.findings}
        own = list(packing.streams_of(inside, recording, guilty))
        packing.thin(own, share)  # hundreds of whole ranks would not fit in memory
        runs.append((not guilty, own))
        return report

    report = reports.merge([attempt], diagnosed)
    streams += (stream for _, own in sorted(runs, key=lambda run: run[0]) for stream in own)
    return report


def _names(name: str) -> Iterator[Path]:
    yield Path(f"{name}.zip")
    yield from (Path(f"{name}-{number}.zip") for number in itertools.count(2))
