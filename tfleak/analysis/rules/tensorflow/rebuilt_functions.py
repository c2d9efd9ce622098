"""A tf.function, or a dataset's function, that is made anew on every repetition."""

from collections.abc import Sequence
from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.model.process import Process
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.analysis.rules.tensorflow._repeats import KERAS_RUNS, builds_models, made_by, tie
from tfleak.analysis.rules.tensorflow._traces import (
    by_function,
    function_of,
    make_once,
    traced_anew,
)
from tfleak.recording.events import Keeper
from tfleak.report import Kind


@rule(
    Kind.FUNCTION_REBUILT, "A `tf.function` or `Dataset.map` is made in the loop.", "Make it once."
)
def function_rebuilt(case: Case) -> Explanation | None:
    anew = [
        repeat
        for repeat in case.repeated("trace")
        if repeat.is_made_anew
        if not made_by(case, repeat, *KERAS_RUNS, "py_function")
    ]
    # In a TF1 graph, that is one more way for the graph to grow.
    if not anew or case.process.graph_grows or builds_models(case):
        return None
    keeper = case.process.holder_of({repeat.activity.id for repeat in anew})
    strength = tie(case, anew, keeper)
    repeats = by_function(case, anew) or anew[:1]
    traces = repeats[0].traces
    # A dataset's iterator compiles the function again, on another line.
    is_tied = (
        strength is Strength.OWN_CALL or case.stands_for_lines or (traces and traces.for_dataset)
    )
    if not (strength and is_tied):
        return None
    return Explanation(strength, partial(_words, repeats, keeper), cause=[function_of(repeats[0])])


def _words(repeats: Sequence[Repeat], keeper: Keeper | None, fault: Fault) -> Words:
    process, first = fault.cases[0].process, repeats[0]
    assert first.traces
    call = first.activity.name
    thing = f"`{call}`" if first.traces.for_dataset else "`tf.function`"
    count, alive = sum(r.count for r in repeats), round(sum(max(r.alive) for r in repeats))
    if keeper:
        kept = f"They are kept by {keepers.describe_keeper(keeper)}."
    elif first.traces.for_dataset and _builds_on_itself(process):
        kept = (
            "Each dataset is built on the one before, so the pipeline gets longer and keeps"
            " them all."
        )
    elif alive > process.policy.most * count:
        kept = f"{alive:,} of those graphs still exist."
    else:
        kept = "TensorFlow keeps compiled copies of them, even after the functions have gone."
    if first.traces.for_dataset:
        fix = (
            f"Build the dataset once, before the loop, and iterate over it in each {fault.per}. Put"
            " what changes in a `tf.Variable` that the function reads, and `assign` to that."
        )
    else:
        fix = make_once(first)
    return Words(
        summary=f"a new {thing} is made again and again",
        evidence=[
            traced_anew(fault, first, count, thing),
            kept,
            *remedies.in_vain(process),
        ],
        fix=fix,
        call=first.call,
    )


def _builds_on_itself(process: Process) -> bool:
    """Ids are given in the order of building, so only then is an input no older than its node."""
    variants = process.topology.variants.values()
    return any(max(node.inputs, default=0) >= node.id > 0 for nodes in variants for node in nodes)
