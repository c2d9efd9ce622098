"""What a rule is, what it is given, and what it gives back."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum, auto

from tfleak.analysis.accounts.account import Account, Holder
from tfleak.analysis.accounts.books import Books
from tfleak.analysis.accounts.segmenter import Form, Shape
from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.model.lines import Place
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stacks import Stacks
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.model.timeline import Series
from tfleak.analysis.policy import Policy
from tfleak.recording.events import Call
from tfleak.report import Kind
from tfleak.report.words import size


class Strength(IntEnum):
    """The sort of evidence that an explanation rests on, weakest first."""

    PRESUMED = auto()  # from the sort of account and its shape alone
    BY_ELIMINATION = auto()  # what else could keep it was looked for
    ALONGSIDE = auto()  # something that could keep it piles up at the same pace
    COUNTED = auto()  # and is made or stored on the account's own line
    OWN_CALL = auto()  # the account's own call does what is known to keep memory
    SEEN = auto()  # a survey saw the keeper, with the account's bytes in it
    PURPOSE = auto()  # it is kept for a reason, or up to a limit
    CONTRADICTION = auto()  # its measurements contradict any limit that it seems to have
    FLAW = auto()  # the bytes themselves are of no use, whatever they are kept for


@dataclass(frozen=True)
class Case:
    """One account, with its evidence."""

    account: Account
    books: Books

    @property
    def process(self) -> Process:
        return self.account.space.process

    @property
    def policy(self) -> Policy:
        return self.process.policy

    @property
    def shape(self) -> Shape:
        return self.account.shape

    @property
    def on_gpu(self) -> bool:
        return self.account.space.pool is not None

    @property
    def stands_for_lines(self) -> bool:
        """Where lines are not measured, all of them are in one account."""
        return self.account.holder is Holder.UNEXPLAINED and not self.account.space.has_lines

    @property
    def is_tensorflows(self) -> bool:
        """Whether TensorFlow or Keras allocated most of it."""
        line = self.account.line
        return bool(line and line.tensor_share + line.framework_share >= self.policy.most)

    @property
    def has_tensors(self) -> bool:
        return bool(self.account.line and self.account.line.tensor_share >= self.policy.most)

    @property
    def stacks(self) -> Stacks:
        """Empty, unless it grew with no Python object to keep it."""
        line = self.account.line
        return (line and self.process.stacks.get(line.id)) or Stacks({})

    @property
    def outlasts_the_job(self) -> bool:
        """What goes when the job's functions return was theirs, whether or not a survey saw it."""
        return self.at(-1) >= (1 - self.policy.tolerance) * self.account.peak

    @property
    def neighbourhood(self) -> list[Place]:
        """Two accounts have one of these in common if their lines stand together."""
        near = range(self.policy.nearby_lines + 1) if self.account.line else ()
        file, number = self.account.line.place if self.account.line else ("", 0)
        return [(file, number + offset) for offset in near]

    def at(self, sample: int) -> float:
        """Its bytes at one of its own process's samples, such as a survey's."""
        return (self.account.own or self.account.bytes)[sample]

    def gained_by(self, sample: int) -> float:
        began = self.shape.onset if self.shape.has_risen and not self.account.clock else 0
        return self.at(sample) - (
            min(self.account.bytes[began - 1 : began + 1]) if began > 1 else 0
        )

    def keeps_pace(self, counts: Series) -> bool:
        """Whether one of its process's series rises for as long as it does."""
        beside = self.books.shape_beside(self.account, counts)
        goes_on = beside.form in (Form.GROWING, Form.UNEVEN)
        return goes_on or (beside.has_risen and not self.shape.grows)

    def repeated(self, *kinds: str) -> list[Repeat]:
        """What the job did again and again while the account rose, the most frequent first."""
        if not self.shape.has_risen or not (self.account.line or self.stands_for_lines):
            return []
        often = (r for r in self.process.repeats if r.count >= self.policy.fewest_rises)
        return [repeat for repeat in often if repeat.kind in kinds and self.keeps_pace(repeat.made)]

    def under(self, repeats: Sequence[Repeat]) -> list[Repeat]:
        """Those of these calls that its line makes, or runs within."""
        line = self.account.line
        return [repeat for repeat in repeats if line and repeat.place in line.places]


@dataclass(frozen=True)
class Fault:
    """The accounts that have one cause, with the arbiter's figures for them."""

    cases: Sequence[Case]  # the largest first
    shape: Shape
    held: int
    ceiling: int | None
    is_filling: bool

    @property
    def per(self) -> str:
        growth = self.shape.growth or self.cases[0].shape.growth
        return growth.per if growth else "repetition"

    @property
    def extent(self) -> str:
        """Such as "40 MiB and is still filling, towards 2 GiB"."""
        towards = f", towards {size(self.ceiling)}" if self.ceiling else ""
        return size(self.held) + (f" and is still filling{towards}" if self.is_filling else "")


@dataclass(frozen=True, kw_only=True)
class Words:
    summary: str
    evidence: list[str]
    fix: str
    call: Call | None = None  # the place to show
    stage: Usage | None = None
    kept_by: str | None = None
    remark: str | None = None  # for when it has a ceiling, and is too small for a finding


@dataclass(frozen=True)
class Explanation:
    strength: Strength
    describe: Callable[[Fault], Words] | None = None  # without it, the bytes are data in use
    _: KW_ONLY
    # One in common joins two accounts: of this rule's or, if it is a string, of any rule's.
    cause: Collection[Hashable] = ()
    ends: bool = False  # it cannot grow for ever
    ceiling: float | None = None  # infinite where it ends, but could be of any size
    is_intended: bool = False  # the job asked for all of that ceiling
    is_copied: bool = False  # other accounts have at least as much again for its sake
    is_loaded: bool = False  # it grew as a leak does, and is taken for data that the job needs
    doubt: str | None = None  # why there is no telling what it is


Explain = Callable[[Case], Explanation | None]


@dataclass(frozen=True)
class Rule:
    """`cause` and `fix` are its row in docs/causes.md. One with no kind gives no finding."""

    kind: Kind | None
    cause: str
    fix: str
    explain: Explain


def rule(kind: Kind | None, cause: str, fix: str = "") -> Callable[[Explain], Rule]:
    return lambda explain: Rule(kind, cause, fix, explain)
