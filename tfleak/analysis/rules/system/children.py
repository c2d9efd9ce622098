"""Growth that no single child process shows: children accumulate, or each grows a little."""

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
    is_steady_worker = case.account.is_worker and not case.shape.growth
    if case.account.holder is not Holder.CHILDREN and not is_steady_worker:
        return None
    count_shape = case.books.more_children
    if not (count_shape and count_shape.grows and count_shape.gained >= case.policy.fewest_rises):
        return None
    lead = case.books.space.process
    count = round(max(case.books.children))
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
    # Some growth is normal. A child's resident memory creeps up as it touches inherited pages, and
    # tfleak starts to watch it only late.
    attributed_bytes = sum(account.peak for account in case.books.accounts if account.is_worker)
    if case.shape.gained < max(case.policy.least_retained, attributed_bytes):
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
