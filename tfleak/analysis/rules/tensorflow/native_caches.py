"""Rules about growth inside TensorFlow's own native code."""

from collections.abc import Callable
from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.lines import LineUsage
from tfleak.analysis.model.process import Process
from tfleak.analysis.rules import facts, keepers
from tfleak.analysis.rules.rule import (
    SAME_KIND,
    Case,
    Description,
    Explanation,
    Footprint,
    Strength,
    line_site,
    rule,
)
from tfleak.analysis.rules.tensorflow._links import KERNELS, ONEDNN, grows_in, has_known_cache
from tfleak.recording.events import Keeper
from tfleak.recording.events.surveys import XLA
from tfleak.report import Kind
from tfleak.report.fix_wording import PADDING
from tfleak.report.fixes import (
    Advice,
    Effect,
    Fix,
    InsertCall,
    NewCall,
    SetArgument,
    SetVariable,
    either,
)
from tfleak.report.words import size

_MAX_OTHER_LINES = 3  # that one sentence lists

# Eager ops whose attributes are new each time, so that each gets a kernel of its own


@rule(
    Kind.KERNEL_CACHE,
    cause="Eager execution caches a kernel for each new attribute, such as a seed.",
    fix="Use one `tf.random.Generator`.",
)
def kernel_cache(case: Case) -> Explanation | None:
    line, policy = case.account.line, case.policy
    if not (line and case.shape.has_risen and line.framework_share >= policy.cause_share):
        return None
    kernels_explain_growth = line.kernels * policy.largest_kernel >= case.shape.gained
    if not (kernels_explain_growth or (grows_in(case, KERNELS) and not has_known_cache(case))):
        return None
    return Explanation(Strength.COUNTED, _describe_kernel_cache, group_keys=[SAME_KIND])


def _describe_kernel_cache(footprint: Footprint) -> Description:
    process = footprint.main_case.process
    lines = [case.account.line for case in footprint.cases if case.account.line]
    kernels = sum(line.kernels for line in lines)
    why = (
        "Eager execution keeps a kernel for each combination of op and attributes, and never drops"
        " one."
    )
    if kernels:
        why += (
            f" It has added at least {kernels:,}, of about {size(footprint.held / kernels)} each."
        )
    evidence = [why]
    _, *others = dict.fromkeys(process.locations.of_call(line.call) for line in lines)
    if others:
        evidence.append(f"The same happens at {', '.join(others[:_MAX_OTHER_LINES])}.")
    return Description(
        summary="TensorFlow caches more and more kernels for this line's ops",
        evidence=evidence + remedies.describe_useless_calls(process),
        fixes=_fixes_for_kernels(process, lines[0].frames[0].source),
        call=lines[0].call,
    )


def _fixes_for_kernels(process: Process, source: str) -> list[Fix]:
    """Return the fixes for the op in this line of source."""
    if any(word in source for word in ("random", "shuffle", "dropout", "seed")):
        text = (
            f"A random op's seed is such an attribute, and after `{process.api.name('set_seed')}`"
            f" each call gets a new one. Draw from one `{process.api.name('Generator')}`, or use a"
            " `stateless_` op with a new tensor seed for each call. That changes results: other"
            " random numbers are drawn."
        )
        return [Advice(text, effect=Effect.RANDOMNESS)]
    trace_it = Advice(
        "run the step inside one `tf.function`, which changes results if it has Python or NumPy"
        " code that must run on every call.",
        effect=Effect.POSSIBLE,
    )
    return either(Advice("Pass the op's changing arguments as tensors."), trace_it)


# Caches with an entry for each shape, which grow although nothing is traced again

_PAD_INPUTS = Advice(
    "pad the inputs to a few fixed shapes, such as the next multiple of 64.",
    effect=Effect.POSSIBLE,
    remark=PADDING,
)


@rule(
    Kind.XLA_SHAPES,
    cause="XLA keeps a compiled program for each input shape.",
    fix="Turn XLA off, or pad the inputs.",
)
def xla_shapes(case: Case) -> Explanation | None:
    return _explain_shape_cache(case, XLA, _describe_xla)


@rule(
    Kind.ONEDNN_CACHE,
    cause="oneDNN keeps a CPU kernel for each input shape.",
    fix="Set `TF_ENABLE_ONEDNN_OPTS=0`, or pad the inputs.",
)
def onednn_cache(case: Case) -> Explanation | None:
    return _explain_shape_cache(case, ONEDNN, _describe_onednn)


def _explain_shape_cache(
    case: Case, functions: str, describe: Callable[[Footprint], Description]
) -> Explanation | None:
    # A function that is traced anew is compiled anew, whatever its shapes.
    is_traced_anew = case.calls_at_line(case.repeated("trace"))
    if is_traced_anew or not grows_in(case, functions):
        return None
    return Explanation(Strength.SEEN, describe, group_keys=[SAME_KIND])


def _describe_xla(footprint: Footprint) -> Description:
    return _describe_shape_cache(
        footprint,
        "XLA keeps a compiled program for each new input shape",
        "XLA compiles for exact shapes, and never frees a program. An `input_signature` with"
        " `None` prevents retracing, but not recompiling. XLA also recompiles for each new value"
        " of a tensor that sets a shape.",
        _turn_xla_off(footprint.main_case),
    )


def _turn_xla_off(case: Case) -> Fix:
    """Return the fix that turns XLA off for the account's line."""
    process = case.process
    if case.stacks.share("XlaCompileOp") >= case.policy.cause_share:
        return InsertCall(call=NewCall.STOP_AUTO_CLUSTERING, effect=Effect.ROUNDING)
    argument = process.api.name("jit_compile")
    for repeated in case.calls_at_line(process.repeated_calls):
        traces = repeated.traces
        if argument and traces and traces.defined and not traces.for_dataset:
            site = line_site(process, traces.defined, traces.function)
            return SetArgument(site=site, argument=argument, value=False, effect=Effect.ROUNDING)
    keras_argument = process.api.name("Keras's jit_compile")
    if keras_argument and any(repeated.kind == "model" for repeated in process.repeated_calls):
        return SetArgument(argument=keras_argument, value=False, effect=Effect.ROUNDING)
    return Advice(
        "Look among the options of what this line calls for one that turns XLA off, which may be"
        " slower and round differently.",
        effect=Effect.ROUNDING,
    )


def _describe_onednn(footprint: Footprint) -> Description:
    name = "TF_ENABLE_ONEDNN_OPTS"
    turn_off = None
    if not remedies.has_set(footprint.main_case.process, name, "0"):
        turn_off = SetVariable(name=name, value="0", tunes_allocator=False, effect=Effect.ROUNDING)
    return _describe_shape_cache(
        footprint,
        "the oneDNN library keeps a prepared kernel for each new input shape",
        "oneDNN runs TensorFlow's convolutions and matrix products on a CPU. Its cache limits the"
        " number of shapes per thread, but not their bytes.",
        turn_off,
    )


def _describe_shape_cache(
    footprint: Footprint, summary: str, why: str, turn_off: Fix | None
) -> Description:
    case = footprint.main_case
    return Description(
        summary=summary,
        evidence=[why, *remedies.describe_useless_calls(case.process)],
        fixes=either(turn_off, _PAD_INPUTS) if turn_off else [_PAD_INPUTS],
        call=case.account.line.call if case.account.line else None,
        remark=f"{summary}: {size(footprint.held)} for {case.account.name}.",
    )


# Growth in TensorFlow's own memory, with no proven cause


@rule(
    Kind.INSIDE_TENSORFLOW,
    cause="TensorFlow's memory for a line grows, and no object of yours keeps it.",
    fix="Run that line alone to narrow it down.",
)
def inside_tensorflow(case: Case) -> Explanation | None:
    heap, line = case.process.heap, case.account.line
    if not (line and case.shape.growth):
        return None
    if heap.surveys:
        _, last_survey = heap.surveys[-1]
        if not last_survey.complete:
            return None
    for history in keepers.opaque_collections(case):
        if history.earlier and history.keeper.link == "library":
            return None
    registry = _find_tensorflow_global(case)
    was_searched = (
        case.allocated_by_tensorflow and line.id in heap.searched and case.outlasts_the_job
    )
    if not (registry or was_searched):
        return None
    return Explanation(
        Strength.BY_ELIMINATION,
        partial(_describe_inner_growth, line, registry),
        group_keys=[SAME_KIND],
    )


def _find_tensorflow_global(case: Case) -> Keeper | None:
    """Return a global of TensorFlow's or Keras's that holds most of the account."""
    for history, share in keepers.shares(case).items():
        if keepers.is_in_tensorflow(history) and share >= case.policy.cause_share:
            return history.keeper
    return None


def _describe_inner_growth(
    line: LineUsage, registry: Keeper | None, footprint: Footprint
) -> Description:
    if registry:
        kept_by = f"TensorFlow's own `{registry.reference.expression}` keeps it."
    else:
        kept_by = "A search of Python's whole heap found no object of yours that keeps it."
    what = "what this line allocates"
    if footprint.main_case.allocated_by_tensorflow:
        what = "what TensorFlow allocates for this line"
    return Description(
        summary=f"{what} grows, and the cause is unknown",
        evidence=[kept_by, *facts.describe(footprint)],
        fixes=facts.next_steps(footprint),
        call=line.call,
    )
