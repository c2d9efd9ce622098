"""A container with a limit, such as a deque with a maxlen: growth that will end."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

from tfleak.analysis.model.keepers import Kept
from tfleak.analysis.model.lines import place_of
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.python._advice import copy_fix, is_mostly_pinned, pinned_evidence
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.recording.events import Container, Keeper
from tfleak.report import Kind
from tfleak.report.words import a, round_down, size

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
    policy, bounds = case.policy, _bounds(case)
    covered = sum(bound.share for bound in bounds)
    if covered < policy.most:
        return None
    loose = (
        s
        for k, s in keepers.shares(case).items()
        if not k.limits and keepers.may_be_growing(case, k)
    )
    if case.shape.growth and sum(loose) >= policy.tolerance * covered:
        return None  # the same line feeds something that has no limit
    ceiling = sum(_ceiling(case, bound) * bound.share / covered for bound in bounds)
    if case.shape.growth and case.shape.gained > (1 + policy.most) * ceiling:
        return None  # the limit does not work, or is not what it seemed
    first = bounds[0].container
    limit = place_of(first.trimmed_at) if first.trimmed_at else None
    cause: list[Hashable] = [*(bound.container.id for bound in bounds), *filter(None, [limit])]
    # The parts of one record, each in a deque of its own.
    cause += ((first.kind, first.capacity, place) for place in case.neighbourhood)
    describe = partial(_words, bounds[0])
    return Explanation(Strength.PURPOSE, describe, cause=cause, ends=True, ceiling=ceiling)


def _bounds(case: Case) -> list[_Bound]:
    found = []
    shares = keepers.shares(case)
    if not shares and case.shape.has_risen:
        shares = {kept: 1 for kept in keepers.opaque_collections(case) if _is_its_pile(case, kept)}
    for kept, share in shares.items():
        if kept.limits and _holds(case, kept):
            at, container = max(kept.limits, key=lambda seen: (seen[1].items, -seen[0]))
            found.append(_Bound(at, container, kept.keeper, share))
    if not case.shape.has_risen:
        return found
    # A recording from before there were surveys does not say which line fills a container. So a
    # container is matched by its size, and only to an account that grew by degrees.
    for changes in case.process.heap.containers.values():
        at, container = max(changes, key=lambda seen: (seen[1].items, -seen[0]))
        share = container.items * container.item_bytes / max(case.gained_by(at), 1)
        if (case.account.line or case.stands_for_lines) and share <= 1 / case.policy.most:
            found.append(_Bound(at, container, None, share))
    return found


def _is_its_pile(case: Case, kept: Kept) -> bool:
    line = case.account.line
    stores_here = line and not line.places.isdisjoint(map(place_of, kept.keeper.stores))
    return bool(stores_here) or case.account.library in kept.keeper.libraries


def _holds(case: Case, kept: Kept) -> bool:
    """Whether its limit is a limit on its bytes."""
    first, last = kept.limits[0][1], kept.limits[-1][1]
    if first.kind == "slots":  # any list can have a None in it
        return len(kept.sightings) > 1 and len({seen.items for _, seen in kept.sightings}) == 1
    recedes = (last.capacity or 0) > (1 + case.policy.most) * (first.capacity or math.inf)
    items_grow = last.item_bytes > first.item_bytes / case.policy.most and case.shape.grows
    return not (recedes or items_grow)


def _ceiling(case: Case, bound: _Bound) -> float:
    container = bound.container
    if not container.capacity:
        return math.inf
    if case.stands_for_lines:
        return container.capacity * container.item_bytes / min(bound.share, 1)
    return case.at(bound.at) * container.capacity / container.items


def _smaller_capacity(case: Case, container: Container, ceiling: int, item_bytes: float) -> int:
    """Return a capacity to suggest. Where the items are the job's data, it cuts no more than half,
    unless that would still take over half of the memory limit."""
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


def _words(bound: _Bound, fault: Fault) -> Words:
    case, container, keeper = fault.cases[0], bound.container, bound.keeper
    name = f"`{keeper.reference.expression}`" if keeper else f"a bounded {container.kind}"
    subject, capacity = (
        keepers.describe_as_subject(keeper.reference) if keeper else "It",
        container.capacity,
    )
    if container.trimmed_at:
        limit = f"the limit at {case.process.places.line(container.trimmed_at)}"
        kept_to = f"to {capacity:,} items" if capacity else "to a length that tfleak cannot read"
        text = f"{subject} is kept {kept_to} by {limit}."
    elif container.kind == "slots":
        limit, text = "its length", f"{subject} has {capacity:,} slots, which are being filled in."
    else:
        argument = _LIMITS.get(container.kind, "limit")
        limit, text = (
            f"`{argument}`",
            f"{subject} is {a(container.kind)} with `{argument}={capacity}`.",
        )
    if capacity and fault.ceiling:
        each = fault.ceiling / capacity / len({other.process for other in fault.cases})
        smaller = _smaller_capacity(case, container, fault.ceiling, each)
        text += f" At {size(each)} an item, it stops growing at {size(fault.ceiling)}."
        limit += f" ({smaller:,} would take {size(smaller * each)})"
    fix = _fix(container, limit)
    evidence = [text]
    if fault.ceiling is None and capacity:
        evidence.append("That limit is so far beyond this machine's memory that it is none.")
    if keeper and is_mostly_pinned(keeper, case.policy):
        evidence.append(pinned_evidence(keeper))
        fix = copy_fix(keeper, f" in {name}")
    line = case.account.line
    return Words(
        summary=f"{name} holds {fault.extent}",
        evidence=evidence,
        fix=fix,
        call=keepers.call_to_report(case, keeper) if keeper else line.call if line else None,
        kept_by=keeper.reference.expression if keeper else None,
        remark=text,
    )
