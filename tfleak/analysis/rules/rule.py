"""The interface between the rules and the arbiter.

A rule is given a `Case` (one account) and returns an `Explanation`, or None if it does not apply.
The arbiter picks the strongest explanation of each account, groups the accounts that share a cause
and measures each group's `Footprint`. The explanation then turns that into a `Description`, from
which the finding is made.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum, auto

from tfleak.analysis.accounts.account import Account, Holder
from tfleak.analysis.accounts.breakdown import Breakdown
from tfleak.analysis.accounts.shapes import Form, Shape
from tfleak.analysis.model.activities import RepeatedCall
from tfleak.analysis.model.call_names import name_in_source
from tfleak.analysis.model.lines import AllocationStacks, Place
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import StageUsage
from tfleak.analysis.model.timeline import Series
from tfleak.analysis.policy import Policy
from tfleak.recording.events import Call, Frame, Node
from tfleak.recording.events.kinds import ActivityKind
from tfleak.report import Kind
from tfleak.report.fixes import Fix, Site
from tfleak.report.words import size

# An account that ends with this share of its peak has lost only its temporaries.
_STILL_HELD_SHARE = 0.75


class Strength(IntEnum):
    """The kind of evidence that an explanation rests on, weakest first."""

    PRESUMED = auto()  # Only the kind of account and its shape suggest the cause.
    BY_ELIMINATION = auto()  # Other causes were looked for and not found.
    ALONGSIDE = auto()  # Something that could keep the memory accumulates at the same pace.
    COUNTED = auto()  # As ALONGSIDE, and it is made or stored on the account's own line.
    OWN_CALL = auto()  # The account's own call is known to keep memory.
    SEEN = auto()  # A heap survey saw the keeper, with the account's bytes in it.
    PURPOSE = auto()  # The memory is kept for a reason, or up to a limit.
    CONTRADICTION = auto()  # The measurements contradict any limit that it seems to have.
    FLAW = auto()  # The bytes themselves are of no use, whatever they are kept for.


@dataclass(frozen=True)
class Case:
    """The account that a rule is asked to explain, with access to the rest of the evidence."""

    account: Account
    breakdown: Breakdown

    @property
    def process(self) -> Process:
        return self.account.space.process

    @property
    def policy(self) -> Policy:
        return self.process.policy

    @property
    def shape(self) -> Shape:
        """Return how the account's size changed over the run."""
        return self.account.shape

    @property
    def on_gpu(self) -> bool:
        return self.account.space.pool is not None

    @property
    def covers_all_lines(self) -> bool:
        """Return whether this account has the memory of all the job's lines, in one sum.

        That is the unexplained account of a run in which lines were not measured.
        """
        return self.account.holder is Holder.UNEXPLAINED and not self.account.space.has_lines

    @property
    def allocated_by_tensorflow(self) -> bool:
        """Return whether TensorFlow or Keras allocated most of the account's memory."""
        line = self.account.line
        return bool(line and line.tensor_share + line.framework_share >= self.policy.cause_share)

    @property
    def has_tensors(self) -> bool:
        """Return whether most of the account's memory is in tensors."""
        return bool(self.account.line and self.account.line.tensor_share >= self.policy.cause_share)

    @property
    def stacks(self) -> AllocationStacks:
        """Return the stacks that allocated the line's memory.

        They are empty unless the line grew with no Python object to keep its memory.
        """
        line = self.account.line
        stacks = self.process.stacks.get(line.id) if line else None
        return stacks or AllocationStacks({})

    @property
    def outlasts_the_job(self) -> bool:
        """Return whether nearly all of the memory is still held at the last sample.

        Memory that is freed when the job's functions return was kept by those functions, whether
        or not a survey saw that.
        """
        return self.bytes_at(-1) >= _STILL_HELD_SHARE * self.account.peak

    @property
    def nearby_lines(self) -> list[Place]:
        """Return the account's source line and the next few lines.

        Two accounts whose lines are close together have one of these places in common.
        """
        if not self.account.line:
            return []
        file, number = self.account.line.place
        return [(file, number + offset) for offset in range(self.policy.nearby_lines + 1)]

    def bytes_at(self, sample: int) -> float:
        """Return the account's bytes at a sample of its own process, such as a survey's sample."""
        return self.account.bytes_at_own_samples[sample]

    def gained_by(self, sample: int) -> float:
        """Return the bytes that the account gained from the start of its rise to this sample."""
        onset = self.shape.onset
        baseline: float = 0
        if self.shape.has_risen and not self.account.is_worker and onset > 1:
            baseline = min(self.account.bytes[onset - 1 : onset + 1])
        return self.bytes_at(sample) - baseline

    def keeps_pace(self, counts: Series) -> bool:
        """Return whether a series from the account's process rises as long as the account does."""
        counts_shape = self.breakdown.shape_during_rise(self.account, counts)
        if counts_shape.form in (Form.GROWING, Form.UNEVEN):
            return True
        return counts_shape.has_risen and not self.shape.grows

    def repeated(self, *kinds: ActivityKind) -> list[RepeatedCall]:
        """Return the calls of these kinds that recurred as the account rose, commonest first."""
        if not self.shape.has_risen or not (self.account.line or self.covers_all_lines):
            return []
        repeated_calls = []
        for repeated in self.process.repeated_calls:
            is_frequent = repeated.count >= self.policy.fewest_rises
            if is_frequent and repeated.kind in kinds and self.keeps_pace(repeated.made):
                repeated_calls.append(repeated)
        return repeated_calls

    def calls_at_line(self, repeated_calls: Sequence[RepeatedCall]) -> list[RepeatedCall]:
        """Return those of the repeated calls that the account's line makes or runs within."""
        line = self.account.line
        if not line:
            return []
        return [repeated for repeated in repeated_calls if repeated.place in line.places]


@dataclass(frozen=True)
class Footprint:
    """The memory that one cause holds: its accounts, and the arbiter's figures for their sum."""

    cases: Sequence[Case]  # the main one first, and then by size
    shape: Shape
    held: int
    ceiling: int | None
    is_filling: bool

    @property
    def main_case(self) -> Case:
        """Return the case whose explanation describes them all, which is usually the largest."""
        return self.cases[0]

    @property
    def unit(self) -> str:
        """Return the unit of repetition that growth is measured in, such as "epoch"."""
        growth = self.shape.growth or self.main_case.shape.growth
        return growth.per if growth else "repetition"

    def describe_size(self) -> str:
        """Describe the size, for example as "40 MiB and is still filling, towards 2 GiB"."""
        text = size(self.held)
        if self.is_filling:
            text += " and is still filling"
            if self.ceiling:
                text += f", towards {size(self.ceiling)}"
        return text


@dataclass(frozen=True, kw_only=True)
class Description:
    """What a finding says and recommends, and the code that it points to."""

    summary: str
    evidence: list[str]
    fixes: Sequence[Fix]  # the best first
    call: Call | None = None  # The source location to show.
    states_size: bool = False  # The summary gives the size, so none has to be added to it.
    starts_with_name: bool = False  # The summary begins with a stage's name, in its own case.
    stage: StageUsage | None = None
    kept_by: str | None = None
    remark: str | None = None  # Used if the memory has a ceiling and is too small for a finding.


# A group key for a cause that is reported once, however many accounts it explains.
SAME_KIND = "same kind"


@dataclass(frozen=True)
class AcrossRules:
    """A group key that also joins accounts which different rules explain."""

    name: str


@dataclass(frozen=True)
class Explanation:
    """A rule's answer to why an account's memory is held."""

    strength: Strength
    # Writes the finding. If it is None, the bytes are data in use.
    describe: Callable[[Footprint], Description] | None = None
    _: KW_ONLY
    # Accounts that get this kind of explanation and share one of these keys make one finding.
    group_keys: Collection[Hashable] = ()
    ends: bool = False  # The memory cannot grow for ever.
    ceiling: float | None = None  # This is infinite if the growth ends at an unknown size.
    is_intended: bool = False  # The job asked for all of `ceiling`.
    is_loaded: bool = False  # The account grew like a leak, but is data that the job needs.
    doubt: str | None = None  # Says why the cause cannot be determined.


Explain = Callable[[Case], Explanation | None]


@dataclass(frozen=True)
class Rule:
    """A cause that tfleak can name, with the function that recognises it.

    `cause` and `fix` are the rule's row in docs/causes.md. Rules that give the same ones share a
    row. A rule with no `kind` gives no finding, and has no row.

    `supersedes` lists the kinds that are side effects of this cause. Where this rule explains an
    account, explanations of those kinds are dropped, however strong they are.
    """

    kind: Kind | None
    cause: str
    fix: str
    explain: Explain
    supersedes: Collection[Kind] = ()

    @property
    def name(self) -> str:
        return self.explain.__name__


def rule(
    kind: Kind | None, *, cause: str, fix: str = "", supersedes: Collection[Kind] = ()
) -> Callable[[Explain], Rule]:
    """Return a decorator that turns an `explain` function into a `Rule`."""
    return lambda explain: Rule(kind, cause, fix, explain, supersedes)


def line_site(process: Process, frame: Frame, name: str = "") -> Site:
    """Return the site of a fix at a line, with the name of the function that is meant there."""
    return Site(process.locations.file(frame), frame.line, name)


def stage_site(process: Process, node: Node) -> Site:
    """Return the site of a fix at the user's call that built a tf.data stage."""
    call = process.call_of(node)
    name = call.library_call or call.name
    if not call.frames:
        return Site(None, None, name, node.op, call.library, node.id)
    frame = call.frames[0]
    return Site(process.locations.file(frame), frame.line, name, node.op, call.library, node.id)


def repeated_call_site(process: Process, repeated: RepeatedCall) -> Site:
    """Return the site of a fix at a call that the job makes again and again."""
    return line_site(
        process, repeated.frame, name_in_source(repeated.frame, repeated.activity.name)
    )
