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
    return _kept(case, "iterator")


@rule(Kind.DATASETS_KEPT, "So is a new dataset.", "Store results, or build the dataset once.")
def datasets_kept(case: Case) -> Explanation | None:
    return _kept(case, "dataset")


def _kept(case: Case, thing: str) -> Explanation | None:
    usage, process = case.account.stage, case.process
    if not (usage and case.shape.grows):
        return None
    pile = next((each for each in case.books.piles(process) if usage.stage.id in each.stages), None)
    if pile is None:
        return None
    largest = max((case.account.space.stages[id] for id in pile.stages), key=lambda u: u.peak)
    # The data of a source or a cache belongs to the dataset; other buffers, to the iterator.
    in_dataset = largest.node.op in (*SOURCES, "Cache") and piling_up(process, largest.node.id)
    if thing != ("iterator" if pile.of_iterators and not in_dataset else "dataset"):
        return None
    return Explanation(Strength.SEEN, partial(_words, pile, thing), cause=[pile.subject])


def _words(pile: Pile, thing: str, fault: Fault) -> Words:
    case = fault.cases[0]
    largest, stages = case.account.stage, case.account.space.stages
    assert largest
    keeper = case.process.holder_of({pile.subject, *(stages[id].node.id for id in pile.stages)})
    reason = "something in the program refers to them or to something built from them"
    fix = (
        f"Find the list, dict or object that stores each {thing}, and store only the results that"
        " you need from it."
    )
    if keeper:
        name = keeper.reference.expression
        reason = f"they are kept by {keepers.describe_keeper(keeper)}"
        fix = f"Store only the results that you need in `{name}`, not the {thing}."
    once = {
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
        fix=f"{fix} {once[thing]}",
        call=pile.call if thing == "iterator" else largest.stage.call,
        stage=largest,
        kept_by=keeper.reference.expression if keeper else None,
    )
