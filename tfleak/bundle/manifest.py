"""What a bundle says about itself, to a program and to the person who receives it."""

import json
from collections.abc import Mapping, Sequence

from tfleak import __version__
from tfleak.bundle.archive import FORMAT, MANIFEST

_ALWAYS = (
    "absolute paths, user and host names, and GPU serial numbers",
    "arguments and strings in source lines, but for harmless ones such as sizes",
    "values given to secret-like names, and names that contain a secret or look like a token",
    "comments, and the text of errors",
    "tensor contents, traced numbers, and dict keys that came from data",
    "the job's output, and every other file in the run's folder",
)
_WITHOUT_SOURCE = (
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
    return [*_ALWAYS, *(_WITHOUT_SOURCE if no_source else ())]


def described(
    files: Mapping[str, bytes], no_source: bool, notes: Sequence[str]
) -> dict[str, bytes]:
    """The same files, after a README and a manifest."""
    readme = _README.format(
        removed="\n".join(f"  - {each}" for each in removed(no_source)),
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
