"""Describes the fullest moment of one memory space, and makes candidates of its large parts."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tfleak.analysis.accounts.account import Account
from tfleak.analysis.accounts.breakdown import Breakdown
from tfleak.analysis.arbiter import locate
from tfleak.analysis.arbiter.peaks import LargePeak
from tfleak.analysis.model.keepers import bytes_from
from tfleak.analysis.model.libraries import without_install_folder
from tfleak.analysis.model.lines import Place, call_at, place_of
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.space import MemorySpace
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Description
from tfleak.analysis.sections.peaks import describe_part, role_of
from tfleak.recording.events import Call, Frame, Keeper, Part, Peak
from tfleak.report import Kind, Role, Run
from tfleak.report.words import format_location, size

# Freeing less than this share of the peak would hardly change what the job fits in.
_LARGE_SHARE = 0.2
# A peak is inside a model's step if activations and gradients are this share of it. The tensors
# that no layer made, such as a loss's, then belong to that step too.
_STEP_SHARE = 0.1
# The finding must fit on one screen.
_MAX_PARTS_LISTED = 3
_MAX_ORIGIN_FRAMES = 4
# Decorators, and the frames that only pass an op to TensorFlow, say nothing about its purpose.
_PLUMBING_FUNCTIONS = re.compile(r"error_handler|op_dispatch_handler|.*wrap.*|new_func|<.*")
_PLUMBING_FILES = re.compile(r"tensorflow(_core)?/python/(eager|framework|util|ops|autograph)/")


@dataclass(frozen=True)
class Moment:
    """The peak of one memory space."""

    breakdown: Breakdown
    run: Run

    @property
    def space(self) -> MemorySpace:
        return self.breakdown.space

    @property
    def process(self) -> Process:
        return self.space.process

    @cached_property
    def recorded(self) -> Peak:
        """The tensors and large blocks that were live. It is empty if none were recorded."""
        peaks = self.process.timeline.all(Peak)
        own = [peak for peak in peaks if peak.device == self.space.device]
        return own[-1] if own else Peak(self.space.device, 0, [], [])

    @cached_property
    def lines(self) -> list[Account]:
        """The accounts of the process's own lines."""
        accounts = self.breakdown.accounts
        return [account for account in accounts if account.line and not account.is_worker]

    @cached_property
    def is_in_a_step(self) -> bool:
        """Whether the peak is inside the step of a model that is made of layers."""
        parts = self.recorded.parts
        step_roles = (Role.ACTIVATIONS, Role.GRADIENTS)
        of_a_step = total_bytes(part for part in parts if role_of(part) in step_roles)
        return of_a_step >= _STEP_SHARE * total_bytes(parts)

    @property
    def peak_bytes(self) -> int:
        """The most that the job had of this memory, imports and all."""
        return self.space.pool.peak if self.space.pool else self.run.peak_host_bytes or 0

    @property
    def bytes_after_imports(self) -> float:
        return 0 if self.space.pool else self.breakdown.total[self.process.timeline.start]

    def is_large(self, held: float) -> bool:
        return held >= max(self.process.policy.least_retained, _LARGE_SHARE * self.peak_bytes)

    def is_large_waste(self, held: float) -> bool:
        """Return whether memory that no result needs is large beside what the job itself added."""
        added = self.peak_bytes - self.bytes_after_imports
        return held >= max(self.process.policy.least_retained, _LARGE_SHARE * added)

    def frame_of(self, part: Part) -> Frame | None:
        frames = self.recorded.frames
        return frames[part.frame] if part.frame is not None and part.frame < len(frames) else None

    def lines_at(self, place: Place) -> list[Account]:
        return [account for account in self.lines if account.line and account.line.place == place]

    def main_keeper(self, accounts: Sequence[Account]) -> Keeper | None:
        """Return an object that a survey saw holding most of these lines' peak, if there is one.

        The user's own is preferred, since its name is in the source.
        """
        lines = [account.line for account in accounts if account.line]
        least_bytes = self.process.policy.cause_share * sum(line.peak for line in lines)
        found = []
        for history in self.process.heap.histories:
            if sum(bytes_from(history.keeper, line) for line in lines) > least_bytes:
                found.append(history)
        found.sort(key=lambda history: not history.is_user_owned)
        return found[0].keeper if found else None

    def call_at(self, frame: Frame) -> Call:
        """Return a line with its callers, which are known if it has only one call path."""
        accounts = self.lines_at(place_of(frame))
        if len(accounts) == 1 and accounts[0].call:
            return accounts[0].call
        return call_at([frame])

    def candidate(self, kind: Kind, description: Description, held: float) -> LargePeak:
        return LargePeak(
            kind=kind,
            space=self.space,
            description=description,
            location=locate(self.process, description),
            held_bytes=round(held),
        )

    def describe_share(self, held: float) -> str:
        """Return a sentence that compares some bytes with the whole peak."""
        whole = "its GPU's" if self.space.pool else "the job's"
        share = min(held / max(self.peak_bytes, 1), 1)
        return f"That is {share:.0%} of {whole} peak of {size(self.peak_bytes)}."

    def list_main_parts(self, parts: Sequence[Part]) -> str:
        """Describe the first of some parts, which is the largest, and any others that matter."""
        least_bytes = self.process.policy.mention_share * total_bytes(parts)
        others = [part for part in parts[1:_MAX_PARTS_LISTED] if part.bytes >= least_bytes]
        return ", and ".join(map(self.describe_tensors, [parts[0], *others]))

    def describe_tensors(self, part: Part) -> str:
        """Describe a part, as in "8 MiB in float32 [2048, 1024], from the op `Sub`"."""
        if part.kind == "blocks":
            text = f"{size(part.bytes)} in arrays or other large blocks"
            return f"{text} (one of {size(part.largest.bytes)})" if part.largest else text
        holder = describe_part(self.process, part, self.recorded.frames)
        text = f"{size(part.bytes)} in {holder.what}"
        return f"{text}, from the op `{part.op}`" if part.op else text


def total_bytes(parts: Iterable[Part]) -> int:
    return sum(part.bytes for part in parts)


def keeper_evidence(keeper: Keeper) -> str:
    """Return a sentence that names what kept a line's memory."""
    return f"Most of it was kept by {keepers.describe_keeper(keeper)}."


def origin_of(part: Part) -> Sequence[Frame]:
    """Return the libraries' frames that allocated a part, innermost first, if they are known."""
    return part.largest.frames if part.largest else []


def describe_origin(part: Part) -> list[str]:
    """Return a sentence on the functions that led from the user's line to a part, if any did."""
    named = [
        frame for frame in origin_of(part) if not _PLUMBING_FUNCTIONS.fullmatch(frame.function)
    ]
    telling = [frame for frame in named if not _PLUMBING_FILES.search(frame.file)]
    if not named:
        return []
    # If all of them are TensorFlow's ops, the one that the user called is the most telling.
    frames = telling or named[-1:]
    innermost = frames[0]
    location = format_location(without_install_folder(innermost.file), innermost.line)
    text = f"It was allocated in `{innermost.function}` at {location}"
    public = [frame.function for frame in reversed(frames[1:]) if _is_api(frame)]
    callers = list(dict.fromkeys(public))[:_MAX_ORIGIN_FRAMES]
    if callers:
        text += f", by way of {' > '.join(f'`{name}`' for name in callers)}"
    return [f"{text}."]


def _is_api(frame: Frame) -> bool:
    return not frame.function.startswith("_")
