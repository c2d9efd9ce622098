"""Whether a job can end before its planned end, and how soon."""

from dataclasses import dataclass

from tfleak.analysis.model.progress import Progress

# Once this many rounds of the outermost loop were seen, their rate allows for shorter inner loops.
_ROUNDS_FOR_A_RATE = 2


@dataclass(frozen=True)
class EarlyEnd:
    subject: str  # such as "`fit` at train.py:20"
    soonest: float  # how far ahead the job goes in any case, in positions


def find(progress: Progress) -> EarlyEnd | None:
    depths = [depth for depth, level in enumerate(progress.levels) if level.loop.may_stop_early]
    if not depths or (depths[0] > 0 and progress.span >= _ROUNDS_FOR_A_RATE):
        return None
    loop = progress.levels[depths[0]].loop
    soonest = progress.left_of_round(depths[-1]) or 0
    if depths == [0] and progress.is_placed:
        soonest = max(soonest, loop.fewest_rounds - progress.now)
    if progress.left is not None and soonest >= progress.left:
        return None
    name = "the loop" if loop.kind == "loop" else "`fit`"
    return EarlyEnd(f"{name} at {progress.process.places.line(loop.frame)}", soonest)
