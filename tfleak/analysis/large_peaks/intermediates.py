"""Finds a peak that is made of many like tensors, which no layer made and which were soon freed.

A model's step has a few tensors for each layer. Hundreds from one line are the results of a loop's
passes, which something keeps until the loop is over. So are a few, if each has the shape
of the largest weight and a container of the user's was seen to hold them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tfleak.analysis.accounts.account import Account
from tfleak.analysis.arbiter.peaks import LargePeak
from tfleak.analysis.large_peaks.moment import Moment, describe_origin, keeper_evidence, total_bytes
from tfleak.analysis.model.lines import place_of
from tfleak.analysis.model.timeline import Series
from tfleak.analysis.rules.rule import Description
from tfleak.analysis.sections.peaks import role_of
from tfleak.recording.events import Frame, Keeper, OpenTape, Part
from tfleak.report import Kind, Role
from tfleak.report.fixes import Advice, Effect, Fix, either
from tfleak.report.words import MIB, counted, size

# A deep model that is written without layers makes dozens of like tensors on one line.
_FEWEST_TENSORS = 100
# A step needs a few tensors for each variable: its gradient, a clipped one, and an update's terms.
_FEWEST_COPIES = 8
# A batch of activations can have the shape of a smaller weight by chance.
_LEAST_WEIGHT_BYTES = 16 * MIB
# A line's tensors have been freed once it has under this share of them.
_FREED_SHARE = 0.5
# The finding must fit on one screen.
_MAX_OTHER_LINES = 4


def find(moment: Moment) -> Iterator[LargePeak]:
    """Yield the candidates of a peak that is not inside the step of a model's layers."""
    if not moment.is_in_a_step:
        yield from _many_like_tensors(moment)
        yield from _copies_of_a_weight(moment)


def _many_like_tensors(moment: Moment) -> Iterator[LargePeak]:
    """Yield one candidate for all such tensors, if together they are a large share of the peak."""
    parts = [part for part in moment.recorded.parts if _are_many_like_tensors(part)]
    frames = [frame for frame in map(moment.frame_of, parts) if frame]
    held = total_bytes(parts)
    places = {place_of(frame) for frame in frames}
    accounts = [account for place in places for account in moment.lines_at(place)]
    if not frames or not moment.is_large(held):
        return
    keeper = moment.main_keeper(accounts)
    if keeper and keeper.items:
        return  # The rules judge what a container holds.
    levels = _levels(moment, accounts)
    if _is_freed_as_the_job_works(moment, levels, held):
        description = _describe(moment, parts, frames, _recording_tape(moment, levels, held))
        yield moment.candidate(Kind.MANY_INTERMEDIATES, description, held)


def _are_many_like_tensors(part: Part) -> bool:
    is_intermediate = role_of(part) is Role.INTERMEDIATES and part.frame is not None
    return is_intermediate and bool(part.shape) and (part.count or 0) >= _FEWEST_TENSORS


def _copies_of_a_weight(moment: Moment) -> Iterator[LargePeak]:
    """Yield a line's tensors of the largest weight's shape, if a container had many for a time."""
    parts = moment.recorded.parts
    weights = [part for part in parts if role_of(part) is Role.WEIGHTS]
    largest = max(weights, key=_bytes_each, default=None)
    if not largest or not largest.shape or _bytes_each(largest) < _LEAST_WEIGHT_BYTES:
        return
    for part in parts:
        frame = moment.frame_of(part)
        if not frame or role_of(part) is not Role.INTERMEDIATES or part.shape != largest.shape:
            continue
        if part.bytes < _FEWEST_COPIES * total_bytes(weights) or not moment.is_large(part.bytes):
            continue
        accounts = moment.lines_at(place_of(frame))
        keeper = moment.main_keeper(accounts)
        if not keeper or not keeper.items or keeper.reference.scope != "local":
            continue
        if _is_freed_as_the_job_works(moment, _levels(moment, accounts), part.bytes):
            description = _describe_copies(moment, part, frame, keeper)
            yield moment.candidate(Kind.MANY_INTERMEDIATES, description, part.bytes)


def _bytes_each(part: Part) -> float:
    return part.bytes / (part.count or 1)


def _describe_copies(moment: Moment, part: Part, frame: Frame, keeper: Keeper) -> Description:
    advice = Advice(
        f"If the tensors in `{keeper.reference.expression}` are only summed or averaged, add each"
        " to a running total as it is made. That can change the rounding.",
        effect=Effect.POSSIBLE,
    )
    tensors = counted(part.count or 0, "tensor")
    return Description(
        summary=f"{tensors} of a weight's shape are alive at once, and take {size(part.bytes)}",
        evidence=[
            f"{moment.describe_share(part.bytes)} This line had {moment.describe_tensors(part)}."
            " No layer made them, and each has the shape of the job's largest weight.",
            *describe_origin(part),
            keeper_evidence(keeper),
        ],
        fixes=[advice],
        call=moment.call_at(frame),
        kept_by=keeper.reference.expression,
    )


def _levels(moment: Moment, accounts: Sequence[Account]) -> Series:
    """Return what the accounts held together at each sample."""
    return moment.process.timeline.total(account.bytes for account in accounts)


def _is_freed_as_the_job_works(moment: Moment, levels: Series, held: float) -> bool:
    """Return whether the tensors were gone in the middle of a loop, unlike its data or a leak."""
    high = [index for index, level in enumerate(levels) if level >= _FREED_SHARE * held]
    if not high:
        return True  # They came and went between two samples.
    for phase in moment.process.phases:
        during = [index for index in high if phase.indices[0] <= index <= phase.indices[-1]]
        if during and during[-1] - during[0] >= len(during):
            return True  # There is a low sample between two high ones.
    return False


def _recording_tape(moment: Moment, levels: Series, held: float) -> Frame | None:
    """Return the line of a gradient tape that was open at a sample which saw the tensors rise."""
    changes = moment.process.timeline.indexed(OpenTape)
    ends = [at for at, _ in changes[1:]] + [len(levels)]
    for (opened, tape), closed in zip(changes, ends, strict=False):
        highest = max(levels[opened:closed], default=0)
        if tape.frame and highest >= _FREED_SHARE * held and highest > levels[max(opened - 1, 0)]:
            return tape.frame
    return None


def _describe(
    moment: Moment, parts: Sequence[Part], frames: Sequence[Frame], tape: Frame | None
) -> Description:
    held = total_bytes(parts)
    tensors = counted(sum(part.count or 0 for part in parts), "intermediate tensor")
    locations = moment.process.locations
    # A part has the like tensors of all ops on its line, so its one op's name is left out.
    largest = moment.describe_tensors(replace(parts[0], op=None))
    made = f"No layer made them. This line had {largest}."
    other_lines = list(dict.fromkeys(map(locations.line, frames)))[1:]
    if other_lines:
        made += f" Others are from {', '.join(other_lines[:_MAX_OTHER_LINES])}."

    fixes: list[Fix]
    if tape:
        cause = (
            f"The gradient tape at {locations.line(tape)} was recording as they piled up. A tape"
            " keeps what the backward pass would need from each op, in every pass of a loop, and"
            " even inside a `tf.custom_gradient` function."
        )
        fixes = either(
            Advice(
                "If no gradient has to flow through these ops, as when you supply it yourself, pass"
                " their inputs through `tf.stop_gradient`, or run them under"
                " `tape.stop_recording()`. That changes results if one does.",
                effect=Effect.POSSIBLE,
            ),
            Advice("give each part of the loop a tape of its own, and add up the gradients."),
        )
    else:
        cause = "They were freed again, but tfleak did not see what kept them until then."
        fixes = [
            Advice(
                "Find what keeps the result of each pass, such as a list or the computation of a"
                " gradient, and work through the loop in parts."
            )
        ]
    return Description(
        summary=f"{tensors} are alive at once, and take {size(held)}",
        evidence=[f"{moment.describe_share(held)} {made}", cause],
        fixes=fixes,
        call=moment.call_at(frames[0]),
    )
