"""Rules about Python objects that keep what a line allocates."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from tfleak.analysis.accounts.shapes import Form
from tfleak.analysis.model import remedies
from tfleak.analysis.model.keepers import KeeperHistory
from tfleak.analysis.model.lines import LineUsage, Place, place_of
from tfleak.analysis.rules import facts, keepers
from tfleak.analysis.rules.python._keeper_fixes import advise_on_keeper, is_mostly_pinned, kind_of
from tfleak.analysis.rules.rule import (
    Case,
    Description,
    Explanation,
    Footprint,
    Rule,
    Strength,
    rule,
)
from tfleak.report import Kind
from tfleak.report.fixes import Advice
from tfleak.report.words import counted, size

# Keepers that grow

# A keeper with less than this share of the largest one's bytes is no part of the cause.
_LESSER_KEEPER_SHARE = 0.25
# A finding must fit on one screen.
_MAX_OTHER_KEEPERS = 3
_MAX_OTHER_LINES = 2
# A survey can come just before or just after an item is added, so fewer items give no pace.
_FEWEST_ITEMS_FOR_A_PACE = 4
# That also makes a pace of this many items or more inexact.
_APPROXIMATE_PACE = 20


def _retention_rule(kind: Kind, cause: str, fix: str) -> Rule:
    """Build the rule for growth whose main keeper is of this kind."""

    def explain(case: Case) -> Explanation | None:
        if not case.shape.growth:
            return None
        found, strength = _find_keepers(case)
        if not found or kind_of(found[0].keeper) is not kind:
            return None
        describe = partial(_describe_retention, found)
        keys: list[Hashable] = []
        for history in found:
            keys.extend(_grouping_keys(case, history))
        is_waste = kind in (Kind.STORED_EXCEPTIONS, Kind.PINNED_VIEWS) and strength is Strength.SEEN
        phase = case.shape.phase
        if is_waste and phase is not None and phase.is_preparation:
            # Data that is loaded once stops growing, however wasteful it is.
            ceiling = case.account.bytes[case.shape.end]
            return Explanation(Strength.FLAW, describe, group_keys=keys, ends=True, ceiling=ceiling)
        return Explanation(strength, describe, group_keys=keys)

    return Rule(kind, cause, fix, explain)


python_retention = _retention_rule(
    Kind.PYTHON_RETENTION,
    cause="A container, closure, generator, cache or global keeps what a line allocates.",
    fix="Store less, or set a limit.",
)
keras_hoarding = _retention_rule(
    Kind.KERAS_HOARDING,
    cause="Your Keras callback, layer or metric stores tensors.",
    fix="Store numbers.",
)
stored_exceptions = _retention_rule(
    Kind.STORED_EXCEPTIONS,
    cause="A stored exception keeps the local variables in its traceback.",
    fix="Store `error.with_traceback(None)`.",
)
ever_more_views = _retention_rule(
    Kind.PINNED_VIEWS,
    cause="Small slices keep whole arrays or tensors alive.",
    fix="Call `.copy()` on each slice.",
)


def _find_keepers(case: Case) -> tuple[list[KeeperHistory], Strength]:
    """Return the growing keepers of the account, main one first, and the evidence's strength."""
    policy, line = case.policy, case.account.line
    shares = {
        history: share
        for history, share in keepers.shares(case).items()
        if keepers.may_be_growing(case, history) and not keepers.is_in_tensorflow(history)
    }
    if sum(shares.values()) >= policy.cause_share:
        shares = _without_emptied(case, shares)
        min_share = _LESSER_KEEPER_SHARE * max(shares.values())
        found = [history for history, share in shares.items() if share >= min_share]
        found.sort(key=lambda history: bool(history.limits))  # Those with no limit come first.
        strength = Strength.SEEN if _holds_plain_user_data(case, found[0]) else Strength.COUNTED
        return found, strength
    for history, share in shares.items():
        if _is_small_part_of(case, history, share):
            return [history], Strength.ALONGSIDE
    # A survey sees only the Python side of a library's objects, so go by their growing number.
    for history in keepers.opaque_collections(case):
        stores_here = line and not line.places.isdisjoint(map(place_of, history.keeper.stores))
        if history in shares or stores_here or case.account.library in history.keeper.libraries:
            return [history], Strength.COUNTED
    for history in keepers.opaque_collections(case):
        if case.covers_all_lines or (
            case.allocated_by_tensorflow and keepers.holds_tensorflow_object(history)
        ):
            return [history], Strength.BY_ELIMINATION
    return [], Strength.PRESUMED


def _is_small_part_of(case: Case, history: KeeperHistory, share: float) -> bool:
    """Return whether the account is a small part of a keeper of native memory.

    A search samples by bytes, so beside a figure's canvas it has few samples of the figure's other
    lines, and can find much less of them than there is.
    """
    sample, keeper = history.weighed
    if share < _LESSER_KEEPER_SHARE or not keepers.native_type(history):
        return False
    return case.gained_by(sample) < _LESSER_KEEPER_SHARE * keeper.bytes


def _without_emptied(case: Case, shares: dict[KeeperHistory, float]) -> dict[KeeperHistory, float]:
    """Leave out the keepers that are emptied again, if the others account for the lasting growth.

    One line can feed both a list that each epoch starts afresh and a list that is never emptied.
    """
    lasting = {}
    share_of_growth = 0.0
    for history, share in shares.items():
        if history.earlier and not keepers.is_emptied(case, history):
            lasting[history] = share
            sample, _ = history.weighed
            gained = case.gained_by(sample)
            share_of_growth += share * max(gained / max(case.shape.gained, 1), 1)
    if share_of_growth < _LESSER_KEEPER_SHARE:
        return shares
    return {
        history: share
        for history, share in shares.items()
        if history in lasting or not keepers.is_emptied(case, history)
    }


def _holds_plain_user_data(case: Case, history: KeeperHistory) -> bool:
    """Return whether the keeper is the user's, and no library or TensorFlow object is involved."""
    if (
        not history.is_user_owned
        or history.keeper.inside
        or keepers.holds_tensorflow_object(history)
    ):
        return False
    return not (history.keeper.link == "library" and case.allocated_by_tensorflow)


def _grouping_keys(case: Case, history: KeeperHistory) -> Iterator[Hashable]:
    """Yield the keys by which accounts are grouped into one finding for this keeper.

    Containers of one type and length on nearby lines, such as states and actions, are one record.
    """
    keeper = history.keeper
    yield keeper.id
    if keeper.items:
        for place in case.nearby_lines:
            yield keeper.type, history.fullest_sample, keeper.items, place


def _describe_retention(found: Sequence[KeeperHistory], footprint: Footprint) -> Description:
    case = footprint.main_case
    keeper = found[0].keeper
    name = keeper.reference.expression
    call = keepers.call_to_report(case, keeper)
    store = keepers.nearest_store(keeper, call)
    evidence = [_describe_main_keeper(case, found[0], footprint)]
    if store and call and place_of(store) != place_of(call.frames[0]):
        evidence.append(f"{case.process.locations.quoted(store)} adds to it.")
    advice, fix = advise_on_keeper(case.process, found[0], store)
    evidence.extend(advice)
    min_gain = case.policy.mention_share * footprint.held
    large_cases = [member for member in footprint.cases if member.shape.gained > min_gain]
    evidence.extend(_describe_other_keepers(large_cases, name))
    evidence.extend(_describe_other_lines(large_cases, case.account.name))
    evidence.extend(remedies.describe_useless_calls(case.process))
    summary = f"`{name}` keeps what this line allocates" if call else f"`{name}` keeps growing"
    if sum(keepers.shares(case).values()) < case.policy.cause_share:
        evidence.append(
            "tfleak could not measure its items, and suspects it because their number grows."
        )
        if call:
            summary = f"`{name}` probably keeps what this line allocates"
    return Description(
        summary=summary,
        evidence=evidence,
        fixes=[fix],
        call=call,
        kept_by=name,
    )


def _describe_other_keepers(cases: Sequence[Case], main_name: str) -> list[str]:
    """Return a sentence that names a few other containers that grow, if there are any."""
    names = []
    for case in cases:
        found, _ = _find_keepers(case)
        for history in found:
            name = history.keeper.reference.expression
            if history.keeper.items and name != main_name and name not in names:
                names.append(name)
    if not names:
        return []
    listed = ", ".join(f"`{name}`" for name in names[:_MAX_OTHER_KEEPERS])
    return [f"The same goes for {listed}."]


def _describe_other_lines(cases: Sequence[Case], main_name: str) -> list[str]:
    """Return a sentence for each of the largest other lines, the smaller one first."""
    gained_by_name = {}
    for case in reversed(cases):
        if case.account.name != main_name:
            gained_by_name[case.account.name] = case.shape.gained
    largest = list(gained_by_name.items())[-_MAX_OTHER_LINES:]
    return [f"It also keeps {size(gained)} from {name}." for name, gained in largest]


def _describe_main_keeper(case: Case, history: KeeperHistory, footprint: Footprint) -> str:
    """Return a sentence on what the keeper is, and how fast it gains items."""
    keeper = history.keeper
    name = keepers.describe_reference(keeper.reference)
    contents = keepers.describe_contents(keeper)
    if keeper.inside:
        return f"It is kept inside {name}: {contents}."
    subject = keepers.describe_as_subject(keeper.reference)
    if keeper.items is None:
        if history.earlier:
            return f"{subject} is {contents} that gets larger."
        return f"{subject} is {contents}."
    if keeper.link == "chain":
        return f"It is kept by {name}: {contents}."
    pace = _describe_pace(case, history, footprint.unit)
    if _to_lead_sample(case, history.fullest_sample) >= case.shape.end:
        return f"{subject} is {contents}{pace}."
    return f"{subject} was {contents} when last seen{pace}."


def _describe_pace(case: Case, history: KeeperHistory, per: str) -> str:
    """Return a clause such as ", and gains 1 each step", or "" if that rate is unknown."""
    phase = case.shape.phase
    if not phase or all(axis.unit != per for axis in phase.axes):
        return ""
    items_gained = history.keeper.items or 0
    if history.earlier:
        earlier_sample, earlier_keeper = history.earlier
        start = _to_lead_sample(case, earlier_sample)
        items_gained -= earlier_keeper.items or 0
    elif case.account.is_worker or not phase.seen_from_start:
        return ""
    else:
        start = max(case.shape.onset - 1, 0)
    if items_gained < _FEWEST_ITEMS_FOR_A_PACE:
        return ""
    repetitions = phase.repetitions_between(
        per, start, _to_lead_sample(case, history.fullest_sample)
    )
    if not repetitions:
        return ""
    repetitions_per_item = round(repetitions / items_gained)
    if repetitions_per_item > 1:
        return f", and gains 1 every {counted(repetitions_per_item, per)}"
    pace = round(items_gained / repetitions)
    if pace >= _APPROXIMATE_PACE:
        two_digits = round(pace, 2 - len(str(pace)))
        return f", and gains about {two_digits:,} each {per}"
    return f", and gains {pace} each {per}"


def _to_lead_sample(case: Case, sample: int) -> int:
    """Convert a sample index of the account's own process to one of the lead process."""
    time = case.process.timeline.times[sample]
    return bisect_left(case.breakdown.space.process.timeline.times, time)


# Small slices that keep large arrays alive, and are no longer added to


@rule(Kind.PINNED_VIEWS, cause=ever_more_views.cause, fix=ever_more_views.fix)
def pinned_views(case: Case) -> Explanation | None:
    if case.shape.growth:
        return None
    history = _find_keeper_of_views(case)
    if history is None:
        return None
    keeper = history.keeper
    name = keeper.reference.expression
    call = keepers.call_to_report(case, keeper)
    evidence, fix = advise_on_keeper(case.process, history, keepers.nearest_store(keeper, call))
    reference = keepers.describe_reference(keeper.reference)
    kept_by = f"They are kept by {reference}: {keepers.describe_contents(keeper)}."
    return Explanation(
        Strength.FLAW,
        lambda footprint: Description(
            summary=f"slices in `{name}` keep {size(footprint.held)} of whole arrays alive",
            evidence=[kept_by, *evidence],
            fixes=[fix],
            states_size=True,
            call=call,
            kept_by=name,
        ),
        group_keys=[keeper.id],
    )


def _find_keeper_of_views(case: Case) -> KeeperHistory | None:
    """Return the user's unbounded container that holds most of the account through views."""
    for history, share in keepers.shares(case).items():
        is_candidate = (
            share >= case.policy.cause_share and history.is_user_owned and not history.limits
        )
        if is_candidate and is_mostly_pinned(history.keeper):
            return history
    return None


# Lines that grow with no keeper found


@rule(
    Kind.LINE_GROWTH,
    cause="A line's memory is never freed, and what keeps it is unknown.",
    fix="Find what stores the line's result.",
)
def line_growth(case: Case) -> Explanation | None:
    line, shape = case.account.line, case.shape
    has_grown = shape.has_risen or (shape.jumps > 1 and not case.allocated_by_tensorflow)
    if not line or not has_grown or shape.form is Form.SAWTOOTH:
        return None
    return Explanation(
        Strength.PRESUMED, partial(_describe_line_growth, line), group_keys=case.nearby_lines
    )


def _describe_line_growth(line: LineUsage, footprint: Footprint) -> Description:
    case = footprint.main_case
    locations = case.process.locations
    frames = {}
    gained_by_line = Counter[Place]()
    for member in footprint.cases:
        if member.account.line:
            frames[member.account.line.place] = member.account.line.frames[0]
            gained_by_line[member.account.line.place] += round(member.shape.gained)
    own_gain = gained_by_line.pop(line.place)

    if case.outlasts_the_job:
        evidence = [f"Of what it allocated over the run, {size(own_gain)} has never been freed."]
    else:
        evidence = [f"It grew to {size(own_gain)}, and was freed only later."]
    for place, gained in gained_by_line.most_common(_MAX_OTHER_LINES):
        if gained > case.policy.mention_share * footprint.held:
            evidence.append(
                f"The same goes for {size(gained)} from {locations.quoted(frames[place])}."
            )
    evidence.append("tfleak did not find what keeps it, so the cause is unknown.")
    evidence.extend(facts.describe(footprint))
    fix = Advice(
        "If your code stores this line's result, as in a list, dict, cache or callback, keep only"
        " what you need of it."
    )
    return Description(
        summary="memory from this line piles up",
        evidence=evidence,
        fixes=[fix, *facts.next_steps(footprint)],
        call=line.call,
    )
