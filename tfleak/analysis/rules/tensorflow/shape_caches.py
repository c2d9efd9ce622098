"""Native caches with an entry for each shape, which grow though nothing is traced again."""

from collections.abc import Callable

from tfleak.analysis.model import effects, remedies
from tfleak.analysis.model.lines import XLA
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.analysis.rules.tensorflow._caches import ONEDNN, grows_in
from tfleak.report import Kind
from tfleak.report.words import size

_PAD = f"the inputs to a few fixed shapes, such as the next multiple of 64. {effects.PADDING}"


@rule(
    Kind.XLA_SHAPES,
    "XLA compiles a function again for each new shape, even with an `input_signature`.",
    "Turn XLA off. Padding to a few shapes changes results unless it is masked.",
)
def xla_shapes(case: Case) -> Explanation | None:
    return _explain(case, XLA, _describe_xla)


@rule(
    Kind.ONEDNN_CACHE,
    "oneDNN keeps a prepared CPU kernel for each new shape.",
    "`TF_ENABLE_ONEDNN_OPTS=0`. Padding to a few shapes changes results unless it is masked.",
)
def onednn_cache(case: Case) -> Explanation | None:
    return _explain(case, ONEDNN, _describe_onednn)


def _explain(case: Case, functions: str, words: Callable[[Fault], Words]) -> Explanation | None:
    # A function that is traced anew is compiled anew, whatever its shapes.
    is_traced_anew = case.calls_at_line(case.repeated("trace"))
    if is_traced_anew or not grows_in(case, functions):
        return None
    return Explanation(Strength.SEEN, words, cause=[()])


def _describe_xla(fault: Fault) -> Words:
    return _describe(
        fault,
        "XLA keeps a compiled program for each new input shape",
        "XLA compiles for exact shapes, and never drops a program. An `input_signature` with `None`"
        " stops tracing, but not this. A tensor that sets a shape counts by its value.",
        _how_to_disable_xla(fault.cases[0]),
    )


def _how_to_disable_xla(case: Case) -> str:
    """Return a clause that says how to turn XLA off for the account's line."""
    api = case.process.api
    if case.stacks.share("XlaCompileOp") >= case.policy.cause_share:
        return "stop XLA's auto-clustering, with `tf.config.optimizer.set_jit(False)`"
    for repeat in case.calls_at_line(case.process.repeats):
        traces = repeat.traces
        if traces and traces.defined and not traces.for_dataset:
            option = api.name("jit_compile")
            return f"turn off `{option}` in `{traces.function}` and in what it calls"
    is_keras = any(repeat.kind == "model" for repeat in case.process.repeats)
    if is_keras and (argument := api.name("Keras's jit_compile")):
        return f"pass `{argument}=False` to the model's `compile`"
    return "look among the options of what this line calls for one that turns XLA off"


def _describe_onednn(fault: Fault) -> Words:
    is_off = remedies.has_set(fault.cases[0].process, "TF_ENABLE_ONEDNN_OPTS", "0")
    return _describe(
        fault,
        "the oneDNN library keeps a prepared kernel for each new input shape",
        "oneDNN runs TensorFlow's convolutions and matrix products on a CPU. Its cache is limited"
        " by a count of shapes for each thread, and not by bytes.",
        None if is_off else "set `TF_ENABLE_ONEDNN_OPTS=0` before TensorFlow is imported",
    )


def _describe(fault: Fault, summary: str, why: str, alternative: str | None) -> Words:
    case = fault.cases[0]
    fix = f"Pad {_PAD}"
    if alternative:
        fix = (
            f"{alternative[0].upper()}{alternative[1:]}, which may be slower and round differently."
            f" Or pad {_PAD}"
        )
    return Words(
        summary=summary,
        evidence=[why, *remedies.in_vain(case.process)],
        fix=fix,
        call=case.account.line.call if case.account.line else None,
        remark=f"{summary}: {size(fault.held)} for {case.account.name}.",
    )
