"""Growth in child processes that none shows by itself: they pile up, or each grows a bit."""

from tfleak.analysis.accounts.account import Holder
from tfleak.analysis.rules.rule import Case, Explanation, Strength, Words, rule
from tfleak.report import Kind
from tfleak.report.words import size


@rule(
    Kind.CHILDREN_PILE_UP,
    "Child processes are started and never end.",
    "Join each child; or one pool.",
)
def children_pile_up(case: Case) -> Explanation | None:
    is_theirs = case.account.holder is Holder.CHILDREN or (
        case.account.clock and not case.shape.growth
    )
    more = case.books.more_children if is_theirs else None
    if not (more and more.grows and more.gained >= case.policy.fewest_rises):
        return None
    lead, count = case.books.space.process, round(max(case.books.children))
    starts = [repeat for repeat in lead.repeats if repeat.kind == "process"]
    return Explanation(
        Strength.COUNTED,
        lambda fault: Words(
            summary="child processes are started and never end",
            evidence=[
                f"{count:,} are running, and ever more. Each takes about"
                f" {size(fault.held / count)}, with shared pages counted once."
            ],
            fix=(
                "End each one when its work is done: `with Pool() as pool:`, `close()` and"
                " `join()`, or `wait()` for a subprocess. Or make the pool or loader once, which"
                " changes results if its workers read globals that the loop changes."
            ),
            call=starts[0].call if starts else None,
        ),
        cause=["children"],
    )


@rule(
    Kind.CHILD_PROCESSES,
    "Children grow by `--min-retained` or more together, and no line of theirs accounts for it.",
    "Give them NumPy arrays; try without workers.",
)
def child_processes(case: Case) -> Explanation | None:
    if case.account.holder is not Holder.CHILDREN or not case.shape.growth:
        return None
    # Their resident memory creeps as they touch inherited pages, and they are watched only late.
    on_lines = sum(each.peak for each in case.books.accounts if each.clock)
    if case.shape.gained < max(case.policy.least_retained, on_lines):
        return Explanation(Strength.BY_ELIMINATION)
    return Explanation(
        Strength.BY_ELIMINATION,
        lambda fault: Words(
            summary="memory grows in the job's child processes",
            evidence=[
                f"Their RAM rose by {size(fault.held)}, with shared pages counted once,"
                " and was still rising.",
                "No line of theirs accounts for it. A forked worker also copies each page of its"
                " parent's Python objects that it reads.",
            ],
            fix=(
                "Keep what the workers read in NumPy arrays, not in lists of objects. If it still"
                " grows, run once without workers."
            ),
        ),
    )
