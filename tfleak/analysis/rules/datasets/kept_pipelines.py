"""Iterators or datasets that are made anew on every repetition, while the old ones are kept."""

from functools import partial

from tfleak.analysis.accounts.piles import Pile, piling_up
from tfleak.analysis.model.arithmetic import SOURCES
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.report import Kind
from tfleak.report.words import size


@rule(
    Kind.ITERATORS_KEPT,
    "A new iterator is made in each repetition, and the old ones are still referred to.",
    "Store results, not iterators.",
)
def iterators_kept(case: Case) -> Explanation | None:
    return _explain_kept(case, "iterator")


@rule(Kind.DATASETS_KEPT, "So is a new dataset.", "Store results, or build the dataset once.")
def datasets_kept(case: Case) -> Explanation | None:
    return _explain_kept(case, "dataset")


def _explain_kept(case: Case, thing: str) -> Explanation | None:
    """Explain a stage's growth by old objects that are kept. `thing` is "iterator" or "dataset"."""
    usage, process = case.account.stage, case.process
    if not (usage and case.shape.grows):
        return None
    pile = next((pile for pile in case.books.piles(process) if usage.stage.id in pile.stages), None)
    if pile is None:
        return None
    usages = [case.account.space.stages[stage_id] for stage_id in pile.stages]
    largest = max(usages, key=lambda usage: usage.peak)
    # The data of a source or a cache belongs to the dataset. Other buffers belong to the iterator.
    in_dataset = largest.node.op in (*SOURCES, "Cache") and piling_up(process, largest.node.id)
    owner = "iterator" if pile.of_iterators and not in_dataset else "dataset"
    if thing != owner:
        return None
    return Explanation(Strength.SEEN, partial(_describe, pile, thing), cause=[pile.subject])


def _describe(pile: Pile, thing: str, fault: Fault) -> Words:
    case = fault.cases[0]
    largest, stages = case.account.stage, case.account.space.stages
    assert largest
    node_ids = [stages[stage_id].node.id for stage_id in pile.stages]
    keeper = case.process.holder_of({pile.subject, *node_ids})
    reason = "something in the program refers to them or to something built from them"
    fix = (
        f"Find the list, dict or object that stores each {thing}, and store only the results that"
        " you need from it."
    )
    if keeper:
        name = keeper.reference.expression
        reason = f"they are kept by {keepers.describe_keeper(keeper)}"
        fix = f"Store only the results that you need in `{name}`, not the {thing}."
    alternatives = {
        "iterator": (
            "Or make one iterator before the loop, which changes results: it goes on where it"
            " stopped, and does not start again."
        ),
        "dataset": "If the data does not change, build the dataset once before the loop.",
    }
    return Words(
        summary=f"a new {thing} is made in every {fault.per}, and the old ones are kept",
        evidence=[
            f"{pile.alive:,} {thing}s made by this line still exist, because {reason}.",
            f"Each keeps {size(fault.held / pile.alive)}, mostly in {case.account.name}.",
        ],
        fix=f"{fix} {alternatives[thing]}",
        call=pile.call if thing == "iterator" else largest.stage.call,
        stage=largest,
        kept_by=keeper.reference.expression if keeper else None,
    )
