"""A container with a limit, such as a deque with a maxlen: growth that will end."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

from tfleak.analysis.model.keepers import Kept
from tfleak.analysis.model.lines import place_of
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.python._advice import copy_fix, is_mostly_pinned, pinned_evidence
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.recording.events import Container, Keeper
from tfleak.report import Kind
from tfleak.report.words import round_down, size, with_article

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
    "A `deque(maxlen=...)`, bounded `lru_cache` or `queue.Queue`; a list or object array"
    " whose slots"
    " are being filled in; or a list or dict that your code trims.",
    "Store less in each item. Lowering the limit of a history or replay buffer changes results.",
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
    cause: list[Hashable] = [bound.container.id for bound in bounds]
    if first.trimmed_at:
        cause.append(place_of(first.trimmed_at))
    # Group containers of one kind and capacity on nearby lines: they hold the parts of one record.
    cause.extend((first.kind, first.capacity, place) for place in case.neighbourhood)
    describe = partial(_describe, bounds[0])
    return Explanation(Strength.PURPOSE, describe, cause=cause, ends=True, ceiling=ceiling)


def _unbounded_share(case: Case) -> float:
    """Return the fraction of the account that is in growing keepers with no limit."""
    return sum(
        share
        for kept, share in keepers.shares(case).items()
        if not kept.limits and keepers.may_be_growing(case, kept)
    )


def _find_bounds(case: Case) -> list[_Bound]:
    """Return the bounded containers that hold some of the account's memory."""
    bounds = []
    shares = keepers.shares(case)
    if not shares and case.shape.has_risen:
        for kept in keepers.opaque_collections(case):
            if _is_fed_by_account(case, kept):
                shares[kept] = 1
    for kept, share in shares.items():
        if kept.limits and _limit_bounds_bytes(case, kept):
            sample, container = _first_at_fullest(kept.limits)
            bounds.append(_Bound(sample, container, kept.keeper, share))
    if not case.shape.has_risen:
        return bounds
    # A recording from before there were surveys does not say which line fills a container. So a
    # container is matched by its size, and only to an account that grew gradually.
    for changes in case.process.heap.containers.values():
        sample, container = _first_at_fullest(changes)
        share = container.items * container.item_bytes / max(case.gained_by(sample), 1)
        if (case.account.line or case.stands_for_lines) and share <= _MAX_SIZE_MISMATCH:
            bounds.append(_Bound(sample, container, None, share))
    return bounds


def _first_at_fullest(states: Sequence[tuple[int, Container]]) -> tuple[int, Container]:
    """Return the earliest (sample, container) pair at which the container had the most items."""
    return max(states, key=lambda state: (state[1].items, -state[0]))


def _is_fed_by_account(case: Case, kept: Kept) -> bool:
    """Return whether the account's line stores into the keeper, or its library is in it."""
    line = case.account.line
    stores_here = line and not line.places.isdisjoint(map(place_of, kept.keeper.stores))
    return bool(stores_here) or case.account.library in kept.keeper.libraries


def _limit_bounds_bytes(case: Case, kept: Kept) -> bool:
    """Return whether the keeper's limit on items also limits its bytes."""
    first, last = kept.limits[0][1], kept.limits[-1][1]
    if first.kind == "slots":  # any list can have a None in it
        return len(kept.sightings) > 1 and len({seen.items for _, seen in kept.sightings}) == 1
    capacity_grows = (last.capacity or 0) > _CAPACITY_GROWTH * (first.capacity or math.inf)
    items_grow = last.item_bytes > _ITEM_GROWTH * first.item_bytes and case.shape.grows
    return not (capacity_grows or items_grow)


def _ceiling(case: Case, bound: _Bound) -> float:
    """Return the account's bytes for when the container is full."""
    container = bound.container
    if not container.capacity:
        return math.inf
    if case.stands_for_lines:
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


def _fix(container: Container, limit: str) -> str:
    if container.kind == "queue":
        return f"Lower {limit}. Whatever fills it then waits for room, unless it uses `put_nowait`."
    if container.kind == "lru_cache":
        return (
            f"Lower {limit}. That changes results only if the function can give another answer when"
            " it runs again."
        )
    return (
        "If that is too much, store each item more compactly, such as images as `uint8`. Or lower"
        f" {limit}, which changes results: whatever reads or samples it has less history."
    )


def _describe_limit(case: Case, bound: _Bound) -> tuple[str, str]:
    """Return a name for the container's limit, and a sentence that states the limit."""
    container, capacity = bound.container, bound.container.capacity
    subject = keepers.describe_as_subject(bound.keeper.reference) if bound.keeper else "It"
    if container.trimmed_at:
        limit = f"the limit at {case.process.places.line(container.trimmed_at)}"
        kept_to = f"to {capacity:,} items" if capacity else "to a length that tfleak cannot read"
        return limit, f"{subject} is kept {kept_to} by {limit}."
    if container.kind == "slots":
        return "its length", f"{subject} has {capacity:,} slots, which are being filled in."
    argument = _LIMITS.get(container.kind, "limit")
    return (
        f"`{argument}`",
        f"{subject} is {with_article(container.kind)} with `{argument}={capacity}`.",
    )


def _describe(bound: _Bound, fault: Fault) -> Words:
    case = fault.cases[0]
    container, keeper = bound.container, bound.keeper
    name = f"`{keeper.reference.expression}`" if keeper else f"a bounded {container.kind}"
    limit, text = _describe_limit(case, bound)
    if container.capacity and fault.ceiling:
        process_count = len({other.process for other in fault.cases})
        item_bytes = fault.ceiling / container.capacity / process_count
        smaller = _smaller_capacity(case, container, fault.ceiling, item_bytes)
        text += f" At {size(item_bytes)} an item, it stops growing at {size(fault.ceiling)}."
        limit += f" ({smaller:,} would take {size(smaller * item_bytes)})"
    fix = _fix(container, limit)
    evidence = [text]
    if fault.ceiling is None and container.capacity:
        evidence.append("That limit is so far beyond this machine's memory that it is none.")
    if keeper and is_mostly_pinned(keeper):
        evidence.append(pinned_evidence(keeper))
        fix = copy_fix(keeper, f" in {name}")
    call = case.account.line.call if case.account.line else None
    if keeper:
        call = keepers.call_to_report(case, keeper)
    return Words(
        summary=f"{name} holds {fault.extent}",
        evidence=evidence,
        fix=fix,
        call=call,
        kept_by=keeper.reference.expression if keeper else None,
        remark=text,
    )
