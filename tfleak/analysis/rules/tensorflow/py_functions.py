"""A from_generator or py_function that is registered anew on every repetition."""

from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.model.keepers import bytes_from
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.analysis.rules.tensorflow._repeats import KERAS_RUNS, link_strength
from tfleak.recording.events import Keeper
from tfleak.report import Kind

_FUNCTION_SCOPES = ("closure", "default", "self")
_REGISTRARS = ("py_function", "numpy_function", "py_func", "eager_py_func")


@rule(
    Kind.PY_FUNCTION_REBUILT,
    "`from_generator` or `py_function` is registered anew in the loop.",
    "Register it once.",
)
def py_function_rebuilt(case: Case) -> Explanation | None:
    accumulating = [
        repeat
        for repeat in case.repeated("py_function")
        if repeat.activity.name not in KERAS_RUNS and case.keeps_pace(repeat.alive)
    ]
    if not accumulating:
        return None
    is_closed_over = _find_registry_keeper(case, accumulating[0]) is not None
    strength = Strength.OWN_CALL if is_closed_over else link_strength(case, accumulating)
    if strength is None:
        return None
    return Explanation(strength, partial(_describe, accumulating[0]), cause=[()])


def _find_registry_keeper(case: Case, registered: Repeat) -> Keeper | None:
    """Return the keeper through which the registered functions hold the most of the account.

    What the functions close over is allocated elsewhere, and is found in TensorFlow's globals.
    """
    line = case.account.line
    if not line:
        return None
    candidates = []
    for kept in case.process.heap.by_line.get(line.id, ()):
        keeper = kept.keeper
        is_registered = registered.activity.id in keeper.subjects
        if not kept.is_users or is_registered or keeper.reference.scope in _FUNCTION_SCOPES:
            candidates.append(keeper)
    return max(candidates, key=lambda keeper: bytes_from(keeper, line), default=None)


def _describe(first: Repeat, fault: Fault) -> Words:
    case = fault.cases[0]
    name = "from_generator" if "generator" in first.activity.name else "py_function"
    evidence = [
        f"Each call registers a Python function with TensorFlow. {round(max(first.alive)):,} from "
        "this line are still registered, and each keeps all that it refers to."
    ]
    keeper = _find_registry_keeper(case, first)
    if keeper and case.account.line:
        variable = keeper.payload or keeper.reference
        through = ""
        if variable.scope in _FUNCTION_SCOPES:
            through = f", through {keepers.describe_reference(variable)}"
        allocates = case.process.places.quoted(case.account.line.frames[0])
        evidence.append(f"That includes what {allocates} allocates{through}.")
    if name == "from_generator":
        fix = (
            "Call `from_generator` once, before the loop. It calls your generator again for each "
            "pass, so the generator can pick up the new data itself."
        )
    elif first.activity.name not in _REGISTRARS:
        fix = f"Call `{first.activity.name}` once, before the loop, and reuse its result."
    else:
        fix = (
            f"Register the function once: call `{first.activity.name}` inside a `tf.function` or "
            "dataset that you build before the loop. In eager code, call the function directly."
        )
    return Words(
        summary=f"`{name}` is registered anew again and again",
        evidence=evidence + remedies.in_vain(case.process),
        fix=fix,
        call=first.call,
    )
