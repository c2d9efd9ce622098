"""Writes a bundle's manifest and README, which say what was removed from it."""

import json
from collections.abc import Mapping, Sequence

from tfleak import __version__
from tfleak.bundle.archive import FORMAT, MANIFEST

_ALWAYS_REMOVED = (
    "absolute paths, user and host names, and GPU serial numbers",
    "arguments and strings in source lines, but for harmless ones such as sizes",
    "values given to secret-like names, and names that contain a secret or look like a token",
    "comments, and the text of errors",
    "tensor contents, traced numbers, and dict keys that came from data",
    "the job's output, and every other file in the run's folder",
)
_REMOVED_BY_NO_SOURCE = (
    "source lines, and all arguments",
    "the names of files, functions, variables, classes, modules and labels",
)
_README = """\
This is a tfleak bundle: a recording of a TensorFlow job's memory, with its report.

Read report.html or report.md, or analyse the recording again. TensorFlow is not needed:

    tfleak report BUNDLE.zip
    tfleak compare BUNDLE.zip ANOTHER.zip
    tfleak repro BUNDLE.zip

Removed:
{removed}
{notes}
Made by tfleak {version}, in bundle format {format}.
"""


def removed(no_source: bool) -> list[str]:
    """Return a description of each kind of information that redaction removes."""
    if no_source:
        return [*_ALWAYS_REMOVED, *_REMOVED_BY_NO_SOURCE]
    return list(_ALWAYS_REMOVED)


def with_manifest(
    files: Mapping[str, bytes], no_source: bool, notes: Sequence[str]
) -> dict[str, bytes]:
    """Return a README and a manifest, followed by the given files."""
    readme = _README.format(
        removed="\n".join(f"  - {item}" for item in removed(no_source)),
        notes="".join(f"\n{note}\n" for note in notes),
        version=__version__,
        format=FORMAT,
    )
    manifest = {
        "format": FORMAT,
        "tfleak": __version__,
        "no_source": no_source,
        "removed": removed(no_source),
        "notes": list(notes),
        "files": ["README.txt", *files],
    }
    return {
        "README.txt": readme.encode(),
        MANIFEST: json.dumps(manifest, indent=2).encode() + b"\n",
        **files,
    }
