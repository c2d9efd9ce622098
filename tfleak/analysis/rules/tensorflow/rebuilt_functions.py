"""A tf.function, or a dataset's function, that is made anew on every repetition."""

from collections.abc import Sequence
from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.model.process import Process
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.analysis.rules.tensorflow._repeats import (
    KERAS_RUNS,
    is_side_effect_of,
    link_strength,
)
from tfleak.analysis.rules.tensorflow._traces import (
    describe_rebuilding,
    function_of,
    make_once_fix,
    traces_of_own_function,
)
from tfleak.recording.events import Keeper
from tfleak.report import Kind

# If more than this share of the graphs are still alive, they are what holds the memory.
_ALIVE_SHARE = 0.5


@rule(
    Kind.FUNCTION_REBUILT, "A `tf.function` or `Dataset.map` is made in the loop.", "Make it once."
)
def function_rebuilt(case: Case) -> Explanation | None:
    rebuilt = [
        repeat
        for repeat in case.repeated("trace")
        if repeat.is_made_anew and not is_side_effect_of(case, repeat, *KERAS_RUNS, "py_function")
    ]
    # In a TF1 graph, that is one more way for the graph to grow.
    if not rebuilt or case.process.graph_grows:
        return None
    keeper = case.process.holder_of({repeat.activity.id for repeat in rebuilt})
    strength = link_strength(case, rebuilt, keeper)
    repeats = traces_of_own_function(case, rebuilt) or rebuilt[:1]
    traces = repeats[0].traces
    # A dataset's iterator compiles the function again, on another line.
    is_linked = (
        strength is Strength.OWN_CALL or case.stands_for_lines or (traces and traces.for_dataset)
    )
    if not (strength and is_linked):
        return None
    return Explanation(
        strength, partial(_describe, repeats, keeper), cause=[function_of(repeats[0])]
    )


def _describe(repeats: Sequence[Repeat], keeper: Keeper | None, fault: Fault) -> Words:
    process, first = fault.cases[0].process, repeats[0]
    assert first.traces
    call = first.activity.name
    thing = f"`{call}`" if first.traces.for_dataset else "`tf.function`"
    count = sum(repeat.count for repeat in repeats)
    alive = round(sum(max(repeat.alive) for repeat in repeats))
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
        kept = "TensorFlow keeps compiled copies of them, even after the functions have gone."
    if first.traces.for_dataset:
        fix = (
            f"Build the dataset once, before the loop, and iterate over it in each {fault.per}. Put"
            " what changes in a `tf.Variable` that the function reads, and `assign` to that."
        )
    else:
        fix = make_once_fix(first)
    return Words(
        summary=f"a new {thing} is made again and again",
        evidence=[
            describe_rebuilding(fault, first, count, thing),
            kept,
            *remedies.in_vain(process),
        ],
        fix=fix,
        call=first.call,
    )


def _builds_on_itself(process: Process) -> bool:
    """Return whether a dataset is built on top of an earlier version of itself.

    Ids are given in the order of building, so only then is an input no older than its node.
    """
    for nodes in process.topology.variants.values():
        for node in nodes:
            if node.id > 0 and max(node.inputs, default=0) >= node.id:
                return True
    return False
