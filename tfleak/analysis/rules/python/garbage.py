"""Objects that nothing refers to, but that are caught in a cycle and wait for the collector."""

from functools import partial
from itertools import pairwise

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.model.keepers import bytes_from
from tfleak.analysis.model.lines import LineUsage
from tfleak.analysis.model.process import Process
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.recording.events import Keeper
from tfleak.report import Kind
from tfleak.report.words import counted, size

_MAKERS = {
    "model": "Keras models refer to themselves, and {count:,} were built at {place}.",
    "py_function": (
        "`{name}` at {place} puts its function, with all that it closes over, in such a cycle."
    ),
    "trace": "A traced function refers to itself, and {count:,} were made at {place}.",
}


@rule(
    Kind.GARBAGE_CYCLES,
    "Objects in a cycle wait for the collector. This is `retained`, not a leak.",
    "Break the cycle, or `gc.collect()`.",
)
def garbage_cycles(case: Case) -> Explanation | None:
    garbage, line, shape = case.process.heap.garbage, case.account.line, case.shape
    if not (garbage and line and any(_is_dead(case, line, *seen) for seen in garbage.sightings)):
        return None
    samples = case.process.timeline.samples
    ends = (0, -1) if case.account.clock else (shape.onset, shape.end)
    first, last = (samples[end].full_collections or 0 for end in ends)
    if shape.grows and last - first >= case.policy.again_and_again:
        return None  # the collector has run often enough for what it leaves behind to show
    return Explanation(Strength.FLAW, partial(_words, garbage.keeper, line), cause=[()], ends=True)


def _is_dead(case: Case, line: LineUsage, at: int, garbage: Keeper) -> bool:
    """Whether most of the line was garbage at this survey."""
    dead, policy = bytes_from(garbage, line), case.policy
    if not dead or dead >= policy.most * line.bytes[at] or not case.is_tensorflows:
        return dead >= policy.most * line.bytes[at] > 0
    # A survey sees only some of the memory behind TensorFlow's objects, alive or dead.
    others = (each for each in case.process.heap.seen_since(at)[1] if each is not garbage)
    alive = sum(bytes_from(keeper, line) for keeper in others)
    return dead > max(alive, policy.minor / 2 * line.bytes[at])


def _words(garbage: Keeper, line: LineUsage, fault: Fault) -> Words:
    process, series = fault.cases[0].process, fault.cases[0].account.bytes
    fall = process.policy.tolerance * max(series)
    falls = sum(after < before - fall for before, after in pairwise(series[:-1]))
    maker, where = _maker(process), process.places.of(line.call)
    text = f"{size(fault.held)} from {where} is garbage that waits for Python's collector"
    return Words(
        summary=f"up to {text}",
        evidence=[
            "Nothing uses it any more, but it is caught in a cycle of references. Only the"
            " collector"
            " frees those, and it counts objects, not bytes, so a few large ones can wait a"
            " long time.",
            _cycle(process, garbage, maker),
            f"The collector freed it {'once' if falls == 1 else counted(falls, 'time')}."
            if falls
            else "The collector has not got to it in this run.",
        ],
        fix=_fix(process, garbage, maker),
        call=line.call,
        remark=f"Up to {text}.",
    )


def _maker(process: Process) -> Repeat | None:
    repeated = [
        repeat for repeat in process.repeats if repeat.count >= process.policy.again_and_again
    ]
    return next((r for kind in _MAKERS for r in repeated if r.kind == kind), None)


def _cycle(process: Process, keeper: Keeper, maker: Repeat | None) -> str:
    held = (
        f" The memory is in {keepers.describe_reference(keeper.payload)}." if keeper.payload else ""
    )
    if keeper.link == "exception":
        return f"An exception that is stored in a local variable refers to its own frame.{held}"
    if keeper.link == "own" and keeper.reference.expression:
        return f"The cycle runs through `{keeper.reference.expression}`.{held}"
    if maker and keeper.link != "own":
        place = process.places.line(maker.frame)
        return (
            _MAKERS[maker.kind].format(count=maker.count, name=maker.activity.name, place=place)
            + held
        )
    return f"The cycle runs through {keepers.noun(keeper.type)}s.{held}"


def _fix(process: Process, keeper: Keeper, maker: Repeat | None) -> str:
    if keeper.link == "exception":
        avoid = "Keep `repr(error)`, not the exception"
    elif keeper.link == "own" or not maker:
        avoid = (
            "Break the cycle: hold one of its links as a `weakref.ref`, or set it to `None` when"
            " you have finished"
        )
    elif maker.kind == "model":
        if remedies.clear_session_would_work(process):
            return remedies.advise_clear_session(process)
        if not remedies.collects(process):
            return "Call `gc.collect()` before you make each model, once the last one is dropped."
        avoid = "`del` each model and all that refers to it, and then collect"
    else:
        avoid = (
            f"Make the function or dataset at {process.places.line(maker.frame)} once, before the"
            " loop"
        )
    collecting = remedies.collects(process)
    if collecting:
        return (
            f"{avoid}. The `gc.collect()` at {process.places.line(collecting)} comes too seldom, or"
            " while the objects are still referred to."
        )
    return f"{avoid}. Or call `gc.collect()` at the end of each repetition."
