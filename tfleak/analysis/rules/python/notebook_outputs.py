"""A cell's value that only IPython's `Out` still refers to."""

from functools import partial

from tfleak.analysis.model.keepers import bytes_from
from tfleak.analysis.model.lines import LineUsage
from tfleak.analysis.model.process import Process
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.recording.events import Keeper
from tfleak.report import Kind
from tfleak.report.locations import CELL
from tfleak.report.words import size


@rule(
    Kind.NOTEBOOK_OUTPUT,
    "IPython's `Out` keeps the value of a cell's last line, and nothing else does.",
    "End the cell with something small; `%reset -f out`.",
)
def notebook_output(case: Case) -> Explanation | None:
    line = case.account.line
    if not line or not any(CELL.search(frame.file) for frame in line.frames):
        return None
    held = sum(bytes_from(keeper, line) for keeper in _outputs(case.process))
    if held < case.policy.cause_share * line.bytes[-1] or not held:
        return None
    return Explanation(Strength.FLAW, partial(_describe, line), cause=[()], ends=True, ceiling=held)


def _outputs(process: Process) -> list[Keeper]:
    """Return the keepers in IPython's `Out` that the last survey saw."""
    last_survey = process.heap.surveys[-1][0] if process.heap.surveys else 0
    _, seen = process.heap.seen_since(last_survey)
    return [keeper for keeper in seen if keepers.is_notebook_output(keeper)]


def _describe(line: LineUsage, fault: Fault) -> Words:
    outputs = _outputs(fault.cases[0].process)
    name = outputs[0].reference.expression if len(outputs) == 1 else "Out"
    return Words(
        summary=f"IPython's `{name}` holds {size(fault.held)}",
        evidence=[
            "IPython keeps the value of each cell's last line, in `Out`, `_` and the like, so"
            " `del` does not free it.",
            f"No variable of yours refers to it any more. It is"
            f" {keepers.describe_contents(outputs[0])}.",
        ],
        fix=(
            "Let the cell end with something small, such as the value's shape, or with `;`. To free"
            " what is there already, run `%reset -f out`."
        ),
        call=line.call,
        kept_by=name,
    )
