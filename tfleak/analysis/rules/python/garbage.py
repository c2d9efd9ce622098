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

# Any line has some garbage. Less than this share of its memory says nothing about the rest.
_LEAST_GARBAGE_SHARE = 0.05
# A fall by this share of the account's peak is a collection, and not a step's temporaries.
_COLLECTION_DROP = 0.25
# A call is blamed for the cycles only if it was made this often. Any job makes one or two.
_FEWEST_CYCLE_CALLS = 3

# The kinds of repeated call that are known to create cycles, in the order in which they are blamed.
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
    garbage = case.process.heap.garbage
    line, shape = case.account.line, case.shape
    if not garbage or not line:
        return None
    if not any(_is_mostly_garbage(case, line, at, keeper) for at, keeper in garbage.sightings):
        return None
    samples = case.process.timeline.samples
    if case.account.is_worker:
        first, last = samples[0], samples[-1]
    else:
        first, last = samples[shape.onset], samples[shape.end]
    collections = (last.full_collections or 0) - (first.full_collections or 0)
    if shape.grows and collections >= case.policy.fewest_collections:
        return None  # The memory grew despite several collections, so it is not just garbage.
    return Explanation(
        Strength.FLAW, partial(_describe, garbage.keeper, line), cause=[()], ends=True
    )


def _is_mostly_garbage(case: Case, line: LineUsage, at: int, garbage: Keeper) -> bool:
    """Return whether most of the line's memory was garbage at the survey at this sample."""
    dead = bytes_from(garbage, line)
    threshold = case.policy.cause_share * line.bytes[at]
    if dead >= threshold:
        return threshold > 0
    if not dead or not case.is_tensorflows:
        return False
    # A survey sees only some of the memory behind TensorFlow's objects, alive or dead.
    _, seen = case.process.heap.seen_since(at)
    alive = sum(bytes_from(keeper, line) for keeper in seen if keeper is not garbage)
    return dead > max(alive, _LEAST_GARBAGE_SHARE * line.bytes[at])


def _describe(garbage: Keeper, line: LineUsage, fault: Fault) -> Words:
    process = fault.cases[0].process
    maker = _find_cycle_maker(process)
    where = process.places.of(line.call)
    text = f"{size(fault.held)} from {where} is garbage that waits for Python's collector"
    return Words(
        summary=f"up to {text}",
        evidence=[
            "Nothing uses it any more, but it is caught in a cycle of references. Only the"
            " collector frees those, and it counts objects, not bytes, so a few large ones can wait"
            " a long time.",
            _describe_cycle(process, garbage, maker),
            _describe_collections(fault.cases[0]),
        ],
        fix=_fix(process, garbage, maker),
        call=line.call,
        remark=f"Up to {text}.",
    )


def _describe_collections(case: Case) -> str:
    """Say how often the collector freed the memory, judging by the drops in the account."""
    series = case.account.bytes
    min_drop = _COLLECTION_DROP * max(series)
    drops = sum(1 for before, after in pairwise(series[:-1]) if after < before - min_drop)
    if drops == 0:
        return "The collector has not got to it in this run."
    how_often = "once" if drops == 1 else counted(drops, "time")
    return f"The collector freed it {how_often}."


def _find_cycle_maker(process: Process) -> Repeat | None:
    """Return a repeated call of a kind that is known to create reference cycles."""
    for kind in _MAKERS:
        for repeat in process.repeats:
            if repeat.kind == kind and repeat.count >= _FEWEST_CYCLE_CALLS:
                return repeat
    return None


def _describe_cycle(process: Process, keeper: Keeper, maker: Repeat | None) -> str:
    held = ""
    if keeper.payload:
        held = f" The memory is in {keepers.describe_reference(keeper.payload)}."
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
    collect_call = remedies.collects(process)
    if collect_call:
        return (
            f"{avoid}. The `gc.collect()` at {process.places.line(collect_call)} comes too seldom,"
            " or while the objects are still referred to."
        )
    return f"{avoid}. Or call `gc.collect()` at the end of each repetition."
