"""Helpers for the rules about traced functions."""

from collections.abc import Sequence

from tfleak.analysis.model import effects
from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.model.lines import XLA, Place, place_of
from tfleak.analysis.model.process import Process
from tfleak.analysis.rules.rule import Case, Fault
from tfleak.recording.events import Argument
from tfleak.report.words import size

# If XLA allocated more than this share of the memory, a fix that only stops tracing is not enough.
_COMPILED_SHARE = 0.1


def traces_of_own_function(case: Case, repeats: Sequence[Repeat]) -> list[Repeat]:
    """Return the repeats of the function that the account's line traces.

    There can be several, because the function may be called from several lines.
    """
    candidates = repeats if case.stands_for_lines else case.calls_at_line(repeats)
    if not candidates:
        return []
    function = function_of(candidates[0])
    return [repeat for repeat in repeats if function_of(repeat) == function]


def function_of(repeat: Repeat) -> Place:
    """Return where the traced function is defined, or else where it is called."""
    defined = repeat.traces.defined if repeat.traces else None
    return place_of(defined) if defined else repeat.place


def describe_function(process: Process, repeat: Repeat) -> str:
    """Name the traced function, for the start of a sentence."""
    traces = repeat.traces
    if traces and traces.defined:
        return f"`{traces.function}` (defined at {process.places.line(traces.defined)})"
    return f"The function behind `{repeat.activity.name}`"


def describe_rebuilding(
    fault: Fault, repeat: Repeat, count: int, thing: str = "`tf.function`"
) -> str:
    """Return a sentence on how often the function was wrapped and traced again."""
    function = describe_function(fault.cases[0].process, repeat)
    return (
        f"{function} has been traced {count:,} times, each time for a"
        f" new {thing}, at about {size(fault.held / count)} a time."
    )


def make_once_fix(repeat: Repeat) -> str:
    """Return advice to create the `tf.function` once, outside the loop."""
    if not (repeat.traces and repeat.traces.defined):
        return (
            f"Each call of `{repeat.activity.name}` builds a new function. Make that call once,"
            " before the loop, if its result is always the same. Otherwise make it inside one"
            " `tf.function` that you create before the loop, and pass what changes as tensors."
        )
    return (
        f"Wrap `{repeat.traces.function}` in `tf.function` once, outside the loop and outside any"
        " function that the loop calls, and pass what changes as tensor arguments."
    )


def argument_fix(case: Case, repeat: Repeat, argument: Argument | None) -> str:
    """Return advice on how to stop this argument from causing new traces.

    The advice differs for a library's function, whose signature the user cannot change.
    """
    is_users = bool(repeat.traces and repeat.traces.defined)
    call = f"`{repeat.activity.name}`"
    if argument is None:
        if is_users:
            fix = "Pass it only tensors of a fixed shape, and give it an `input_signature`."
        else:
            fix = f"Pass {call} only tensors of a fixed shape."
        return f"{fix} {effects.PADDING}"
    name = f"`{argument.name.removesuffix('.dtype')}`" if is_users else f"what you give to {call}"
    if argument.kind in ("number", "string"):
        return f"Pass {name} as a tensor, with `tf.constant(...)`, or keep it in a `tf.Variable`."
    if argument.kind == "shape":
        return f"{_shape_fix(case, repeat, name)} {effects.PADDING}"
    if argument.kind == "dtype":
        return f"Cast {name} to its widest dtype before the call. A narrower one changes results."
    if argument.kind == "length":
        stack = f"Stack {name} into one tensor, and"
        if is_users:
            return f"{stack} give its length as `None` in an `input_signature`."
        return f"{stack} pad it. {effects.PADDING}"
    return (
        f"Pass the values that {name} holds as tensors. Reusing one object changes results if its"
        " attributes change, since a trace reads them only once."
    )


def _shape_fix(case: Case, repeat: Repeat, name: str) -> str:
    if case.stacks.share(XLA) > _COMPILED_SHARE:
        return f"Pad {name} to a few fixed shapes. XLA compiles for each, whatever the signature."
    if not (repeat.traces and repeat.traces.defined):
        return f"Pad {name} to one shape, or to a few."
    fix = (
        f"Give `{repeat.traces.function}` an `input_signature` with `None` for the dimensions of "
        f"{name} that vary"
    )
    if not repeat.traces.relaxed:
        fix += f", or set `{case.process.api.name('reduce_retracing')}=True`"
    return f"{fix}. Or pad it to a few fixed shapes."
