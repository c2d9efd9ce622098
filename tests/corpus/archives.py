"""The corpus's recordings, each a compressed tar file of its streams."""

import functools
import io
import tarfile
import tempfile
from pathlib import Path

from tfleak.analysis.diagnose import diagnose
from tfleak.recording.reader import read_recording

FOLDER = Path(__file__).parent / "recordings"
NAMES = sorted(path.name.removesuffix(".tar.xz") for path in FOLDER.glob("*.tar.xz"))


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
    return diagnose(load(name))


def store(name, streams):
    with tarfile.open(FOLDER / f"{name}.tar.xz", "w:xz", format=tarfile.USTAR_FORMAT) as archive:
        for file, data in streams.items():
            member = tarfile.TarInfo(file)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
