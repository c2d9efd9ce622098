"""Rules about objects that the job has finished with, and that have not been freed."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import RepeatedCall
from tfleak.analysis.model.keepers import KeeperHistory, bytes_from
from tfleak.analysis.model.lines import LineUsage, place_of
from tfleak.analysis.model.process import Process
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.deletions import assigns
from tfleak.analysis.rules.python._keeper_fixes import (
    copy_slices,
    is_mostly_pinned,
    pinned_evidence,
)
from tfleak.analysis.rules.rule import (
    SAME_KIND,
    Case,
    Description,
    Explanation,
    Footprint,
    Strength,
    line_site,
    repeated_call_site,
    rule,
)
from tfleak.recording.events import Deleted, Keeper
from tfleak.recording.events.kinds import ActivityKind
from tfleak.report import Kind
from tfleak.report.fixes import (
    Advice,
    DeleteReferrers,
    Fix,
    Hoist,
    Hoisted,
    InsertCall,
    NewCall,
    either,
)
from tfleak.report.words import CELL, counted, size

# Objects that are caught in a cycle, and wait for the collector

# Any line has some garbage. Less than this share of its memory says nothing about the rest.
_MIN_GARBAGE_SHARE = 0.05
# A fall by this share of the account's peak is a collection, and not a step's temporaries.
_COLLECTION_DROP = 0.25
# A call is blamed for the cycles only if it was made this often. Any job makes one or two.
_MIN_CYCLE_CALLS = 3

# The kinds of repeated call that are known to create cycles, in the order in which they are blamed.
_MAKERS: dict[ActivityKind, str] = {
    "model": "Keras models refer to themselves, and {count:,} were built at {place}.",
    "py_function": (
        "`{name}` at {place} puts its function, with all that it closes over, in such a cycle."
    ),
    "trace": "A traced function refers to itself, and {count:,} were made at {place}.",
}


@rule(
    Kind.GARBAGE_CYCLES,
    cause="Objects in a reference cycle wait for the garbage collector.",
    fix="Break the cycle, or call `gc.collect()`.",
)
def garbage_cycles(case: Case) -> Explanation | None:
    garbage = case.process.heap.garbage
    line = case.account.line
    if not garbage or not line:
        return None
    if not (_is_seen_to_be_garbage(case, line, garbage) or _fell_at_collections(case, line)):
        return None
    if _outlived_collections(case, line):
        return None
    return Explanation(
        Strength.FLAW,
        partial(_describe_garbage, garbage.keeper, line),
        group_keys=[SAME_KIND],
        ends=True,
    )


def _is_seen_to_be_garbage(case: Case, line: LineUsage, garbage: KeeperHistory) -> bool:
    """Return whether a survey found most of the line's memory in unreachable objects.

    A survey from before the line had grown does not count if a later search found otherwise.
    """
    dead_at = {at: bytes_from(keeper, line) for at, keeper in garbage.sightings}
    searched_at = [at for at, survey in case.process.heap.surveys if line.id in survey.searched]
    fullest = max([*dead_at, *searched_at], key=lambda at: line.bytes[at])
    return dead_at.get(fullest, 0) >= case.policy.cause_share * line.bytes[fullest] > 0


def _fell_at_collections(case: Case, line: LineUsage) -> bool:
    """Return whether part of the line was seen as garbage, and a full collection freed most of it.

    A survey sees only some of the memory behind TensorFlow's objects. Whether the rest goes with
    them is known only once the collector has run: a lookup table, for one, does not.
    """
    garbage = case.process.heap.garbage
    sightings = garbage.sightings if garbage else []
    if not any(
        bytes_from(keeper, line) > _MIN_GARBAGE_SHARE * line.bytes[at] for at, keeper in sightings
    ):
        return False
    freed = [line.bytes[at - 1] - line.bytes[at] for at in _samples_after_collections(case)]
    return max(freed, default=0) >= case.policy.cause_share * line.peak


def _samples_after_collections(case: Case) -> list[int]:
    """Return each sample that follows a full collection.

    The last sample is left out, because the job's exit frees memory that was not garbage.
    """
    counts = [sample.full_collections or 0 for sample in case.process.timeline.samples]
    return [at for at in range(1, len(counts) - 1) if counts[at] > counts[at - 1]]


def _outlived_collections(case: Case, line: LineUsage) -> bool:
    """Return whether full collections ran, and the line's memory stayed or went on growing."""
    if not case.shape.grows:
        return False
    # A large part of the memory was there at a collection, and nothing has been freed since.
    for at in _samples_after_collections(case):
        before, lowest_since = line.bytes[at - 1], min(line.bytes[at:-1])
        if lowest_since >= before >= case.policy.cause_share * line.peak:
            return True
    samples = case.process.timeline.samples
    if case.account.is_worker:
        first, last = samples[0], samples[-1]
    else:
        first, last = samples[case.shape.onset], samples[case.shape.end]
    collections = (last.full_collections or 0) - (first.full_collections or 0)
    return collections >= case.policy.fewest_collections


def _describe_garbage(garbage: Keeper, line: LineUsage, footprint: Footprint) -> Description:
    process = footprint.main_case.process
    maker = _find_cycle_maker(footprint, garbage)
    where = process.locations.of_call(line.call)
    text = f"{size(footprint.held)} from {where} is garbage that waits for Python's collector"
    return Description(
        summary=f"up to {text}",
        evidence=[
            (
                "Nothing uses it any more, but it is in a reference cycle. The collector runs by"
                " the number of objects, not their size, so a few large ones can wait a long time."
            ),
            _describe_cycle(process, garbage, maker),
            _describe_collections(footprint.main_case),
        ],
        fixes=_fixes_for_garbage(process, garbage, maker),
        states_size=True,
        call=line.call,
        remark=f"Up to {text}.",
    )


def _describe_collections(case: Case) -> str:
    """Say how often the memory was freed, judging by the drops in the account."""
    series = case.account.bytes
    min_drop = _COLLECTION_DROP * max(series)
    drops = sum(1 for before, after in pairwise(series[:-1]) if after < before - min_drop)
    if drops == 0:
        return "It was not freed in this run."
    how_often = "once" if drops == 1 else counted(drops, "time")
    return f"It was freed {how_often} in this run."


def _find_cycle_maker(footprint: Footprint, garbage: Keeper) -> RepeatedCall | None:
    """Return a repeated call that is known to create cycles, and is linked to the garbage.

    It is linked if the garbage includes what it made, or if it is on one of the garbage's lines.
    A cycle through a graph is also linked to a call that traces one beside the allocating line.
    """
    repeated_calls = footprint.main_case.process.repeated_calls
    for kind in _MAKERS:
        for repeated in repeated_calls:
            if repeated.kind != kind or repeated.count < _MIN_CYCLE_CALLS:
                continue
            is_on_a_line = any(case.calls_at_line([repeated]) for case in footprint.cases)
            if is_on_a_line or repeated.activity.id in garbage.subjects:
                return repeated
            if garbage.type == "graph" and _has_same_caller(footprint.main_case, repeated):
                return repeated
    return None


def _has_same_caller(case: Case, repeated: RepeatedCall) -> bool:
    """Return whether the call and the account's line are reached from the same line, or none."""
    frames = case.account.line.frames if case.account.line else []
    callers = [place_of(frame) for frame in repeated.activity.frames[1:2]]
    return callers == [place_of(frame) for frame in frames[1:2]]


def _describe_cycle(process: Process, keeper: Keeper, maker: RepeatedCall | None) -> str:
    """Return sentences on what forms the reference cycle, and where in it the memory is."""
    held = ""
    if keeper.payload:
        held = f" The memory is in {keepers.describe_reference(keeper.payload)}."
    if keeper.link == "exception":
        return f"An exception that is stored in a local variable refers to its own frame.{held}"
    if keeper.link == "own" and keeper.reference.expression:
        return f"The cycle runs through `{keeper.reference.expression}`.{held}"
    if maker and keeper.link != "own":
        place = process.locations.line(maker.frame)
        return (
            _MAKERS[maker.kind].format(count=maker.count, name=maker.activity.name, place=place)
            + held
        )
    return f"The cycle runs through {keepers.noun(keeper.type)}s.{held}"


def _fixes_for_garbage(process: Process, keeper: Keeper, maker: RepeatedCall | None) -> list[Fix]:
    """Offer a way to avoid the cycle, and `gc.collect()` unless the job already calls it."""
    collect_call = remedies.find_gc_call(process)
    avoid: Fix
    if keeper.link == "exception":
        avoid = Advice("Keep `repr(error)`, not the exception.")
    elif keeper.link == "own" or not maker:
        avoid = Advice(
            "Break the cycle: hold one of its links as a `weakref.ref`, or set it to `None` when"
            " you have finished."
        )
    elif maker.kind == "model":
        site = repeated_call_site(process, maker)
        if remedies.clear_session_would_work(process):
            return [remedies.clear_session_before(process, site)]
        if not collect_call:
            return [InsertCall(site=site, call=NewCall.COLLECT)]
        avoid = Advice("`del` each model and all that refers to it, and then collect.")
    else:
        avoid = Hoist(site=repeated_call_site(process, maker), what=Hoisted.CYCLE_MAKER)

    if collect_call:
        remark = (
            f"The `gc.collect()` at {process.locations.line(collect_call)} comes too seldom, or"
            " while the objects are still referred to."
        )
        return [replace(avoid, remark=remark)]
    return either(avoid, InsertCall(call=NewCall.COLLECT))


# Data that the job has deleted, and that something else still refers to

# Views that show more than this share of an array are using it, as a train/test split does.
_IN_USE_SHARE = 0.5


@rule(
    Kind.OUTLIVES_DEL,
    cause="You deleted an array, but something else refers to it.",
    fix="Delete that reference too.",
)
def outlives_del(case: Case) -> Explanation | None:
    line = case.account.line
    if not line or line.peak < case.policy.least_leak:
        return None
    for deleted_at, deleted in case.process.timeline.indexed(Deleted):
        if not assigns(deleted, line.frames):
            continue
        seen_at, seen = case.process.heap.seen_since(deleted_at)
        if not seen:
            continue
        keeper = max(seen, key=lambda keeper: bytes_from(keeper, line))
        if keeper.reference.scope == "garbage" or keepers.is_notebook_output(keeper):
            continue
        remaining = min(*line.bytes[deleted_at : seen_at + 1], bytes_from(keeper, line))
        # The name may have been given a new value since, or its parts may be in use under others.
        is_reassigned = keeper.reference.expression == deleted.name
        is_in_use = keeper.shown_bytes > _IN_USE_SHARE * keeper.pinned_bytes
        is_still_held = remaining >= case.policy.cause_share * line.peak
        if is_still_held and not is_reassigned and not is_in_use:
            describe = partial(_describe_failed_del, line, deleted, keeper)
            return Explanation(
                Strength.FLAW, describe, group_keys=[keeper.id], ends=True, ceiling=remaining
            )
    return None


def _describe_failed_del(
    line: LineUsage, deleted: Deleted, keeper: Keeper, footprint: Footprint
) -> Description:
    process, name = footprint.main_case.process, f"`{keeper.reference.expression}`"
    evidence = [
        f"{process.locations.quoted(deleted.frame)} removes only that name. The memory is still"
        f" kept by {keepers.describe_reference(keeper.reference)}:"
        f" {keepers.describe_contents(keeper)}."
    ]
    fix: Fix = DeleteReferrers(
        site=line_site(process, deleted.frame),
        variables=(keeper.reference.expression,),
        of_dataset=False,
        saving=footprint.held,
    )
    if is_mostly_pinned(keeper):
        evidence.append(pinned_evidence(keeper))
        fix = copy_slices(keeper)
    return Description(
        summary=f"`{deleted.name}` was deleted, but {name} still keeps its {size(footprint.held)}",
        evidence=evidence,
        fixes=[fix],
        states_size=True,
        call=line.call,
        kept_by=keeper.reference.expression,
    )


# A cell's value that only IPython's `Out` still refers to


@rule(
    Kind.NOTEBOOK_OUTPUT,
    cause="IPython's `Out` keeps the value of a cell's last line.",
    fix="Run `%reset -f out`.",
)
def notebook_output(case: Case) -> Explanation | None:
    line = case.account.line
    if not line or not any(CELL.search(frame.file) for frame in line.frames):
        return None
    held = sum(bytes_from(keeper, line) for keeper in _notebook_outputs(case.process))
    if held < case.policy.cause_share * line.bytes[-1] or not held:
        return None
    return Explanation(
        Strength.FLAW,
        partial(_describe_output, line),
        group_keys=[SAME_KIND],
        ends=True,
        ceiling=held,
    )


def _notebook_outputs(process: Process) -> list[Keeper]:
    """Return the keepers in IPython's `Out` that the last survey saw."""
    last_survey = process.heap.surveys[-1][0] if process.heap.surveys else 0
    _, seen = process.heap.seen_since(last_survey)
    return [keeper for keeper in seen if keepers.is_notebook_output(keeper)]


def _describe_output(line: LineUsage, footprint: Footprint) -> Description:
    outputs = _notebook_outputs(footprint.main_case.process)
    name = outputs[0].reference.expression if len(outputs) == 1 else "Out"
    fix = Advice(
        "Let the cell end with something small, such as the value's shape, or with `;`. To free"
        " what is there already, run `%reset -f out`."
    )
    return Description(
        summary=f"IPython's `{name}` holds {size(footprint.held)}",
        evidence=[
            (
                "IPython keeps the value of each cell's last line, in `Out` and `_`, so `del` does"
                " not free it."
            ),
            f"No variable of yours refers to it any more. It is"
            f" {keepers.describe_contents(outputs[0])}.",
        ],
        fixes=[fix],
        call=line.call,
        states_size=True,
        kept_by=name,
    )
