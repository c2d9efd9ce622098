"""Runs a recorded job again, with any patches and settings applied and its results recorded."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from tfleak.experiments.rerun import (
    RecordedJob,
    Rerun,
    exited_normally,
    memory_allowance,
    new_folder,
    rerun,
)
from tfleak.patches import diff
from tfleak.patches.candidate import Candidate
from tfleak.patches.program import Program
from tfleak.report.words import MIB
from tfleak.session.run import Options

# In a shortened rerun a holder has had less time to fill, so it is reported from this size.
_MIN_RETAINED_IF_SHORTENED = 16 * MIB


@dataclass(frozen=True)
class Version:
    """The job's source and settings, with some patches applied."""

    program: Program
    variables: Mapping[str, str | None] = field(default_factory=dict)  # None unsets one

    def with_candidate(self, candidate: Candidate) -> "Version":
        variables = {**self.variables, **candidate.variables}
        return Version(self.program.with_texts(candidate.texts), variables)


def rerun_options(job: RecordedJob, max_steps: int | None, limit: int | None) -> Options:
    """Return the options of every rerun. A short job runs to its end, where its results are."""
    options = replace(job.options(max_steps), records_results=True, limit=limit)
    if exited_normally(job.report) and job.is_whole_run(options):
        return replace(options, max_steps=None, max_rounds=None)
    return replace(options, min_retained=min(options.min_retained, _MIN_RETAINED_IF_SHORTENED))


class Runner:
    """Runs versions of one job, each in a numbered folder under DIR/fix-N."""

    def __init__(
        self, job: RecordedJob, original: Program, options: Options, announce: Callable[[str], None]
    ) -> None:
        """`announce` is called with a line of progress before each run."""
        self._job = job
        self._original = original
        self._options = options
        self._announce = announce
        self._numbers = itertools.count(1)
        self._folder = new_folder(job.folder, "fix")

    def run(self, version: Version, description: str) -> Rerun:
        number = next(self._numbers)
        self._announce(f"Run {number}: {description}")
        environment = {**(self._options.environment or {}), **version.variables}
        options = replace(
            self._options,
            output=self._folder / f"run-{number}",
            patched=diff.texts_to_run(self._original, version.program),
            environment={name: value for name, value in environment.items() if value is not None},
            max_memory=memory_allowance(),
        )
        return rerun(self._job.command, options, save_report=False)

    def has_run_all_of(self, version: Version, run: Rerun) -> bool:
        """Return whether a run executed every file and cell that a version has changed."""
        return run.patched_files_run.issuperset(diff.texts_to_run(self._original, version.program))
