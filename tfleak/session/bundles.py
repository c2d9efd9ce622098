"""Packs a run's folder into one zip that is safe to share."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tfleak.analysis import Analysis, Diagnosis
from tfleak.bundle import archive, manifest, packing
from tfleak.render.formats import FILES
from tfleak.report import Report
from tfleak.session import folders, reports
from tfleak.session.errors import Misuse

# This is well below the size that tfleak refuses to open, and can be analysed in seconds.
_RECORDING_BUDGET = 48_000_000
_BUDGET_IN_MEMORY = 8 * _RECORDING_BUDGET  # for all ranks, before the packer shrinks them
_LARGEST_REPORT = 8_000_000
_SMALLEST_BUDGET = 1_000_000


@dataclass(frozen=True)
class Bundle:
    """A finished zip, with what to tell the user about its contents."""

    zipped: bytes
    sizes: dict[str, int]  # the size of each file in the zip, by name
    no_source: bool
    notes: list[str]


def make(attempt: Path, no_source: bool, earlier: Sequence[Path] = ()) -> Bundle:
    """Build a redacted bundle of an attempt and the `earlier` ones.

    The recordings are thinned until the zip is small enough.
    """
    no_source = no_source or reports.lacks_source(attempt)
    streams: list[packing.PackedStream] = []
    report = _collect_streams(attempt, "", no_source, streams)
    notes = ["The job was still running."] if report.run.is_running else []
    for number, folder in reversed(list(enumerate(earlier, start=1))):
        try:
            _collect_streams(folder, f"earlier-{number}/", no_source, streams)
        except Misuse:
            notes.append(f"Attempt {number} left no readable recording.")
    if any(stream.run.startswith("earlier-") for stream in streams):
        notes.append(
            "The report is of the latest attempt. For another, unzip the bundle and run"
            " `tfleak report earlier-N`."
        )
    files = _render_reports(report, notes)
    packer, budget = packing.Packer(streams), _RECORDING_BUDGET
    while budget >= _SMALLEST_BUDGET:
        packer.shrink_to(budget, archive.MAX_ENTRIES - len(FILES) - 2)
        all_notes = notes + packer.losses()
        contents = manifest.with_manifest(files | packer.files(), no_source, all_notes)
        zipped = archive.pack(contents)
        if len(zipped) < archive.LARGEST_ZIP and packer.size <= _RECORDING_BUDGET:
            sizes = {name: len(data) for name, data in contents.items()}
            return Bundle(zipped, sizes, no_source, all_notes)
        budget = min(budget, packer.size) // 2
    raise Misuse(f"The recording in {attempt} cannot be made small enough. Share report.html.")


def _render_reports(report: Report, notes: list[str]) -> dict[str, bytes]:
    """Return each report file's contents. Add a note to `notes` for any that is left out."""
    files = {}
    for name, render in FILES.items():
        try:
            text = reports.as_bytes(render(report))
        except Exception as error:  # a recording that breaks a renderer is still worth sending
            notes.append(f"There is no {name}: making it failed with {type(error).__name__}.")
            continue
        if len(text) > _LARGEST_REPORT:
            notes.append(f"There is no {name}, as it is too large. `tfleak report` can make it.")
        else:
            files[name] = text
    return files


def write(bundle: Bundle, output: Path | None, name: str) -> Path:
    """Write the zip to `output`, or to a free file name based on `name`. Never overwrite a file."""
    candidates = [output] if output else _candidate_paths(name)
    for path in candidates:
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


def _collect_streams(
    attempt: Path, prefix: str, no_source: bool, streams: list[packing.PackedStream]
) -> Report:
    """Add an attempt's redacted streams to `streams`, and return its redacted report.

    The streams of ranks that have findings come first.
    """
    redactor = reports.redactor_for([attempt], no_source)
    budget_per_rank = _BUDGET_IN_MEMORY // max(len(folders.ranks_in(attempt)), 1)
    with_findings: list[packing.PackedStream] = []
    without_findings: list[packing.PackedStream] = []

    def analyse_and_pack(run: Path) -> Diagnosis:
        recording = redactor.recording(reports.read(run))
        diagnosis = Analysis(recording).diagnosis
        folder_in_zip = prefix if run == attempt else f"{prefix}{run.name}/"
        pids_with_findings = {finding.pid for finding in diagnosis.report.findings}
        packed = list(packing.encode_streams(folder_in_zip, recording, pids_with_findings))
        packing.thin(packed, budget_per_rank)  # hundreds of whole ranks would not fit in memory
        if pids_with_findings:
            with_findings.extend(packed)
        else:
            without_findings.extend(packed)
        return diagnosis

    report = reports.merge([attempt], analyse_and_pack)
    streams += with_findings + without_findings
    return report


def _candidate_paths(name: str) -> Iterator[Path]:
    yield Path(f"{name}.zip")
    yield from (Path(f"{name}-{number}.zip") for number in itertools.count(2))
