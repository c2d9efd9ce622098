"""Tells, at the end of a run, whether `tfleak fix` would have anything to try."""

from enum import Enum, auto

from tfleak.analysis import Analysis
from tfleak.experiments.fix import proposals
from tfleak.patches.loading import SourceChanged, load_program
from tfleak.report.fixes import Advice

# Working out the candidates takes about two milliseconds for each line that it has to parse. For a
# longer program, the user is not kept waiting, and any fix that is an edit counts as a candidate.
_MAX_LINES = 2000


class Prospect(Enum):
    NOTHING = auto()
    UNSAFE_PATCH = auto()
    PATCH = auto()


def prospect_for(analysis: Analysis) -> Prospect:
    launch, findings = analysis.recording.launch, analysis.report.findings
    if launch is None or launch.attached or launch.rank is not None or launch.changes:
        return Prospect.NOTHING  # tfleak cannot start such a job again
    try:
        program = load_program(analysis.recording, launch)
    except SourceChanged:
        return Prospect.NOTHING
    if sum(text.count("\n") for text in program.texts.values()) > _MAX_LINES:
        fixes = [fix for finding in findings for fix in finding.fixes]
        has_edit = any(not isinstance(fix, Advice) for fix in fixes)
        return Prospect.PATCH if has_edit else Prospect.NOTHING

    gathered = proposals.gather(findings, analysis, program)
    candidates = [candidate for one in gathered for candidate in one.candidates]
    if any(candidate.argument for candidate in candidates):
        return Prospect.PATCH
    return Prospect.UNSAFE_PATCH if candidates else Prospect.NOTHING
