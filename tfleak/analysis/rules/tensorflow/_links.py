"""Helpers that link an account to what a repeated call leaves behind in TensorFlow.

A "link" is evidence that a call is behind an account's growth, such as being on the same line.
"""

from collections.abc import Sequence

from tfleak.analysis.model.activities import RepeatedCall
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Strength
from tfleak.recording.events import Keeper
from tfleak.recording.events.kinds import ActivityKind
from tfleak.recording.events.surveys import XLA
from tfleak.report import Kind

# Repeated calls

KERAS_RUNS: tuple[ActivityKind, ...] = ("fit", "evaluate", "predict")
# Each new model brings traces, graph ops and Keras calls of its own, which are no separate fault.
SIDE_EFFECTS_OF_MODELS = (
    Kind.COMPILE_IN_LOOP,
    Kind.FUNCTION_REBUILT,
    Kind.GRADIENT_REGISTRY,
    Kind.GRAPH_GROWTH,
    Kind.KERAS_CALL_IN_LOOP,
    Kind.ONEDNN_CACHE,
    Kind.PY_FUNCTION_REBUILT,
    Kind.RETRACING,
    Kind.XLA_SHAPES,
)


def link_strength(
    case: Case, calls: Sequence[RepeatedCall], keeper: Keeper | None = None
) -> Strength | None:
    """Return how strongly the account is linked to calls that accumulate state in TensorFlow.

    Return None if there is no link. Tensors from an unrelated line are not blamed on the calls.
    """
    if not calls:
        return None
    if case.calls_at_line(calls) or keepers.holds_part_of_account(case, keeper):
        return Strength.OWN_CALL
    if case.covers_all_lines or (case.allocated_by_tensorflow and not case.has_tensors):
        return Strength.ALONGSIDE
    return None


def is_side_effect_of(case: Case, repeated: RepeatedCall, *kinds: ActivityKind) -> bool:
    """Return whether the call is a side effect of a call of these kinds on the same line."""
    return any(other.place == repeated.place for other in case.repeated(*kinds))


# Native caches, which are known by the function names in a stack

# A cache that allocated more than this share of a line's memory may be behind the rest too.
_NOTABLE_SHARE = 0.1

ONEDNN = r"dnnl::|mkldnn::|Mkl\w+Primitive"
KERNELS = r"KernelAndDeviceOp::Init"  # This matches the kernels of single ops, not of functions.
TABLES = r"::lookup::"
RESOURCES = r"ResourceMgr::(LookupOrCreate|Create)"


def grows_in(case: Case, functions: str) -> bool:
    """Return whether the account rose, and was mostly allocated in functions that match."""
    return case.shape.has_risen and case.stacks.share(functions) >= case.policy.cause_share


def has_known_cache(case: Case) -> bool:
    """Return whether a notable share was allocated by XLA, oneDNN, a table or a named resource."""
    return case.stacks.share("|".join((XLA, ONEDNN, TABLES, RESOURCES))) > _NOTABLE_SHARE


# The global registry of gradient functions, each of which keeps its graph for good


def find_registration(case: Case) -> RepeatedCall | None:
    """Return a repeated gradient registration whose graphs accumulate as the account rises."""
    for repeated in case.repeated("gradient"):
        if case.keeps_pace(repeated.alive):
            return repeated
    return None


def describe_registered_gradients(case: Case) -> list[str]:
    """Return a sentence about the graphs that the registry keeps, if it keeps any."""
    registration = find_registration(case)
    if not registration:
        return []
    location = case.process.locations.line(registration.written_call.frames[0])
    return [
        f"Each time that {location} is traced,"
        f" TensorFlow puts the gradient of `{registration.activity.name}` in a global registry,"
        f" which keeps the whole graph. {round(max(registration.alive)):,} such graphs still exist."
    ]
