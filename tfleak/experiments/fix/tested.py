"""Saves what a search found in the run's folder, and reads it back for `--write`.

The patch is the user's source, so it is in no stream of the recording and never reaches a bundle.
"""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass

from tfleak.experiments.fix.plan import FixPlan
from tfleak.experiments.fix.search import FixResult
from tfleak.experiments.fix.versions import Version
from tfleak.patches import diff
from tfleak.recording import private_files
from tfleak.recording.writer import StreamWriter
from tfleak.session import folders, reports

PATCH_FILE = "fix.patch"
_TESTED_FILE = "tested-patch.json"  # in the recording's folder, which only its owner can write


@dataclass(frozen=True)
class _Tested:
    """The contents of the file. `request` has the options under which the patch was chosen."""

    request: dict[str, object]
    texts: dict[str, str]
    variables: dict[str, str | None]


def save(plan: FixPlan, result: FixResult, changes: Sequence[diff.FileChange]) -> None:
    """Add the outcome to the recording and its reports, and replace any earlier patch."""
    folder = plan.job.folder
    program = result.version.program
    patch = diff.unified_diff(changes, program.directory)
    tested_file = folder / folders.RECORDING / _TESTED_FILE
    tested_file.unlink(missing_ok=True)
    (folder / PATCH_FILE).unlink(missing_ok=True)

    writer = StreamWriter(str(folder / folders.RECORDING), "fix")
    writer.write(result.outcome)
    writer.close()
    if patch:
        with open(folder / PATCH_FILE, "wb", opener=private_files.opener) as file:
            file.write(patch)
        texts = program.changes_from(plan.program)
        tested = _Tested(dataclasses.asdict(plan.request), texts, dict(result.version.variables))
        with open(tested_file, "w", opener=private_files.opener) as text_file:
            json.dump(dataclasses.asdict(tested), text_file)
    reports.write_files(folder)


def load(plan: FixPlan) -> Version | None:
    """Return the version that an earlier search with the same options has tested, if any."""
    try:
        saved = (plan.job.folder / folders.RECORDING / _TESTED_FILE).read_text()
        tested = _Tested(**json.loads(saved))
    except (OSError, ValueError, TypeError):
        return None
    if tested.request != dataclasses.asdict(plan.request):
        return None
    return Version(plan.program.with_texts(tested.texts), tested.variables)
