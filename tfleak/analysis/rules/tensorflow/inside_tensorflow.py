"""Growth in TensorFlow's own code, with no fault in the script to account for it."""

from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.lines import LineUsage
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.analysis.rules.tensorflow._caches import has_any
from tfleak.analysis.rules.unexplained import hints
from tfleak.recording.events import Keeper
from tfleak.report import Kind

_MAY_LEAK = (
    "trace", "graph-op", "model", "compile", "table", "saved-model", "session", "py_function",
)  # fmt: skip


@rule(
    Kind.INSIDE_TENSORFLOW,
    "TensorFlow's own code grows. No other cause applies, and a search of the whole heap found"
    " no keeper of yours.",
    "Upgrade, or file the report upstream.",
)
def inside_tensorflow(case: Case) -> Explanation | None:
    heap, line = case.process.heap, case.account.line
    if not (line and case.shape.growth) or not all(each.complete for _, each in heap.surveys[-1:]):
        return None
    if any(
        kept.earlier and kept.keeper.link == "library" for kept in keepers.opaque_collections(case)
    ):
        return None
    registry = next(
        (
            kept.keeper
            for kept, share in keepers.shares(case).items()
            if keepers.is_in_tensorflow(kept) and share >= case.policy.most
        ),
        None,
    )
    was_searched = case.is_tensorflows and line.id in heap.searched and case.outlasts_the_job
    if not (registry or was_searched):
        return None
    return Explanation(Strength.BY_ELIMINATION, partial(_words, line, registry), cause=[()])


def _words(line: LineUsage, registry: Keeper | None, fault: Fault) -> Words:
    case = fault.cases[0]
    what = "tensors" if case.has_tensors else "memory other than tensors"
    held = (
        f"TensorFlow allocates {what} while this line runs, and no object of yours is seen to"
        " keep it."
    )
    version = case.process.tensorflow.version if case.process.tensorflow else ""
    again = [
        f"`{each.activity.name}` at {case.process.places.line(each.frame)}"
        for each in case.repeated(*_MAY_LEAK)[:1]
    ]
    is_blameless = bool(case.stacks.votes) and not (again or has_any(case) or hints(case))
    first = ""
    if again:
        first = f"As a test, which can change results, call {again[0]} once, before the loop. "
    return Words(
        summary="memory grows inside TensorFlow"
        + (", and tfleak sees no fault in your script" if is_blameless else ""),
        evidence=[
            f"TensorFlow's own `{registry.reference.expression}` keeps it." if registry else held,
            *hints(case),
            *remedies.in_vain(case.process),
        ],
        fix=(
            f"{first}Try a newer TensorFlow than {version}. If it still grows, file report.md at "
            "https://github.com/tensorflow/tensorflow/issues. Meanwhile, run this part in a child "
            "process that you restart from time to time."
        ),
        call=line.call,
    )
