"""Writes and opens a bundle's zip. A zip that is opened is untrusted input."""

import io
import itertools
import json
import re
import stat
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from tfleak.recording.reader import RecordingError, check_line

FORMAT = 1
MANIFEST = "manifest.json"
LARGEST_ZIP = 25_000_000  # GitHub's limit for an attachment
_LARGEST_UNPACKED = 100_000_000
MAX_ENTRIES = 5000
_LONGEST_LINE = 4_000_000
_LARGEST_MANIFEST = 2_000_000
_MAX_COMPRESSION_RATIO = 200  # a recording shrinks about tenfold, and a zip bomb a thousandfold

_STREAM_NAME = re.compile(
    r"(earlier-\d{1,9}/)?(rank-\d{1,9}/)?recording/\w[\w-]{0,80}\.jsonl", re.ASCII
)
_CORRUPT_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    NotImplementedError,
    ValueError,
    OverflowError,
)


class BundleError(Exception):
    """A bundle cannot be opened. The message continues a sentence after the file's name."""


def pack(files: Mapping[str, bytes]) -> bytes:
    """Return a zip of the files.

    If `unpack` would take the result for a zip bomb, the largest files are left uncompressed.
    """
    by_size = sorted(files, key=lambda name: len(files[name]))
    uncompressed: set[str] = set()
    while True:
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for name, data in files.items():
                entry = zipfile.ZipInfo(name)
                entry.external_attr = (stat.S_IFREG | 0o644) << 16
                method = zipfile.ZIP_STORED if name in uncompressed else zipfile.ZIP_DEFLATED
                archive.writestr(entry, data, method)
            if not _looks_like_zip_bomb(archive.infolist()):
                break
        uncompressed.add(by_size.pop())
    return packed.getvalue()


def unpack(path: Path, folder: Path) -> None:
    """Validate a bundle, and extract its manifest and recordings into `folder`.

    Its reports are not trusted, so they are left in the zip and made again from the recordings.
    """
    try:
        if path.stat().st_size > LARGEST_ZIP:
            raise BundleError(f"is too large for a bundle, which is under {LARGEST_ZIP:,} bytes.")
        if not zipfile.is_zipfile(path):
            with path.open("rb") as file:
                starts_like_zip = file.read(2) == b"PK"
            if starts_like_zip:
                raise BundleError("is damaged: the zip is cut short. Ask for it again.")
            raise BundleError("is not a folder or a bundle's zip.")
        with zipfile.ZipFile(path) as archive:
            _extract(archive, folder)
    except _CORRUPT_ZIP_ERRORS as error:
        raise BundleError(f"is damaged: {str(error)[:200]}. Ask for it again.") from error
    except OSError as error:
        raise BundleError(f"cannot be opened: {error.strerror or error}.") from error


def check_unzipped(folder: Path) -> dict[str, Any]:
    """Validate and return the manifest of a bundle that is already unzipped."""
    try:
        with (folder / MANIFEST).open("rb") as file:
            return _read_manifest(file)
    except OSError as error:
        raise BundleError(f"cannot be opened: {error.strerror}.") from error


def _read_manifest(file: IO[bytes]) -> dict[str, Any]:
    """Parse a manifest. Raise BundleError if it is damaged, or of a newer format."""
    try:
        manifest = json.loads(file.read(_LARGEST_MANIFEST))
    except (ValueError, RecursionError) as error:
        raise BundleError(f"is damaged: its {MANIFEST} is not JSON.") from error
    version = manifest.get("format") if isinstance(manifest, dict) else None
    if type(version) is not int or version < 1:
        raise BundleError(f"is damaged, or not a tfleak bundle: its {MANIFEST} gives no format.")
    if version > FORMAT:
        raise BundleError(
            f"is in the newer bundle format {version}, and this tfleak reads formats up to"
            f" {FORMAT}. Upgrade tfleak."
        )
    files = manifest.get("files")
    if not isinstance(files, list) or not all(isinstance(name, str) for name in files):
        raise BundleError(f"is damaged: its {MANIFEST} lists no files.")
    return dict(manifest)


def _check_entries(entries: list[zipfile.ZipInfo]) -> None:
    """Raise BundleError if the entries are too many, too large or unsafe to extract."""
    if len(entries) > MAX_ENTRIES:
        raise BundleError(f"has too many entries for a bundle: {len(entries):,}.")
    # zipfile reads no more than an entry declares, and then fails its checksum.
    declared = sum(entry.file_size for entry in entries)
    if declared > _LARGEST_UNPACKED or _looks_like_zip_bomb(entries):
        raise BundleError(f"is too large for a bundle: it would unpack to {declared:,} bytes.")
    for entry in entries:
        if problem := _unsafe_reason(entry):
            raise BundleError(f"is not safe to open: {entry.filename[:100]!r} {problem}.")


def _extract(archive: zipfile.ZipFile, folder: Path) -> None:
    """Check a zip's entries and its manifest, and only then copy its streams into `folder`."""
    entries = archive.infolist()
    _check_entries(entries)
    names = set(archive.namelist())
    if len(names) < len(entries):
        raise BundleError("is damaged: it has two entries of the same name.")
    if MANIFEST not in names:
        raise BundleError(f"is not a tfleak bundle: it has no {MANIFEST}. Use `tfleak bundle DIR`.")
    with archive.open(MANIFEST) as file:
        manifest = _read_manifest(file)
    if missing := sorted(set(manifest["files"]) - names):
        raise BundleError(f"is damaged: {missing[0][:100]!r} is missing.")
    if broken := archive.testzip():
        raise BundleError(f"is damaged: {broken[:100]!r} fails its checksum. Ask for it again.")
    streams = sorted(filter(_STREAM_NAME.fullmatch, names))
    if all(name.startswith("earlier-") for name in streams):
        raise BundleError("is damaged: it holds no recording.")
    (folder / MANIFEST).write_text(json.dumps(manifest))
    for name in streams:
        _copy_stream(archive, name, folder / name)


def _looks_like_zip_bomb(entries: list[zipfile.ZipInfo]) -> bool:
    compressed = sum(entry.compress_size for entry in entries)
    uncompressed = sum(entry.file_size for entry in entries)
    return uncompressed > max(_LONGEST_LINE, _MAX_COMPRESSION_RATIO * compressed)


def _unsafe_reason(entry: zipfile.ZipInfo) -> str | None:
    """Return why the entry is unsafe to extract, or None if it is safe."""
    parts = re.split(r"[/\\]", entry.filename)
    if not parts[0] or ".." in parts or ":" in parts[0]:
        return "leads out of its folder"
    if stat.S_IFMT(entry.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
        return "is a link or a device"
    if entry.flag_bits & 1:
        return "is encrypted"
    # zipfile does not bound what the other methods expand to.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return "is compressed by another method than deflate"
    return None


def _copy_stream(archive: zipfile.ZipFile, name: str, target: Path) -> None:
    """Extract one stream, and check that each of its lines is a valid event."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with io.BufferedReader(archive.open(name)) as source, target.open("xb") as copy:  # type: ignore[type-var]
        for number in itertools.count(1):
            line = source.readline(_LONGEST_LINE)
            if not line and number > 1:  # an empty stream goes on to fail the check
                break
            try:
                check_line(line, is_first=number == 1)
            except RecordingError as error:
                raise BundleError(f"cannot be read: {name} {error}") from error
            except ValueError as error:
                raise BundleError(f"is damaged: line {number} of {name} {error}.") from error
            copy.write(line)
