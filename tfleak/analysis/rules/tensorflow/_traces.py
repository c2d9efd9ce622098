"""What the findings about traced functions have in common."""

from collections.abc import Sequence

from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.model.lines import Place, place_of
from tfleak.analysis.model.process import Process
from tfleak.analysis.rules.rule import Case


def by_function(case: Case, repeats: Sequence[Repeat]) -> list[Repeat]:
    """Of the function that the account's line traces. It may be called from several lines."""
    own = repeats[:1] if case.stands_for_lines else case.under(repeats)[:1]
    return [each for each in repeats if own and function_of(each) == function_of(own[0])]


def function_of(repeat: Repeat) -> Place:
    defined = repeat.traces.defined if repeat.traces else None
    return place_of(defined) if defined else repeat.place


def title(process: Process, repeat: Repeat) -> str:
    traces = repeat.traces
    if traces and traces.defined:
        return f"`{traces.function}` (defined at {process.places.line(traces.defined)})"
    return f"The function behind `{repeat.activity.name}`"


def shape_fix(repeat: Repeat, name: str) -> str:
    if not (repeat.traces and repeat.traces.defined):
        return "Pad the inputs to one shape, or to a few."
    fix = (
        f"Give `{repeat.traces.function}` an `input_signature` with `None` for the dimensions of "
        f"`{name}` that vary, or pad it to a few fixed shapes"
    )
    return f"{fix}." if repeat.traces.relaxed else f"{fix}, or set `reduce_retracing=True`."
