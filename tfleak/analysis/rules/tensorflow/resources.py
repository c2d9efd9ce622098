"""Rules about TensorFlow's objects that keep tensors where no survey can see them."""

from dataclasses import dataclass
from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.activities import RepeatedCall
from tfleak.analysis.model.lines import call_at
from tfleak.analysis.model.process import Process
from tfleak.analysis.rules.rule import (
    SAME_KIND,
    Case,
    Description,
    Explanation,
    Footprint,
    Strength,
    repeated_call_site,
    rule,
)
from tfleak.analysis.rules.tensorflow._links import (
    RESOURCES,
    TABLES,
    grows_in,
    has_no_python_keeper,
    has_other_origin,
    link_strength,
    passes_result_to,
)
from tfleak.recording.events import Frame, OpenTape
from tfleak.recording.events.kinds import ActivityKind
from tfleak.report import Kind
from tfleak.report.fixes import Advice, Effect, Fix, Hoist, Hoisted, SetArgument
from tfleak.report.words import size

# Queues, lookup tables and other resources that fill up

_STRINGS = r"tstring|basic_string"


@dataclass(frozen=True)
class _Store:
    """A kind of stateful resource that keeps what is put into it."""

    name: str
    call: ActivityKind | None  # the Python call that fills it, if the agent counts that
    functions: str  # matches the native functions that allocate its contents
    fix: Advice


_QUEUE = _Store(
    "queue",
    "enqueue",
    r"::Enqueue(Many)?Op::|Queue::TryEnqueue",
    Advice(
        "Dequeue as much as you enqueue. If another thread dequeues, give the queue a small"
        " capacity: `enqueue` then waits for room."
    ),
)
_TABLE = _Store(
    "table",
    "insert",
    r"::LookupTableInsertOp::|::lookup::Mutable.*Insert",
    Advice("Remove the keys that you have finished with, or keep the values on disk."),
)
_TENSOR_ARRAY = _Store(
    "`TensorArray`",
    None,
    r"::TensorArray(UnpackOrScatter|Split)Op",
    Advice("Close each array when you have read it, with `tf.raw_ops.TensorArrayCloseV3`."),
)


@rule(
    Kind.GROWING_RESOURCE,
    cause="A `tf.queue`, mutable table or `TensorArray` is filled faster than it is emptied.",
    fix="Remove values, or close it.",
)
def growing_resource(case: Case) -> Explanation | None:
    return _explain_counted_calls(case) or _explain_uncounted_ops(case)


def _explain_uncounted_ops(case: Case) -> Explanation | None:
    """Explain a resource that is filled where no call is counted, as inside a `tf.function`."""
    # If resources are made again and again, then that is the fault, and not what is put in each.
    if case.process.graph_grows or case.repeated("table", "saved-model", "model", "session"):
        return None
    calls = case.calls_at_line(case.process.repeated_calls)
    for store in (_QUEUE, _TABLE, _TENSOR_ARRAY):
        traced = [call for call in calls if call.kind == store.call and call.activity.written]
        if grows_in(case, store.functions):
            strength = Strength.SEEN
            evidence = f"Most of the memory was allocated by the op that fills a {store.name}."
        elif traced and _may_share_memory_with(case, store):
            strength = Strength.ALONGSIDE
            evidence = (
                f"The traced function puts values into a {store.name}, and no Python object was"
                " found to keep the memory."
            )
        else:
            continue
        describe = partial(_describe_filled_store, store, evidence, traced)
        return Explanation(strength, describe, group_keys=[call.place for call in traced])
    return None


def _may_share_memory_with(case: Case, store: _Store) -> bool:
    """Return whether the store may keep what other ops allocated, in place of a copy of it."""
    if not (case.shape.grows and case.allocated_by_tensorflow and has_no_python_keeper(case)):
        return False
    if store is _QUEUE and case.has_tensors:
        return True
    # A table can share the bytes of strings, but allocates an entry of its own for each.
    return case.stacks.share(store.functions) > 0 and case.stacks.share(_STRINGS) > 0


def _describe_filled_store(
    store: _Store, why: str, traced: list[RepeatedCall], footprint: Footprint
) -> Description:
    case = footprint.main_case
    evidence = [f"{why} A {store.name} keeps each value until it is taken out."]
    call = case.account.call
    if len(traced) == 1:
        call = traced[0].written_call
        capacity = traced[0].activity.capacity
        if capacity and capacity > 0:
            evidence.append(f"This one stops growing at its capacity of {capacity:,} elements.")
    return Description(
        summary=f"a TensorFlow {store.name} keeps what this line puts into it",
        evidence=evidence,
        fixes=[store.fix],
        call=call,
    )


def _explain_counted_calls(case: Case) -> Explanation | None:
    """Explain a queue or table that is filled by an eager call, which the agent counts."""
    filling = case.repeated("enqueue", "insert")
    if case.account.line:
        own = case.calls_at_line(filling) if case.allocated_by_tensorflow else []
        given = [repeated for repeated in filling if passes_result_to(case, repeated)]
        filling = own or (given if case.has_tensors else [])
    if not filling:
        return None
    first = filling[0]
    store = _QUEUE if first.kind == _QUEUE.call else _TABLE
    thing = store.name
    capacity = first.activity.capacity
    ceiling = None
    if capacity and capacity > 0:  # An unbounded queue has a capacity of -1.
        ceiling = capacity * case.account.peak / first.count

    def describe(footprint: Footprint) -> Description:
        put = case.process.locations.quoted(first.frame)
        summary = f"a TensorFlow {thing} keeps what this line allocates"
        return Description(
            summary=f"a TensorFlow {thing} holds {footprint.describe_size()}"
            if footprint.ceiling
            else summary,
            evidence=[
                f"{put} has run {first.count:,} times. A {thing} keeps each tensor until it is"
                " taken out."
            ],
            fixes=[store.fix],
            states_size=bool(footprint.ceiling),
            call=case.account.line.call if case.account.line else first.call,
        )

    return Explanation(
        Strength.COUNTED, describe, group_keys=[first.place], ends=bool(ceiling), ceiling=ceiling
    )


# Resources that TensorFlow files under a name, and never destroys


@rule(
    Kind.NAMED_RESOURCES,
    cause="A loop creates lookup tables or other named resources.",
    fix="Create them once, or make them anonymous.",
)
def named_resources(case: Case) -> Explanation | None:
    if case.process.graph_grows or case.repeated("saved-model"):
        return None
    tables = case.repeated("table")
    strength = Strength.SEEN if tables and grows_in(case, TABLES) else link_strength(case, tables)
    if strength and (case.allocated_by_tensorflow or case.covers_all_lines):
        suspects = case.calls_at_line(tables) or tables
        return Explanation(strength, partial(_describe_tables, suspects[0]), group_keys=[SAME_KIND])
    if grows_in(case, RESOURCES) and not case.repeated("model", "session"):
        return Explanation(Strength.COUNTED, _describe_other_resources, group_keys=["resources"])
    return None


def _describe_tables(first: RepeatedCall, footprint: Footprint) -> Description:
    case = footprint.main_case
    table_size = size(footprint.held / first.count)
    evidence = [
        (
            f"This line has made {first.count:,} tables, of about {table_size} each. TensorFlow"
            " registers each by name, and keeps it after the Python object has gone."
        )
    ]
    fixes = [_fix_for_tables(case.process, first)]
    keeper = case.process.keeper_of({first.activity.id})
    if keeper:
        fixes.append(Advice(f"Also drop the old ones from `{keeper.reference.expression}`."))
    return Description(
        summary="a lookup table is made again and again, and none is destroyed",
        evidence=evidence + remedies.describe_useless_calls(case.process),
        fixes=fixes,
        call=first.call,
    )


def _fix_for_tables(process: Process, repeated: RepeatedCall) -> Fix:
    site = repeated_call_site(process, repeated)
    if not site.name.endswith(("HashTable", "VocabularyTable")):
        remark = "If the keys must change, use a new process for each set of keys."
        return Hoist(site=site, what=Hoisted.CALL_RESULT, remark=remark)
    argument = process.api.name("is_anonymous")
    if argument:
        return SetArgument(site=site, argument=argument, value=True)
    return Advice(
        "Make one `tf.lookup.experimental.DenseHashTable` before the loop, and `remove` and"
        " `insert` its keys."
    )


def _describe_other_resources(footprint: Footprint) -> Description:
    case = footprint.main_case
    fix = Advice(
        "Create this line's resource once, before the loop, and reuse it. That changes results"
        " unless you empty or reset it each time.",
        effect=Effect.POSSIBLE,
    )
    return Description(
        summary="a TensorFlow resource is made again and again, and none is destroyed",
        evidence=[
            (
                "TensorFlow registers each resource, such as a queue or a writer, by name, and"
                " keeps it after the Python object has gone."
            ),
            *remedies.describe_useless_calls(case.process),
        ],
        fixes=[fix],
        call=case.account.line.call if case.account.line else None,
    )


# A gradient tape that records the whole loop

# A tape that was open for less than this share of the rise cannot have recorded most of it.
_OPEN_SHARE = 0.5


@rule(
    Kind.OPEN_TAPE,
    cause="A `GradientTape` records the whole loop.",
    fix="Open one tape for each step.",
)
def open_tape(case: Case) -> Explanation | None:
    shape, timeline = case.shape, case.process.timeline
    if not shape.has_risen or case.account.is_worker:
        return None
    if not (case.allocated_by_tensorflow or case.covers_all_lines) or has_other_origin(case):
        return None
    # Each event holds until the next one. An event with no frame means that no tape is open.
    changes = timeline.indexed(OpenTape)
    ends = [at for at, _ in changes[1:]] + [len(timeline.samples)]
    for (opened, tape), closed in zip(changes, ends, strict=False):
        overlap = min(closed, shape.end) - max(opened, shape.onset)
        if tape.frame and overlap > _OPEN_SHARE * (shape.end - shape.onset):
            return Explanation(
                Strength.OWN_CALL, partial(_describe_open_tape, tape.frame), group_keys=[SAME_KIND]
            )
    return None


def _describe_open_tape(tape: Frame, footprint: Footprint) -> Description:
    case = footprint.main_case
    evidence = [
        (
            "A tape keeps the inputs and results of every operation that it records, for as long"
            " as it is open."
        )
    ]
    if case.account.line:
        line = case.process.locations.quoted(case.account.line.frames[0])
        evidence.append(f"The largest part, {size(case.shape.gained)}, comes from {line}.")
    fix = Advice(
        f"Open a new tape inside the loop, around the forward pass of one {footprint.unit}, and"
        " call `tape.gradient` after its `with` block. That changes results if you take one"
        " gradient through the whole loop.",
        effect=Effect.POSSIBLE,
    )
    return Description(
        summary=f"this gradient tape stays open from one {footprint.unit} to the next",
        evidence=evidence + remedies.describe_useless_calls(case.process),
        fixes=[fix],
        call=call_at([tape]),
    )
