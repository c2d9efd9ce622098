"""The corpus's recordings, each a compressed tar file of its streams.

A job of several ranks has one recording for each, named JOB.rank-R, and a merged report named JOB.
"""

import functools
import io
import tarfile
import tempfile
from pathlib import Path

from tfleak.analysis.diagnose import diagnose
from tfleak.recording.reader import read_recording
from tfleak.session import reports

RANK = ".rank-"
FOLDER = Path(__file__).parent / "recordings"
NAMES = sorted(path.name.removesuffix(".tar.xz") for path in FOLDER.glob("*.tar.xz"))
MERGED = sorted({name.partition(RANK)[0] for name in NAMES if RANK in name})
REPORTS = sorted(NAMES + MERGED)


def streams_of(name):
    with tarfile.open(FOLDER / f"{name}.tar.xz") as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def recording_from(streams):
    with tempfile.TemporaryDirectory() as folder:
        for file, data in streams.items():
            Path(folder, file).write_bytes(data)
        return read_recording(folder)


@functools.cache
def load(name):
    return recording_from(streams_of(name))


@functools.cache
def report_of(name):
    if name in MERGED:
        return _merged_report(name)
    return diagnose(load(name))


def _merged_report(job):
    """Lay out the ranks' recordings as `tfleak run` does, and read them as `tfleak report` does."""
    with tempfile.TemporaryDirectory() as folder:
        for name in NAMES:
            if name.startswith(job + RANK):
                recording = Path(folder, name.removeprefix(f"{job}."), "recording")
                recording.mkdir(parents=True)
                for file, data in streams_of(name).items():
                    (recording / file).write_bytes(data)
        return reports.load(Path(folder))


def store(name, streams):
    with tarfile.open(FOLDER / f"{name}.tar.xz", "w:xz", format=tarfile.USTAR_FORMAT) as archive:
        for file, data in streams.items():
            member = tarfile.TarInfo(file)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
