"""Chooses which finding of a run to reproduce, and writes its script with the matching recipe."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tfleak.analysis import DEFAULT_POLICY, Analysis
from tfleak.experiments.repro import pipelines, recipes
from tfleak.experiments.repro.script import CannotRebuild, Draft, RecordedFinding, full_text
from tfleak.experiments.repro.signature import Signature
from tfleak.recording.events.supervisor import MIN_RETAINED_BYTES
from tfleak.recording.streams import Recording
from tfleak.report import Finding
from tfleak.report.words import size
from tfleak.session import folders, reports

_RECIPES: dict[str, Callable[[RecordedFinding], Draft]] = {
    **dict.fromkeys(pipelines.ONE_STAGE_KINDS, pipelines.one_stage),
    "growing-stage": pipelines.growing_stage,
    "pipeline-rebuilt": pipelines.kept_every_epoch,
    "iterators-kept": pipelines.kept_every_epoch,
    "datasets-kept": pipelines.kept_every_epoch,
    "retracing": recipes.retracing,
    "traced-shapes": recipes.retracing,
    "function-rebuilt": recipes.function_rebuilt,
    "py-function-rebuilt": recipes.py_function_rebuilt,
    "graph-growth": recipes.graph_growth,
    "open-sessions": recipes.open_sessions,
    "open-partial-runs": recipes.open_partial_runs,
    "gradient-registry": recipes.gradient_registry,
    "open-tape": recipes.open_tape,
    "kernel-cache": recipes.kernel_cache,
    "xla-shapes": recipes.xla_shapes,
    "onednn-cache": recipes.onednn_cache,
    "named-resources": recipes.lookup_tables,
    "keras-models": recipes.keras_models,
    "compile-in-loop": recipes.compile_in_loop,
    "keras-call-in-loop": recipes.keras_call_in_loop,
}
_SAME_SIZE_SHARE = 0.1  # a script's size within this share of the job's needs no remark


@dataclass(frozen=True)
class Script:
    """A generated script, and what is needed to check that it reproduces the finding."""

    text: str
    finding: Finding
    signature: Signature
    expected_bytes: int | None  # what its pipeline should hold, if it has one
    resized: str | None  # a sentence on why the script's size differs from the job's
    tensorflow: str | None
    min_retained: int


@dataclass(frozen=True)
class ReproPlan:
    """The script for a run's worst finding that can be rebuilt, if there is one."""

    verdict: str
    script: Script | None
    skipped: list[tuple[Finding, str]]  # findings that cannot be rebuilt, with the reasons


def read_worst_recording(folder: Path) -> Recording:
    """Read a run's recording. If it has several ranks, read the one with the worst finding."""
    ranks = folders.ranks_in(folder)
    if not ranks:
        return reports.read(folder)
    merged = reports.load(folder)
    worst = merged.findings[0].rank if merged.findings else merged.shown_rank
    if worst is None or worst not in ranks:
        worst = min(ranks)
    return reports.read(ranks[worst])


def plan(recording: Recording, budget: int) -> ReproPlan:
    """Write a script for the worst finding that can be rebuilt, within `budget` bytes."""
    analysis = Analysis(recording)
    report = analysis.report
    skipped = []
    for finding in report.findings:
        evidence = analysis.evidence_for(finding)
        if finding.kind not in _RECIPES or evidence is None:
            skipped.append((finding, _reason_for_no_recipe(finding)))
            continue
        try:
            script = _write_script(RecordedFinding(finding, evidence, budget))
        except CannotRebuild as reason:
            skipped.append((finding, str(reason)))
        else:
            return ReproPlan(report.verdict, script, skipped)
    return ReproPlan(report.verdict, None, skipped)


def _write_script(recorded: RecordedFinding) -> Script:
    """Run the recipe for a finding, and say how the script's size differs from the job's."""
    if not (recorded.signature.holders or recorded.signature.functions):
        raise CannotRebuild(
            "the recording has neither its holder nor its native stack to check a script against"
        )
    draft = _RECIPES[recorded.finding.kind](recorded)
    expected, resized = draft.expected_bytes, None
    min_retained = min(recorded.process.policy.least_retained, MIN_RETAINED_BYTES)
    if expected is None:
        resized = "It has the cause alone, which leaks at its own size and not at the job's."
        min_retained = min(min_retained, DEFAULT_POLICY.least_leak)
    elif expected < (1 - _SAME_SIZE_SHARE) * recorded.held:
        resized = f"It is scaled down to about {size(expected)}, to be small and quick."
    elif expected > (1 + _SAME_SIZE_SHARE) * recorded.held:
        resized = f"It goes further than the job did, to about {size(expected)}."
    return Script(
        full_text(draft, recorded, resized),
        recorded.finding,
        recorded.signature,
        expected,
        resized,
        "{}.{}".format(*recorded.version) if recorded.version else None,
        max(round(min_retained), 1),
    )


def _reason_for_no_recipe(finding: Finding) -> str:
    if finding.verdict == "allocator":
        return "it depends on the order of all the job's allocations, which is not recorded"
    if finding.kept_by:
        return "the job's own Python code keeps the memory, and the script has none of that code"
    if finding.native_stack:
        return "its cause is not known. The report has its native stack, which a maintainer can use"
    return "it depends on the job's own code or data, which a recording does not have"
