"""Runs a generated script under tfleak and checks that it has the original job's finding."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tfleak.experiments.compare import same_findings
from tfleak.experiments.repro.plan import Script
from tfleak.experiments.repro.signature import Signature, signature_of
from tfleak.experiments.rerun import Rerun, exited_normally, rerun
from tfleak.report import Finding, Report
from tfleak.report.words import MIB, size
from tfleak.session.commands import Command
from tfleak.session.errors import Misuse
from tfleak.session.run import Options
from tfleak.supervisor.limits import MemoryLimit

MAX_BUDGET = 1024 * MIB
MAX_SECONDS = 240
_MIN_BUDGET = 128 * MIB
_TENSORFLOW_BYTES = 1024 * MIB
_COPIES = 5  # a TF1 constant is also in the array, the graph, the session and its executor
# The factor by which the script's finding may differ from its expected size. A leak gets more
# slack, because what it leaves behind for each byte of data varies more between versions.
_MAX_SIZE_RATIO = {"leak": 2.0, "retained": 1.5}


@dataclass(frozen=True)
class CheckResult:
    """The result of running a generated script."""

    in_common: str | None  # the shared holder or native stack; None if the findings differ
    finding: Finding | None  # the script's finding that is most like the job's
    signature: Signature | None  # the signature of `finding`
    verdict: str
    tensorflow: str | None
    failure: str | None  # why the script did not run to its end


def available_budget() -> int:
    """Return the most bytes that a finding may hold for its script to fit on this machine."""
    free = MemoryLimit().free()
    if free < _memory_for(_MIN_BUDGET):
        raise Misuse(
            f"Only {size(max(free, 0))} of memory is free, and running the script needs"
            f" {size(_memory_for(_MIN_BUDGET))}. To write it without running it, give --no-run."
        )
    return min((free - _TENSORFLOW_BYTES) // _COPIES, MAX_BUDGET)


def _memory_for(budget: int) -> int:
    """Return the memory that a script needs if its finding holds `budget` bytes."""
    return _TENSORFLOW_BYTES + _COPIES * budget


def run(script: Script, python: str, budget: int) -> CheckResult:
    """Record the script with the interpreter `python` and compare its finding with the job's."""
    # Run a copy: Python imports from a script's folder first, and that folder may be untrusted.
    with tempfile.TemporaryDirectory(prefix="tfleak-repro-") as scratch:
        Path(scratch, "repro.py").write_text(script.text, encoding="utf-8")
        options = Options(
            output=Path(scratch, "run"),
            max_seconds=MAX_SECONDS,
            max_memory=_memory_for(budget),
            min_retained=script.min_retained,
            directory=scratch,
            environment={**os.environ, "TMPDIR": scratch},  # so that a kill leaves no files
        )
        result = rerun(Command([python, "repro.py"], "repro"), options, save_report=False)
        _, _, last_output = result.read_output().strip().rpartition("\n")
    return judge(script, result, last_output)


def judge(script: Script, result: Rerun, last_output: str) -> CheckResult:
    """Compare the findings of the script's run with the one that it should reproduce."""
    report = result.report
    candidates = same_findings(script.finding, report, same_program=False)
    closest = min(candidates, key=lambda found: _size_ratio(found, script), default=None)
    failure = _describe_failure(report, last_output)

    finding = closest or next(iter(report.findings), None)
    evidence = result.analysis.evidence_for(finding) if finding else None
    signature = None
    if finding and evidence:
        signature = signature_of(finding, evidence.process)

    in_common = None
    if closest and signature and not failure:
        max_ratio = _MAX_SIZE_RATIO[script.finding.verdict]
        if _size_ratio(closest, script) <= max_ratio:
            in_common = script.signature.in_common(signature)
    tensorflow = report.environment.get("tensorflow")
    return CheckResult(in_common, finding, signature, report.verdict, tensorflow, failure)


def _size_ratio(found: Finding, script: Script) -> float:
    """Return the factor, at least 1, by which a finding differs from the script's expected size."""
    held = max(found.held_bytes or 0, 1)
    ratio = held / (script.expected_bytes or held)
    return max(ratio, 1 / ratio)


def _describe_failure(report: Report, last_output: str) -> str | None:
    """Say how the script ended, or return None if it exited successfully."""
    run = report.run
    if exited_normally(report):
        return None
    if run.end != "limit" and last_output:
        return f"{run.ending} Its last words: {last_output[:300]}"
    return run.ending
