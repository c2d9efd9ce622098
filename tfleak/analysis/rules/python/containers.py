"""Rules about containers and arrays whose growth ends."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tfleak.analysis.accounts.shapes import Form
from tfleak.analysis.model.keepers import KeeperHistory
from tfleak.analysis.model.lines import place_of
from tfleak.analysis.model.timeline import Series
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.python._keeper_fixes import (
    copy_slices,
    drop_tracebacks,
    is_mostly_pinned,
    keep_fewer_items,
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
    rule,
)
from tfleak.recording.events import Container, Keeper
from tfleak.report import Kind
from tfleak.report.fix_wording import DROPPING
from tfleak.report.fixes import Advice, Effect, Fix, LowerCapacity, either
from tfleak.report.words import round_down, size, with_article

# Containers with a limit, such as a deque with a `maxlen`

# If keepers with no limit hold this much of what the bounded ones do, the line may still leak.
_UNBOUNDED_SHARE = 0.25
# A ceiling is estimated from a sample of the items. Growth to this multiple of it disproves it.
_MAX_OVERSHOOT = 1.5
# A container that is more than this many times an account's size is filled by some other line.
_MAX_SIZE_MISMATCH = 2
# A capacity that has risen by this factor between surveys is no limit.
_CAPACITY_GROWTH = 1.5
# Items vary in size, but once they have grown by this factor their number bounds nothing.
_ITEM_GROWTH = 2

_LIMITS = {"deque": "maxlen", "lru_cache": "maxsize", "queue": "maxsize"}
_LOSE_NOTHING = ("queue", "lru_cache")  # a full queue waits, and a cache computes the item again


@dataclass(frozen=True)
class _Bound:
    """A container at its fullest, with its share of the account."""

    at: int
    container: Container
    keeper: Keeper | None
    share: float


@rule(
    Kind.BOUNDED_CONTAINER,
    cause="A container with a limit, such as a replay buffer, is large.",
    fix="Store smaller items, or lower the limit.",
)
def bounded_container(case: Case) -> Explanation | None:
    policy = case.policy
    bounds = _find_bounds(case)
    covered = sum(bound.share for bound in bounds)
    if covered < policy.cause_share:
        return None
    if case.shape.growth and _unbounded_share(case) >= _UNBOUNDED_SHARE * covered:
        return None  # The same line also feeds something that has no limit.
    ceiling = sum(_ceiling(case, bound) * bound.share / covered for bound in bounds)
    if case.shape.growth and case.shape.gained > _MAX_OVERSHOOT * ceiling:
        return None  # The limit does not work, or is not what it seemed.
    first = bounds[0].container
    group_keys: list[Hashable] = [bound.container.id for bound in bounds]
    if first.trimmed_at:
        group_keys.append(place_of(first.trimmed_at))
    # Group containers of one kind and capacity on nearby lines: they hold the parts of one record.
    group_keys.extend((first.kind, first.capacity, place) for place in case.nearby_lines)
    describe = partial(_describe_bounded, bounds[0])
    return Explanation(
        Strength.PURPOSE, describe, group_keys=group_keys, ends=True, ceiling=ceiling
    )


def _unbounded_share(case: Case) -> float:
    """Return the fraction of the account that is in growing keepers with no limit."""
    return sum(
        share
        for history, share in keepers.shares(case).items()
        if not history.limits and keepers.may_be_growing(case, history)
    )


def _find_bounds(case: Case) -> list[_Bound]:
    """Return the bounded containers that hold some of the account's memory."""
    bounds = []
    shares = keepers.shares(case)
    if not shares and case.shape.has_risen:
        for history in keepers.opaque_collections(case):
            if _is_fed_by_account(case, history):
                shares[history] = 1
    for history, share in shares.items():
        if history.limits and _limit_bounds_bytes(case, history):
            sample, container = _first_at_fullest(history.limits)
            bounds.append(_Bound(sample, container, history.keeper, share))
    if not case.shape.has_risen:
        return bounds
    # A recording from before there were surveys does not say which line fills a container. So a
    # container is matched by its size, and only to an account that grew gradually.
    for changes in case.process.heap.containers.values():
        sample, container = _first_at_fullest(changes)
        share = container.items * container.item_bytes / max(case.gained_by(sample), 1)
        if (case.account.line or case.covers_all_lines) and share <= _MAX_SIZE_MISMATCH:
            bounds.append(_Bound(sample, container, None, share))
    return bounds


def _first_at_fullest(states: Sequence[tuple[int, Container]]) -> tuple[int, Container]:
    """Return the earliest (sample, container) pair at which the container had the most items."""
    return max(states, key=lambda state: (state[1].items, -state[0]))


def _is_fed_by_account(case: Case, history: KeeperHistory) -> bool:
    """Return whether the account's line stores into the keeper, or its library is in it."""
    line = case.account.line
    stores_here = line and not line.places.isdisjoint(map(place_of, history.keeper.stores))
    return bool(stores_here) or case.account.library in history.keeper.libraries


def _limit_bounds_bytes(case: Case, history: KeeperHistory) -> bool:
    """Return whether the keeper's limit on items also limits its bytes."""
    first, last = history.limits[0][1], history.limits[-1][1]
    if first.kind == "slots":
        # Any list can have a None in it, so its length must have been seen to stay the same.
        lengths = {seen.items for _, seen in history.sightings}
        return len(history.sightings) > 1 and len(lengths) == 1
    capacity_grows = (last.capacity or 0) > _CAPACITY_GROWTH * (first.capacity or math.inf)
    items_grow = last.item_bytes > _ITEM_GROWTH * _first_item_bytes(case, history)
    return not (capacity_grows or (items_grow and case.shape.grows))


def _first_item_bytes(case: Case, history: KeeperHistory) -> int:
    """Return the size of a container's items at the first complete survey, or else at the first.

    A survey that ran out of time may have weighed only some of the items, so its mean is too low.
    """
    complete = {sample for sample, survey in case.process.heap.surveys if survey.complete}
    for sample, container in history.limits:
        if sample in complete:
            return container.item_bytes
    return history.limits[0][1].item_bytes


def _ceiling(case: Case, bound: _Bound) -> float:
    """Return the account's bytes for when the container is full."""
    container = bound.container
    if not container.capacity:
        return math.inf
    if case.covers_all_lines:
        return container.capacity * container.item_bytes / min(bound.share, 1)
    return case.bytes_at(bound.at) * container.capacity / container.items


def _smaller_capacity(case: Case, container: Container, ceiling: int, item_bytes: float) -> int:
    """Return a lower capacity to suggest.

    Where the items are the job's data, it cuts no more than half, unless that would still take
    over half of the memory limit.
    """
    if container.kind in _LOSE_NOTHING:
        return round_down(case.policy.least_retained / 2 / item_bytes)
    half = (container.capacity or 0) / 2
    limit = case.account.space.limit or math.inf
    return round_down(half * min(1, limit / ceiling))


def _state_limit(case: Case, bound: _Bound) -> str:
    """Return a sentence that says what limits the container's length."""
    container, capacity = bound.container, bound.container.capacity
    subject = keepers.describe_as_subject(bound.keeper.reference) if bound.keeper else "It"
    if container.trimmed_at:
        line = case.process.locations.line(container.trimmed_at)
        kept_to = f"to {capacity:,} items" if capacity else "to a length that tfleak cannot read"
        return f"{subject} is trimmed {kept_to} at {line}."
    if container.kind == "slots":
        return f"{subject} has {capacity:,} slots, which are being filled in."
    setting = f"{_limit_argument(container)}={capacity}"
    return f"{subject} is {with_article(container.kind)} with `{setting}`."


def _limit_argument(container: Container) -> str | None:
    """Return the argument that sets the container's capacity, or None if it has none."""
    if container.trimmed_at or container.kind == "slots":
        return None
    return _LIMITS.get(container.kind, "limit")


def _item_bytes(container: Container, footprint: Footprint) -> float | None:
    """Return the size of an item in a full container, or None if its ceiling is unknown."""
    if not (container.capacity and footprint.ceiling):
        return None
    return footprint.ceiling / container.capacity / _process_count(footprint)


def _process_count(footprint: Footprint) -> int:
    return len({case.process for case in footprint.cases})


def _in_all_processes(footprint: Footprint) -> str:
    """Return the words to put after a size, if it is a sum over several processes."""
    return " in all its processes together" if _process_count(footprint) > 1 else ""


def _fixes_for_capacity(container: Container, footprint: Footprint) -> list[Fix]:
    """Offer a lower limit, after a more compact form of the items where that would lose data."""
    case = footprint.main_case
    lower = LowerCapacity(
        site=line_site(case.process, container.trimmed_at) if container.trimmed_at else None,
        container=container.kind,
        argument=_limit_argument(container),
    )
    item_bytes = _item_bytes(container, footprint)
    if item_bytes and container.capacity and footprint.ceiling:
        capacity = _smaller_capacity(case, container, footprint.ceiling, item_bytes)
        lower = replace(
            lower,
            capacity=capacity,
            bytes_after=round(capacity * item_bytes),
            saving=round(footprint.ceiling * (1 - capacity / container.capacity)),
        )
    if container.kind == "queue":
        return [lower]
    if container.kind == "lru_cache":
        return [replace(lower, effect=Effect.POSSIBLE)]
    store_less = Advice(
        "If that is too much, store each item more compactly, such as images as `uint8`."
    )
    return either(store_less, replace(lower, effect=Effect.OTHER))


def _describe_bounded(bound: _Bound, footprint: Footprint) -> Description:
    case = footprint.main_case
    container, keeper = bound.container, bound.keeper
    name = f"`{keeper.reference.expression}`" if keeper else f"a bounded {container.kind}"
    text = _state_limit(case, bound)
    item_bytes = _item_bytes(container, footprint)
    if item_bytes and footprint.ceiling:
        ceiling = size(footprint.ceiling) + _in_all_processes(footprint)
        text += f" At {size(item_bytes)} an item, it stops growing at {ceiling}."
    fixes = _fixes_for_capacity(container, footprint)
    evidence = [text]
    if footprint.ceiling is None and container.capacity:
        evidence.append(
            "That limit is far beyond this machine's memory, so it does not stop the growth."
        )
    if keeper and is_mostly_pinned(keeper):
        evidence.append(pinned_evidence(keeper))
        fixes = [copy_slices(keeper)]
    call = case.account.line.call if case.account.line else None
    if keeper:
        call = keepers.call_to_report(case, keeper)
    return Description(
        summary=f"{name} holds {footprint.describe_size()}",
        evidence=evidence,
        fixes=fixes,
        states_size=True,
        call=call,
        kept_by=keeper.reference.expression if keeper else None,
        remark=text,
    )


# Containers with no limit of their own, which stop growing or are emptied


@rule(
    Kind.FILLED_CONTAINER,
    cause="A container with no known limit stops growing, or is emptied and refilled.",
    fix="Store smaller items.",
)
def filled_container(case: Case) -> Explanation | None:
    shape, phase = case.shape, case.shape.phase
    if not phase:
        return None
    shares = keepers.shares(case) if shape.has_risen or shape.jumps > 1 else {}
    containers = [
        history
        for history in shares
        if history.keeper.items and not keepers.is_in_tensorflow(history)
    ]
    if sum(shares[history] for history in containers) < case.policy.cause_share:
        return None
    keeper = containers[0].keeper
    if is_mostly_pinned(keeper) and containers[0].is_user_owned and not containers[0].limits:
        return None  # The job wants only the slices, and the rules about views say so.

    if shape.growth:
        is_one_pass = not (phase.trains or phase.steps) and case.process.has_exited
        if not is_one_pass or keeper.use != "joined":
            return None
        return Explanation(
            Strength.PRESUMED if phase.is_preparation else Strength.PURPOSE,
            partial(_describe_filled, keeper, "collects {held}, to be joined into one array."),
            group_keys=[keeper.id],
            ends=True,
            ceiling=case.bytes_at(shape.end),
        )

    if shape.form is Form.SAWTOOTH:
        template = "fills to {held} and is emptied, again and again."
    elif shape.form is Form.FILLING:
        template = "has {held}, and fills ever more slowly."
    else:
        template = "filled as the job ran, and stopped at {held}."
    strength = Strength.COUNTED if keepers.holds_tensorflow_object(containers[0]) else Strength.SEEN
    group_keys = [history.keeper.id for history in containers]
    describe = _describe_filled if containers[0].is_user_owned else _describe_filled_by_library
    return Explanation(strength, partial(describe, keeper, template), group_keys=group_keys)


def _describe_filled(keeper: Keeper, template: str, footprint: Footprint) -> Description:
    name = keeper.reference.expression
    subject = keepers.describe_as_subject(keeper.reference)
    held = size(footprint.held) + _in_all_processes(footprint)
    text = f"{subject} {template.format(held=held)}"
    call = keepers.call_to_report(footprint.main_case, keeper)
    store = keepers.nearest_store(keeper, call)
    site = line_site(footprint.main_case.process, store) if store else None
    fix: Fix = keep_fewer_items(
        keeper,
        site,
        f"If that is too much, store the items of `{name}` more compactly, or bound it, as"
        f" `functools.lru_cache(maxsize=...)` does. {DROPPING}",
    )
    if keeper.link == "exception":
        fix = drop_tracebacks(keeper, site)
    elif footprint.shape.growth:
        fix = Advice(
            "The data is in memory twice while it is joined. If that is too much, make the array"
            " first and fill it in, or write each part to a file."
        )
    return Description(
        summary=f"`{name}` holds {footprint.describe_size()}",
        evidence=[text, f"It is {keepers.describe_type(keeper)}, and tfleak saw no limit on it."],
        fixes=[fix],
        states_size=True,
        call=call,
        kept_by=name,
        remark=text,
    )


# The local variable in which a functional model of Keras 3 keeps its layers' outputs. See
# https://github.com/keras-team/keras/blob/v3.16.0/keras/src/ops/function.py
_LAYER_OUTPUTS = "_run_through_graph.tensor_dict"


def _describe_filled_by_library(keeper: Keeper, template: str, footprint: Footprint) -> Description:
    """Describe a container that no variable of the user's leads to, so that they cannot edit it."""
    description = _describe_filled(keeper, template, footprint)
    if keeper.reference.expression == _LAYER_OUTPUTS:
        held = footprint.describe_size()
        filling = f"Keras keeps them in its own variable `{_LAYER_OUTPUTS}`."
        cause = (
            "Outside a graph, a functional model frees no layer's output until the whole call"
            " returns."
        )
        fix = Advice(
            "For inference, call `predict_on_batch`, or call the model inside a `tf.function`: a"
            " graph frees each output after its last use. Training needs most outputs for the"
            " backward pass, so use a smaller batch there, which changes results.",
            effect=Effect.POSSIBLE,
        )
        summary = f"an eager call of a Keras model keeps every layer's output, which takes {held}"
        return replace(description, summary=summary, evidence=[cause, filling], fixes=[fix])

    whose = "No variable of yours was seen to lead to it."
    if keeper.reference.scope == "library":
        whose = "It belongs to a library, and not to your code."
    fix = Advice(
        "If that is too much, give the code that fills it less work at a time, or look for a"
        " setting or a call of the library's that limits or empties it."
    )
    return replace(description, evidence=[*description.evidence, whose], fixes=[fix])


# Arrays and mappings that take up memory only as their pages are first written

# Memory counts as preallocated if it was all there this far into the rise of its resident pages.
_ALLOCATION_PERIOD = 0.25
# Later allocations of more than this share of that rise are growth of their own.
_LATE_ALLOCATION_SHARE = 0.1


@rule(
    Kind.PREALLOCATED,
    cause="An array that will not fit is being written for the first time.",
    fix="Use `np.memmap`.",
)
def preallocated(case: Case) -> Explanation | None:
    account, shape = case.account, case.shape
    if not shape.has_risen or shape.form is Form.SAWTOOTH or account.is_worker:
        return None
    allocated = _allocated_bytes(case)
    if allocated is None:
        return None
    # Use the minimum, because any one sample may have caught a step's scratch space.
    allocated_by = shape.onset + int(_ALLOCATION_PERIOD * (shape.end - shape.onset))
    early = min(allocated[allocated_by : shape.end + 1])
    if (
        allocated[shape.end] - early > _LATE_ALLOCATION_SHARE * shape.gained
        or early < account.resident[shape.end]
    ):
        return None
    return Explanation(
        Strength.PURPOSE,
        _describe_preallocated,
        group_keys=[SAME_KIND],
        ends=True,
        ceiling=allocated[shape.end],
        is_intended=True,
    )


def _allocated_bytes(case: Case) -> Series | None:
    """Return the account's bytes including untouched pages, or None if that does not apply."""
    account, process = case.account, case.process
    if account.line and account.line.with_room:
        return account.line.with_room
    if not account.untouched:
        return None
    if account.line:
        return account.bytes
    # Without the ledger, TensorFlow's pool looks like such an array, and a leak can fill that.
    if case.covers_all_lines and (process.has_ledger or not process.tensorflow):
        return account.bytes
    return None


def _describe_preallocated(footprint: Footprint) -> Description:
    case = footprint.main_case
    line = case.account.line
    array = "an array"
    if line:
        array = f"the memory that {case.process.locations.line(line.frames[0])} allocated"
    summary = "a preallocated array is still filling"
    text = f"The job's RAM rose by {size(footprint.shape.gained)} as {array} was first written to."
    if footprint.ceiling:
        summary += f", towards {size(footprint.ceiling)}"
        text += f" The rise stops at {size(footprint.ceiling)}."
    return Description(
        summary=summary,
        evidence=[
            text,
            "The system gives an array its memory page by page, so allocating it did not fail.",
        ],
        fixes=either(
            Advice("Keep it on disk with `np.memmap`."),
            Advice(
                "allocate fewer rows or a smaller dtype, which changes results: it then holds less"
                " history or less precision.",
                effect=Effect.OTHER,
            ),
        ),
        states_size=True,
        call=line.call if line else None,
        remark=text,
    )
