"""Rules about functions that are wrapped or registered anew in every repetition."""

from collections.abc import Sequence
from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import RepeatedCall
from tfleak.analysis.model.keepers import bytes_from
from tfleak.analysis.model.process import Process
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import (
    SAME_KIND,
    Case,
    Description,
    Explanation,
    Footprint,
    Strength,
    repeated_call_site,
    rule,
)
from tfleak.analysis.rules.tensorflow._links import (
    KERAS_RUNS,
    describe_registered_gradients,
    find_registration,
    is_side_effect_of,
    link_strength,
)
from tfleak.analysis.rules.tensorflow._traces import (
    describe_creation,
    describe_rebuilding,
    function_of,
    hoist_function,
    traces_of_own_function,
)
from tfleak.recording.events import Keeper
from tfleak.report import Kind
from tfleak.report.fixes import Advice, Fix, Hoist, Hoisted, either

# A `tf.function`, or a dataset's function

# If more than this share of the graphs are still alive, they are what holds the memory.
_ALIVE_SHARE = 0.5


@rule(
    Kind.FUNCTION_REBUILT,
    cause="A loop creates a `tf.function` or `Dataset.map`.",
    fix="Create it once.",
)
def function_rebuilt(case: Case) -> Explanation | None:
    rebuilt = [
        repeated
        for repeated in case.repeated("trace")
        if repeated.is_made_anew
        and not is_side_effect_of(case, repeated, *KERAS_RUNS, "py_function")
    ]
    # In a TF1 graph, that is one more way for the graph to grow.
    if not rebuilt or case.process.graph_grows:
        return None
    keeper = case.process.keeper_of({repeated.activity.id for repeated in rebuilt})
    strength = link_strength(case, rebuilt, keeper)
    repeated_calls = traces_of_own_function(case, rebuilt) or rebuilt[:1]
    traces = repeated_calls[0].traces
    # The account must be on the function's own line, with two exceptions. Lines may not have been
    # measured, and a dataset's iterator compiles the function again on another line.
    may_be_on_any_line = case.covers_all_lines or (traces and traces.for_dataset)
    if not strength or not (strength is Strength.OWN_CALL or may_be_on_any_line):
        return None
    return Explanation(
        strength,
        partial(_describe_rebuilt_function, repeated_calls, keeper),
        group_keys=[function_of(repeated_calls[0])],
    )


def _describe_rebuilt_function(
    repeated_calls: Sequence[RepeatedCall], keeper: Keeper | None, footprint: Footprint
) -> Description:
    process, first = footprint.main_case.process, repeated_calls[0]
    assert first.traces
    call = repeated_call_site(process, first).name
    thing = "`tf.function`"
    if first.traces.for_dataset:
        thing = f"`{call}`" if call else "dataset"
    count = sum(repeated.count for repeated in repeated_calls)
    alive = round(sum(max(repeated.alive) for repeated in repeated_calls))
    if keeper:
        kept = f"They are kept by {keepers.describe_keeper(keeper)}."
    elif first.traces.for_dataset and _builds_on_itself(process):
        kept = (
            "Each dataset is built on the one before, so the pipeline gets longer and keeps"
            " them all."
        )
    elif alive > _ALIVE_SHARE * count:
        kept = f"{alive:,} of those graphs still exist."
    else:
        kept = "Most of those graphs have gone, but their memory has stayed in TensorFlow."
    if first.traces.for_dataset:
        fix = Hoist(
            site=repeated_call_site(process, first), what=Hoisted.DATASET, repetition=footprint.unit
        )
    else:
        fix = hoist_function(process, first)
    return Description(
        summary=f"a new {thing} is made again and again",
        evidence=[
            describe_rebuilding(footprint, first, count, thing),
            *describe_creation(process, first),
            kept,
            *remedies.describe_useless_calls(process),
        ],
        fixes=[fix],
        call=first.creating_call,
    )


def _builds_on_itself(process: Process) -> bool:
    """Return whether a dataset is built on top of an earlier version of itself.

    Ids are given in the order of building, so only then is an input no older than its node.
    """
    for nodes in process.topology.variants.values():
        for node in nodes:
            if process.topology.is_added_by_tensorflow(node):
                continue  # Its id is negative, and says nothing about the order.
            if any(input_id >= node.id for input_id in node.inputs):
                return True
    return False


# A gradient function that is registered for each new graph, and so keeps it for good

_SILU = ("swish", "swish_impl", "silu")


@rule(
    Kind.GRADIENT_REGISTRY,
    cause="A `tf.custom_gradient` keeps every graph that it is traced in.",
    fix="Trace once.",
)
def gradient_registry(case: Case) -> Explanation | None:
    registration = find_registration(case)
    if not (registration and (case.allocated_by_tensorflow or case.covers_all_lines)):
        return None
    # If something else keeps the graphs too, the registry is not the cause.
    traces = case.repeated("trace")
    if case.process.keeper_of({call.activity.id for call in (registration, *traces)}):
        return None
    trace = next((trace for trace in traces if trace.place == registration.place), None)
    if trace and trace.is_made_anew and link_strength(case, [registration]):
        describe = partial(_describe_gradient_registry, registration, trace)
    elif not traces and _is_in_registered_graphs(case, registration):
        describe = partial(_describe_registered_graphs, registration)
    else:
        return None
    return Explanation(Strength.SEEN, describe, group_keys=[SAME_KIND])


def _is_in_registered_graphs(case: Case, registration: RepeatedCall) -> bool:
    """Return whether the account is in explicit graphs that each have a `tf.custom_gradient`.

    Only such a registration has a name. Any other gradient function need not refer to its graph.
    """
    if not registration.activity.name:
        return False
    return bool(link_strength(case, [registration, *case.repeated("graph-op")]))


def _describe_registered_graphs(registration: RepeatedCall, footprint: Footprint) -> Description:
    case, name = footprint.main_case, registration.activity.name
    evidence = [
        f"In a graph, `tf.custom_gradient` puts a function for `{name}` in TensorFlow's global"
        " gradient registry. That function refers to the graph's tensors, and is never removed.",
        f"{round(max(registration.alive)):,} such graphs still exist, with all their constants.",
    ]
    if case.account.line and case.account.line.place != registration.place:
        location = case.process.locations.quoted(case.account.line.frames[0])
        evidence.append(f"The largest part of the memory comes from {location}.")
    fixes = either(
        Advice("Build one graph, and feed it what changes through placeholders."),
        Advice(
            f"write `{name}` without `tf.custom_gradient`. For a gradient that passes straight"
            " through `f`, use `x + tf.stop_gradient(f(x) - x)`."
        ),
    )
    return Description(
        summary=f"the gradient of `{name}` is registered for each new graph, and keeps it",
        evidence=evidence + remedies.describe_useless_calls(case.process),
        fixes=fixes,
        call=registration.call,
    )


def _describe_gradient_registry(
    registration: RepeatedCall, trace: RepeatedCall, footprint: Footprint
) -> Description:
    case = footprint.main_case
    name = registration.activity.name
    fixes: list[Fix] = [hoist_function(case.process, trace)]
    if name in _SILU:
        inline = Advice("write that activation as `x * tf.sigmoid(x)`, which registers nothing.")
        fixes = either(*fixes, inline)
    # A line of the user's in the function is the one to change. Otherwise the function is.
    call = registration.written_call
    if trace.creation and not registration.activity.written:
        call = trace.creation
    return Description(
        summary=f"the gradient of `{name}` is registered for each new graph, and keeps it",
        evidence=[
            describe_rebuilding(footprint, trace, trace.count),
            *describe_creation(case.process, trace),
            *describe_registered_gradients(case),
            *remedies.describe_useless_calls(case.process),
        ],
        fixes=fixes,
        call=call,
    )


# `from_generator` and `py_function`

_FUNCTION_SCOPES = ("closure", "default", "self")
_REGISTRARS = ("py_function", "numpy_function", "py_func", "eager_py_func")


@rule(
    Kind.PY_FUNCTION_REBUILT,
    cause="A loop registers functions with `from_generator` or `py_function`.",
    fix="Register them once.",
)
def py_function_rebuilt(case: Case) -> Explanation | None:
    accumulating = [
        repeated
        for repeated in case.repeated("py_function")
        if repeated.activity.name not in KERAS_RUNS and case.keeps_pace(repeated.alive)
    ]
    if not accumulating:
        return None
    is_closed_over = _find_closed_over_keeper(case, accumulating[0]) is not None
    strength = Strength.OWN_CALL if is_closed_over else link_strength(case, accumulating)
    if strength is None:
        return None
    return Explanation(
        strength, partial(_describe_py_function, accumulating[0]), group_keys=[SAME_KIND]
    )


def _find_closed_over_keeper(case: Case, registered: RepeatedCall) -> Keeper | None:
    """Return the line's largest keeper among those that the registered functions may lead to.

    What such a function refers to is allocated on another line than the one that registers it.
    """
    line = case.account.line
    if not line:
        return None
    candidates = []
    for history in case.process.heap.by_line.get(line.id, ()):
        keeper = history.keeper
        # A survey can reach that memory in three ways: from TensorFlow's own globals, from the
        # registered function, or from a variable that some function has bound.
        is_in_a_library = not history.is_user_owned
        is_registered = registered.activity.id in keeper.subjects
        is_bound_to_a_function = keeper.reference.scope in _FUNCTION_SCOPES
        if is_in_a_library or is_registered or is_bound_to_a_function:
            candidates.append(keeper)
    return max(candidates, key=lambda keeper: bytes_from(keeper, line), default=None)


def _describe_py_function(first: RepeatedCall, footprint: Footprint) -> Description:
    case = footprint.main_case
    name = "from_generator" if "generator" in first.activity.name else "py_function"
    evidence = [
        f"Each call registers a Python function with TensorFlow. {round(max(first.alive)):,} from "
        "this line are still registered, and each keeps all that it refers to."
    ]
    keeper = _find_closed_over_keeper(case, first)
    if keeper and case.account.line:
        variable = keeper.payload or keeper.reference
        through = ""
        if variable.scope in _FUNCTION_SCOPES:
            through = f", through {keepers.describe_reference(variable)}"
        allocates = case.process.locations.quoted(case.account.line.frames[0])
        evidence.append(f"That includes what {allocates} allocates{through}.")
    if name == "from_generator":
        what = Hoisted.GENERATOR_DATASET
    elif first.activity.name in _REGISTRARS:
        what = Hoisted.PY_FUNCTION
    else:
        what = Hoisted.CALL_RESULT
    return Description(
        summary=f"`{name}` is registered again and again",
        evidence=evidence + remedies.describe_useless_calls(case.process),
        fixes=[Hoist(site=repeated_call_site(case.process, first), what=what)],
        call=first.call,
    )
