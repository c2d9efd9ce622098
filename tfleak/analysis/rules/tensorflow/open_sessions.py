"""TF1 sessions, or partial runs within one, that are begun and never finished."""

from tfleak.analysis.model import remedies
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Strength, Words, rule
from tfleak.report import Kind
from tfleak.report.words import size


@rule(Kind.OPEN_SESSIONS, "TF1: sessions are opened and never closed.", "Close each.")
def open_sessions(case: Case) -> Explanation | None:
    sessions = case.repeated("session")
    opened = next((session for session in sessions if case.keeps_pace(session.alive)), None)
    if opened is None or not (case.is_tensorflows or case.stands_for_lines):
        return None

    def describe(fault: Fault) -> Words:
        count = round(max(opened.alive))
        evidence = [
            f"{count:,} sessions from this line are still open. Each has its own copy of the graph "
            f"and of every variable, about {size(fault.held / count)}."
        ]
        if "Interactive" in opened.activity.name:
            evidence.append(
                "An `InteractiveSession` lasts until it is closed, even with no name left for it."
            )
        return Words(
            summary="sessions are opened and never closed",
            evidence=evidence + remedies.in_vain(case.process),
            fix=(
                f"Use `with {case.process.api.name('Session')}() as session:`, or call `close()` on"
                " each. Or keep one session and run the initializer again."
            ),
            call=opened.call,
        )

    return Explanation(Strength.COUNTED, describe, cause=[()])


@rule(Kind.OPEN_PARTIAL_RUNS, "TF1: partial runs are begun and never finished.", "Finish each.")
def open_partial_runs(case: Case) -> Explanation | None:
    begun = case.repeated("partial-run")
    if not begun or not (case.has_tensors or case.stands_for_lines):
        return None
    words = Words(
        summary="partial runs are begun and not finished",
        evidence=[
            f"This line has set up {begun[0].count:,} partial runs. The session keeps the tensors "
            "of each until all of its feeds have been given and all of its fetches run."
        ],
        fix=(
            "Run every fetch that you name in `partial_run_setup`, each time. Or use `session.run`."
        ),
        call=begun[0].call,
    )
    return Explanation(Strength.COUNTED, lambda _: words, cause=[()])
