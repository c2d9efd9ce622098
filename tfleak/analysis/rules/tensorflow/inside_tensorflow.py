"""Growth in TensorFlow's own code, with no fault in the script to account for it."""

from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.lines import LineUsage
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.analysis.rules.tensorflow._caches import has_known_cache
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
    if not (line and case.shape.growth):
        return None
    if heap.surveys:
        _, last_survey = heap.surveys[-1]
        if not last_survey.complete:
            return None
    for kept in keepers.opaque_collections(case):
        if kept.earlier and kept.keeper.link == "library":
            return None
    registry = _find_tensorflow_global(case)
    was_searched = case.is_tensorflows and line.id in heap.searched and case.outlasts_the_job
    if not (registry or was_searched):
        return None
    return Explanation(Strength.BY_ELIMINATION, partial(_describe, line, registry), cause=[()])


def _find_tensorflow_global(case: Case) -> Keeper | None:
    """Return a global of TensorFlow's or Keras's that holds most of the account."""
    for kept, share in keepers.shares(case).items():
        if keepers.is_in_tensorflow(kept) and share >= case.policy.cause_share:
            return kept.keeper
    return None


def _describe(line: LineUsage, registry: Keeper | None, fault: Fault) -> Words:
    case = fault.cases[0]
    if registry:
        kept_by = f"TensorFlow's own `{registry.reference.expression}` keeps it."
    else:
        what = "tensors" if case.has_tensors else "memory other than tensors"
        kept_by = (
            f"TensorFlow allocates {what} while this line runs, and no object of yours is seen to"
            " keep it."
        )
    summary = "memory grows inside TensorFlow"
    experiment = ""
    suspects = case.repeated(*_MAY_LEAK)
    if suspects:
        call = f"`{suspects[0].activity.name}` at {case.process.places.line(suspects[0].frame)}"
        experiment = f"As a test, which can change results, call {call} once, before the loop. "
    elif case.stacks.votes and not has_known_cache(case) and not hints(case):
        summary += ", and tfleak sees no fault in your script"
    version = case.process.tensorflow.version if case.process.tensorflow else ""
    return Words(
        summary=summary,
        evidence=[kept_by, *hints(case), *remedies.in_vain(case.process)],
        fix=(
            f"{experiment}Try a newer TensorFlow than {version}. If it still grows, file report.md"
            " at https://github.com/tensorflow/tensorflow/issues. Meanwhile, run this part in a"
            " child process that you restart from time to time."
        ),
        call=line.call,
    )
