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
    if not phase:
        return None
    shares = keepers.shares(case) if shape.has_risen or shape.jumps > 1 else {}
    containers = [
        kept for kept in shares if kept.keeper.items and not keepers.is_in_tensorflow(kept)
    ]
    if sum(shares[kept] for kept in containers) < case.policy.cause_share:
        return None
    keeper = containers[0].keeper

    if shape.growth:
        is_one_pass = not (phase.trains or phase.steps) and case.process.has_exited
        if not is_one_pass or keeper.use != "joined":
            return None
        return Explanation(
            Strength.PRESUMED if phase.is_preparation else Strength.PURPOSE,
            partial(_describe, keeper, "collects {held}, to be joined into one array."),
            cause=[keeper.id],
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
    cause = [kept.keeper.id for kept in containers]
    return Explanation(strength, partial(_describe, keeper, template), cause=cause)


def _describe(keeper: Keeper, template: str, fault: Fault) -> Words:
    name = keeper.reference.expression
    text = (
        f"{keepers.describe_as_subject(keeper.reference)} {template.format(held=size(fault.held))}"
    )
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
