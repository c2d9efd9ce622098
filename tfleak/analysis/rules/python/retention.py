"""Python objects that keep what the loop allocates."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from tfleak.analysis.model import remedies
from tfleak.analysis.model.keepers import Kept
from tfleak.analysis.model.lines import place_of
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.python._advice import advise, kind_of
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Rule, Strength, Words
from tfleak.report import Kind
from tfleak.report.words import counted, size


def _retention(kind: Kind, cause: str, fix: str) -> Rule:
    def explain(case: Case) -> Explanation | None:
        found, strength = _keepers_of(case) if case.shape.growth else ([], Strength.PRESUMED)
        if not found or kind_of(found[0].keeper, case.policy) is not kind:
            return None
        is_waste = kind in (Kind.STORED_EXCEPTIONS, Kind.PINNED_VIEWS) and strength is Strength.SEEN
        # What is loaded once has an end, however wasteful it is.
        phase = case.shape.phase
        ends = is_waste and phase is not None and phase.is_preparation
        return Explanation(
            Strength.FLAW if ends else strength,
            partial(_words, found),
            cause=[key for kept in found for key in _identity(case, kept)],
            ends=ends,
            ceiling=case.account.bytes[case.shape.end] if ends else None,
        )

    return Rule(kind, cause, fix, explain)


python_retention = _retention(
    Kind.PYTHON_RETENTION,
    "A container, attribute, closure, default argument, generator, unbounded `lru_cache` or library"
    " global keeps what a line allocates.",
    "Store less, or bound it.",
)
keras_hoarding = _retention(
    Kind.KERAS_HOARDING, "Your Keras callback, layer or metric stores tensors.", "Store numbers."
)
stored_exceptions = _retention(
    Kind.STORED_EXCEPTIONS,
    "An exception keeps its traceback, and so every local variable on it.",
    "Store `repr(error)`.",
)
ever_more_views = _retention(
    Kind.PINNED_VIEWS, "Small slices keep whole arrays or tensors.", "`.copy()` each slice."
)


def _keepers_of(case: Case) -> tuple[list[Kept], Strength]:
    policy, line = case.policy, case.account.line
    shares = {
        kept: share
        for kept, share in keepers.shares(case).items()
        if keepers.may_be_growing(case, kept) and not keepers.is_in_tensorflow(kept)
    }
    if sum(shares.values()) >= policy.most:
        found = [kept for kept in shares if shares[kept] >= policy.tolerance * max(shares.values())]
        found.sort(key=lambda kept: bool(kept.limits))
        is_plain = found[0].is_users and not found[0].keeper.inside
        is_plain &= not keepers.holds_tensorflow_object(found[0])
        is_plain &= not (found[0].keeper.link == "library" and case.is_tensorflows)
        return found, Strength.SEEN if is_plain else Strength.COUNTED
    # A survey sees only the Python side of a library's objects, so their number speaks for them.
    for kept in keepers.opaque_collections(case):
        stores_here = line and not line.places.isdisjoint(map(place_of, kept.keeper.stores))
        if kept in shares or stores_here or case.account.library in kept.keeper.libraries:
            return [kept], Strength.COUNTED
    for kept in keepers.opaque_collections(case):
        if case.stands_for_lines or (case.is_tensorflows and keepers.holds_tensorflow_object(kept)):
            return [kept], Strength.BY_ELIMINATION
    return [], Strength.PRESUMED


def _identity(case: Case, kept: Kept) -> Iterator[Hashable]:
    """Like containers that are filled together, such as states and actions, are one record."""
    keeper = kept.keeper
    yield keeper.id
    for place in case.neighbourhood if keeper.items else ():
        yield keeper.type, kept.at, keeper.items, place


def _words(found: Sequence[Kept], fault: Fault) -> Words:
    case, kept, keeper = fault.cases[0], found[0], found[0].keeper
    places, name = case.process.places, keeper.reference.expression
    call = keepers.call_to_report(case, keeper)
    store = keepers.nearest_store(keeper, call)
    evidence = [_who_keeps(case, kept, fault)]
    if store and call and place_of(store) != place_of(call.frames[0]):
        evidence.append(f"{places.quoted(store)} adds to it.")
    advice, fix = advise(case.process, keeper, store)
    large = [c for c in fault.cases if c.shape.gained > case.policy.minor * fault.held]
    others = (k.keeper for c in large for k in _keepers_of(c)[0] if k.keeper.items)
    names = [f"`{n}`" for n in dict.fromkeys(k.reference.expression for k in others) if n != name]
    advice += [f"The same goes for {', '.join(names[:3])}."] if names else []
    lines = {c.account.name: c for c in reversed(large) if c.account.name != case.account.name}
    advice += (
        f"It also keeps {size(c.shape.gained)} from {at}." for at, c in [*lines.items()][-2:]
    )
    return Words(
        summary=f"`{name}` keeps what this line allocates" if call else f"`{name}` keeps growing",
        evidence=evidence + advice + remedies.in_vain(case.process),
        fix=fix,
        call=call,
        kept_by=name,
    )


def _who_keeps(case: Case, kept: Kept, fault: Fault) -> str:
    keeper = kept.keeper
    name, contents = keepers.describe_reference(keeper.reference), keepers.describe_contents(keeper)
    if keeper.inside:
        return f"It is kept inside {name}: {contents}."
    subject = keepers.describe_as_subject(keeper.reference)
    if keeper.items is None:
        return f"{subject} is {contents} that gets larger."
    if keeper.link == "chain":
        return f"It is kept by {name}: {contents}."
    pace = _pace(case, kept, fault.per)
    if _on_clock(case, kept.at) >= case.shape.end:
        return f"{subject} is {contents}{pace}."
    return f"{subject} was {contents} when last seen{pace}."


def _pace(case: Case, kept: Kept, per: str) -> str:
    """Such as ", and gains 1 each step". Empty if its number of items is not what grows."""
    phase, (then, earlier) = case.shape.phase, kept.earlier or (0, None)
    then = _on_clock(case, then) if earlier else max(case.shape.onset - 1, 0)
    more = (kept.keeper.items or 0) - ((earlier and earlier.items) or 0)
    if not phase or more <= 0 or all(axis.unit != per for axis in phase.axes):
        return ""
    passed = phase.repetitions_between(per, then, _on_clock(case, kept.at))
    if not passed or (not earlier and (case.account.clock or not phase.seen_from_start)):
        return ""
    if (every := round(passed / more)) > 1:
        return f", and gains 1 every {counted(every, per)}"
    return f", and gains {round(more / passed):,} each {per}"


def _on_clock(case: Case, sample: int) -> int:
    return bisect_left(case.books.space.process.timeline.times, case.process.timeline.times[sample])
