"""A container with no limit of its own that fills as the job runs, and stops or is emptied."""

from functools import partial

from tfleak.analysis.accounts.segmenter import Form
from tfleak.analysis.model import effects
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.recording.events import Keeper
from tfleak.report import Kind
from tfleak.report.words import size


@rule(
    Kind.FILLED_CONTAINER,
    "A container that filled as the job ran and then stopped, that is emptied and filled again, or"
    " that one pass fills so as to join it into an array.",
    "Store its items more compactly. Bounding it can change results.",
)
def filled_container(case: Case) -> Explanation | None:
    shape, phase = case.shape, case.shape.phase
    shares = keepers.shares(case) if shape.has_risen or shape.jumps > 1 else {}
    own = [kept for kept in shares if kept.keeper.items and not keepers.is_in_tensorflow(kept)]
    if not phase or sum(shares[kept] for kept in own) < case.policy.most:
        return None
    keeper = own[0].keeper
    is_one_pass = not (phase.trains or phase.steps) and case.process.has_exited
    is_collected = is_one_pass and keeper.use == "joined"
    if shape.growth and not is_collected:
        return None
    if shape.growth:
        ceiling, story = case.at(shape.end), "collects {held}, to be joined into one array."
        strength = Strength.PURPOSE if not phase.is_preparation else Strength.PRESUMED
        describe = partial(_words, keeper, story)
        return Explanation(strength, describe, cause=[keeper.id], ends=True, ceiling=ceiling)
    story = {
        Form.SAWTOOTH: "fills to {held} and is emptied, again and again.",
        Form.FILLING: "has {held}, and fills ever more slowly.",
    }.get(shape.form, "filled as the job ran, and stopped at {held}.")
    strength = Strength.COUNTED if keepers.holds_tensorflow_object(own[0]) else Strength.SEEN
    return Explanation(strength, partial(_words, keeper, story), cause=[k.keeper.id for k in own])


def _words(keeper: Keeper, story: str, fault: Fault) -> Words:
    name = keeper.reference.expression
    text = f"{keepers.describe_as_subject(keeper.reference)} {story.format(held=size(fault.held))}"
    fix = (
        f"If that is too much, store the items of `{name}` more compactly, or bound it, as"
        f" `functools.lru_cache(maxsize=...)` does. {effects.DROPPING}"
    )
    if fault.shape.growth:
        fix = (
            "The data is in memory twice while it is joined. If that is too much, make the array"
            " first and fill it in, or write each part to a file."
        )
    return Words(
        summary=f"`{name}` holds {fault.extent}",
        evidence=[
            text,
            f"It is {keepers.describe_type(keeper)}. With more data, it would be larger.",
        ],
        fix=fix,
        call=keepers.call_to_report(fault.cases[0], keeper),
        kept_by=name,
        remark=text,
    )
