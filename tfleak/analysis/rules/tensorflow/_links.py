"""Helpers that link an account to what a repeated call leaves behind in TensorFlow.

A "link" is evidence that a call is behind an account's growth, such as being on the same line.
"""

import re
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

_NAME = re.compile(r"[A-Za-z_]\w*")
_TARGETS = re.compile(r"for (.+?) in |([^=]+)=(?!=)")  # of a loop, or of an assignment


def link_strength(
    case: Case, calls: Sequence[RepeatedCall], keeper: Keeper | None = None
) -> Strength | None:
    """Return how strongly the account is linked to calls that accumulate state in TensorFlow.

    Return None if there is no link. To grow at the same pace is not one, unless lines were not
    measured and there is nothing else to go by.
    """
    if not calls:
        return None
    line = case.account.line
    if not line:
        return Strength.ALONGSIDE if case.covers_all_lines else None
    if keepers.holds_part_of_account(case, keeper):
        return Strength.OWN_CALL
    # A callback or a generator runs within a call, but what it allocates itself is not the call's.
    is_same_line = any(call.place == line.place for call in calls)
    if is_same_line or (case.calls_at_line(calls) and case.allocated_by_tensorflow):
        return Strength.OWN_CALL
    if not case.allocated_by_tensorflow or case.has_tensors:
        return None
    # A function is compiled when it first runs, which may be on another line than its trace.
    if grows_in(case, COMPILED_FUNCTIONS) or _is_lesser_part(case, calls):
        return Strength.ALONGSIDE
    return None


def _is_lesser_part(case: Case, calls: Sequence[RepeatedCall]) -> bool:
    """Return whether the calls' own lines gained at least as much as this account did."""
    places = {call.place for call in calls}
    gained_there = 0.0
    for account in case.breakdown.accounts:
        if account.line and account.shape.has_risen and places & account.line.places:
            gained_there += account.shape.gained
    return gained_there >= case.shape.gained


def traces_of_new_objects(case: Case) -> list[RepeatedCall]:
    """Return the repeated traces that a new model can cause.

    That leaves out a function of the user's that is traced for new numbers, strings or shapes.
    """
    found = []
    for repeated in case.repeated("trace"):
        traces = repeated.traces
        if traces and traces.defined and not repeated.is_made_anew:
            kinds = {argument.kind for argument in traces.arguments}
            if "object" not in kinds:
                continue
        found.append(repeated)
    return found


def passes_result_to(case: Case, repeated: RepeatedCall) -> bool:
    """Return whether the account's line, or a caller, assigns a name that the call is given."""
    if not case.account.line:
        return False
    _, _, arguments = repeated.frame.source.partition("(")
    given = set(_NAME.findall(arguments))
    for frame in case.account.line.frames:
        targets = _TARGETS.match(frame.source)
        if targets and given.intersection(_NAME.findall(targets[1] or targets[2])):
            return True
    return False


def may_be_in_sessions(case: Case) -> bool:
    """Return whether the account can be a TF1 graph's or session's, by where it was allocated.

    Native stacks can only rule that out, since they are not recorded for every line.
    """
    if case.covers_all_lines:
        return True
    is_elsewhere = case.stacks.votes and not case.stacks.share(_SESSIONS)
    return case.allocated_by_tensorflow and not is_elsewhere


def has_other_origin(case: Case) -> bool:
    """Return whether the account's stacks show it to be one of the caches, or a table."""
    return not case.has_tensors and grows_in(case, "|".join((KERNELS, XLA, ONEDNN, TABLES)))


def has_no_python_keeper(case: Case) -> bool:
    """Return whether Python's whole heap was searched for the line's memory, in vain.

    A survey sees only part of a small tensor's bytes, so a growing collection of tensors counts
    as a keeper however little was weighed in it.
    """
    line, heap = case.account.line, case.process.heap
    if not line or line.id not in heap.searched or line.id in heap.reached:
        return False
    collections = [history.keeper for history in keepers.opaque_collections(case)]
    return not any("tensor" in (keeper.item_type, keeper.payload_type) for keeper in collections)


def is_side_effect_of(case: Case, repeated: RepeatedCall, *kinds: ActivityKind) -> bool:
    """Return whether the call is a side effect of a call of these kinds on the same line."""
    return any(other.place == repeated.place for other in case.repeated(*kinds))


# Native caches, which are known by the function names in a stack

# A cache that allocated more than this share of a line's memory may be behind the rest too.
_NOTABLE_SHARE = 0.1

ONEDNN = r"dnnl::|mkldnn::|Mkl\w+Primitive"
KERNELS = r"KernelAndDeviceOp::Init"  # This matches the kernels of single ops, not of functions.
# This matches the making of a function, and not its running, which every eager op goes through.
COMPILED_FUNCTIONS = r"::Instantiate|FunctionDef|KernelAndDeviceFunc::Init|grappler::"
_SESSIONS = r"Session|Graph|Executor"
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
