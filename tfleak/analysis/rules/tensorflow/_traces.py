"""Helpers for the rules about traced functions."""

from collections.abc import Sequence

from tfleak.analysis.model.activities import RepeatedCall
from tfleak.analysis.model.call_names import name_in_source
from tfleak.analysis.model.libraries import innermost_location
from tfleak.analysis.model.lines import Place, place_of
from tfleak.analysis.model.process import Process
from tfleak.analysis.rules.rule import Case, Footprint, line_site, repeated_call_site
from tfleak.recording.events import Argument
from tfleak.recording.events.surveys import XLA
from tfleak.report.fix_wording import LAMBDA, PADDING, callee
from tfleak.report.fixes import (
    AddSignature,
    Advice,
    Effect,
    Fix,
    Hoist,
    Hoisted,
    WrapExpression,
    Wrapper,
    either,
)
from tfleak.report.words import size

# If XLA allocated more than this share of the memory, a fix that only stops tracing is not enough.
_COMPILED_SHARE = 0.1


def traces_of_own_function(
    case: Case, repeated_calls: Sequence[RepeatedCall]
) -> list[RepeatedCall]:
    """Return the repeats of the function that the account's line traces.

    There can be several, because the function may be called from several lines.
    """
    candidates = repeated_calls if case.covers_all_lines else case.calls_at_line(repeated_calls)
    if not candidates:
        return []
    function = function_of(candidates[0])
    return [repeated for repeated in repeated_calls if function_of(repeated) == function]


def function_of(repeated: RepeatedCall) -> Place:
    """Return where the traced function is defined, or else where it is called."""
    defined = repeated.traces.defined if repeated.traces else None
    return place_of(defined) if defined else repeated.place


def describe_function(process: Process, repeated: RepeatedCall) -> str:
    """Name the traced function, for the start of a sentence."""
    traces = repeated.traces
    if traces and traces.defined:
        if traces.function == LAMBDA:
            return f"The lambda at {process.locations.line(traces.defined)}"
        return f"`{traces.function}` (defined at {process.locations.line(traces.defined)})"
    if traces and repeated.creation and (location := innermost_location(repeated.creation)):
        return f"The function that {location} wraps"
    site = repeated_call_site(process, repeated)
    if not site.name:
        return f"A function that {site.location} calls"
    return f"The function behind `{site.name}`"


def name_function(process: Process, repeated: RepeatedCall) -> str:
    """Name the traced function briefly, as the user's code knows it."""
    traces = repeated.traces
    if traces and traces.defined:
        return callee(line_site(process, traces.defined, traces.function))
    return callee(repeated_call_site(process, repeated))


def describe_rebuilding(
    footprint: Footprint, repeated: RepeatedCall, count: int, thing: str = "`tf.function`"
) -> str:
    """Return a sentence on how often the function was wrapped and traced again."""
    function = describe_function(footprint.main_case.process, repeated)
    return (
        f"{function} has been traced {count:,} times, each time for a"
        f" new {thing}, at about {size(footprint.held / count)} a time."
    )


def describe_creation(process: Process, repeated: RepeatedCall) -> list[str]:
    """Return a sentence that tells the line that creates the functions from the one that traces."""
    creation = repeated.creation
    if creation is None or place_of(creation.frames[0]) == repeated.place:
        return []
    return [
        (
            f"{process.locations.of_call(creation)} creates the function each time."
            f" {process.locations.line(repeated.frame)} makes the first call, which traces it."
        )
    ]


def hoist_function(process: Process, repeated: RepeatedCall) -> Hoist:
    """Return the fix that creates the traced function once, outside the loop."""
    site = repeated_call_site(process, repeated)
    if creation := repeated.creation:
        frame = creation.frames[0]
        name = name_in_source(frame, creation.library_call or "tf.function")
        site = line_site(process, frame, name)
    if repeated.traces and repeated.traces.defined:
        return Hoist(site=site, what=Hoisted.TF_FUNCTION, function=repeated.traces.function)
    return Hoist(site=site, what=Hoisted.LIBRARY_FUNCTION)


def fixes_for_argument(case: Case, repeated: RepeatedCall, argument: Argument | None) -> list[Fix]:
    """Return the ways to stop this argument from causing new traces.

    They differ for a library's function, whose signature the user cannot change.
    """
    is_users = bool(repeated.traces and repeated.traces.defined)
    site = repeated_call_site(case.process, repeated)
    if argument is None:
        if is_users:
            text = "Pass it only tensors of a fixed shape, and give it an `input_signature`."
        else:
            text = f"Pass {callee(site)} only tensors of a fixed shape."
        return [_advise_padding(text)]

    parameter = argument.name.removesuffix(".dtype") if is_users else None
    name = f"`{parameter}`" if is_users else f"what you give to {callee(site)}"
    if argument.kind in ("number", "string"):
        return [WrapExpression(site=site, wrapper=Wrapper.TO_TENSOR, destination=parameter)]
    if argument.kind == "shape":
        return _fixes_for_shape(case, repeated, argument, name)
    if argument.kind == "dtype":
        text = f"Cast {name} to its widest dtype before the call. A narrower one changes results."
        return [Advice(text, effect=Effect.POSSIBLE)]
    if argument.kind == "length":
        stack = f"Stack {name} into one tensor, and"
        if is_users:
            return [Advice(f"{stack} give its length as `None` in an `input_signature`.")]
        return [_advise_padding(f"{stack} pad it.")]
    if argument.examples[:1] == ["function"]:
        text = (
            f"Define the function for {name} once, before the loop, and pass what it closes over as"
            " tensors. That changes results if it still reads a Python value that changes."
        )
        return [Advice(text, effect=Effect.POSSIBLE)]
    text = (
        f"Pass the values that {name} holds as tensors. Reusing one object changes results if its"
        " attributes change, since a trace reads them only once."
    )
    return [Advice(text, effect=Effect.POSSIBLE)]


def _fixes_for_shape(
    case: Case, repeated: RepeatedCall, argument: Argument, name: str
) -> list[Fix]:
    """Return the fixes for an argument whose shape varies. `name` is its name in a sentence."""
    if case.stacks.share(XLA) > _COMPILED_SHARE:
        text = f"Pad {name} to a few fixed shapes. XLA compiles for each, whatever the signature."
        return [_advise_padding(text)]
    traces = repeated.traces
    if not (traces and traces.defined):
        return [_advise_padding(f"Pad {name} to one shape, or to a few.")]
    signature = AddSignature(
        site=line_site(case.process, traces.defined, traces.function),
        parameter=argument.name,
        relaxing_option=None if traces.relaxed else case.process.api.name("reduce_retracing"),
    )
    return either(signature, _advise_padding("pad it to a few fixed shapes."))


def _advise_padding(text: str) -> Advice:
    return Advice(text, effect=Effect.POSSIBLE, remark=PADDING)
