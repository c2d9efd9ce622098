"""The changes that a finding recommends, as values.

A rule returns these in place of a sentence. `fix_wording.py` writes the sentence from them, and
`tfleak verify` derives its `--try` change from the same values. Use `Advice` only where tfleak
does not know a concrete edit.

To add a kind of fix:

1. Add a subclass of `Fix`, and a case to `_phrase` in fix_wording.py. A call to insert needs only a
   member of `NewCall` and a case in `_insert_call`. Something to move out of a loop needs only a
   member of `Hoisted` and an entry in `_HOISTS`.
2. If `--try` can make the same change, add a case to `_express` in experiments/candidates.py.
3. If no golden report shows it, add its wording to tests/analysis/test_fixes.py.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from tfleak.report.words import format_location


@dataclass(frozen=True)
class Site:
    """A line of the user's source, and the call on it if one is meant."""

    file: str | None  # as the report shows it; None if the recording has no frame for the call
    line: int | None
    name: str = ""  # the function or method that the user called, such as "shuffle"
    op: str = ""  # the tf.data op that the call builds, such as "Shuffle"
    library: str | None = None  # the library that `name` is in, unless that is TensorFlow
    node: int | None = field(default=None, compare=False)  # the id of the dataset that it built

    @property
    def location(self) -> str:
        return format_location(self.file, self.line) if self.file is not None else "an unknown line"


class Effect(Enum):
    """What a fix does to the results that the job computes."""

    NONE = auto()
    ROUNDING = auto()  # The same computation may round differently.
    ORDER = auto()  # The same examples come in another order.
    MIXING = auto()  # The examples are less well mixed.
    BATCHES = auto()  # The batches are made of other examples.
    RANDOMNESS = auto()  # Other random choices are made.
    OTHER = auto()  # The results change in a way that only the fix's text describes.
    POSSIBLE = auto()  # Whether they change depends on something that tfleak cannot see.

    @property
    def can_change_results(self) -> bool:
        """Whether the results can differ by more than rounding. The fix's text must say so."""
        return self not in (Effect.NONE, Effect.ROUNDING)


@dataclass(frozen=True, kw_only=True)
class Fix:
    """The fields that every kind of fix has."""

    site: Site | None = None  # where to make the change, if that is one known line
    saving: int | None = None  # the bytes that the change is expected to save, if known
    bytes_after: int | None = None  # what the holder is expected to take afterwards, if known
    effect: Effect = Effect.NONE
    is_alternative: bool = False  # It is made instead of the fix before it, and not as well.
    remark: str = ""  # a further sentence, for what the kind's own wording does not cover


@dataclass(frozen=True)
class Advice(Fix):
    """A recommendation that is not a concrete edit.

    `text` is one or more whole sentences, and must mention any effect on results. The text of an
    alternative begins in lower case, because it is printed after "Or".
    """

    text: str


@dataclass(frozen=True, kw_only=True)
class MoveStage(Fix):
    """Move the tf.data stage at `site` to just before, or just after, another stage."""

    anchor: Site
    goes_after: bool = False
    together: tuple[Site, ...] = ()  # if other stages must move too, all that move, in order
    random_stage: Site | None = None  # the stage that is, or may be, random and causes the effect


class CacheFlaw(Enum):
    """The reason for removing a cache."""

    TOO_LARGE = auto()
    NEVER_READ = auto()
    FOLLOWS_REPEAT = auto()
    ENDLESS_SOURCE = auto()


@dataclass(frozen=True, kw_only=True)
class RemoveCache(Fix):
    """Remove the `cache()` at `site`."""

    flaw: CacheFlaw
    random_stage: Site | None = None  # a stage that the cache froze, and that would run again


@dataclass(frozen=True, kw_only=True)
class AppendPrefetch(Fix):
    """End the pipeline with an explicit `prefetch`, so that TensorFlow adds none after `site`."""

    buffer_size: int


class Slicer(Enum):
    """What made the views in a pipeline."""

    FROM_TENSOR_SLICES = auto()  # inside a `flat_map` or an `interleave`
    FUNCTION = auto()  # that of a `map`
    UNKNOWN = auto()  # The fix's site is then the stage that keeps the views.


@dataclass(frozen=True, kw_only=True)
class CopyViews(Fix):
    """Make the tf.data stage at `site` give copies of its slices, in place of views."""

    slicer: Slicer


@dataclass(frozen=True, kw_only=True)
class SetArgument(Fix):
    """Pass a given value for an argument of the call at `site`."""

    argument: str
    value: int | bool | str  # A string is the source text of an expression.


@dataclass(frozen=True, kw_only=True)
class LowerArgument(Fix):
    """Pass a smaller value for an argument of the call at `site`. The user chooses the value."""

    argument: str


@dataclass(frozen=True, kw_only=True)
class RemoveArgument(Fix):
    """Leave out the argument that makes the stage at `site` read ahead."""

    argument: str


@dataclass(frozen=True, kw_only=True)
class LowerCapacity(Fix):
    """Lower the limit on a container's length.

    `site` is the line that trims the container, if the user's own code enforces the limit.
    """

    container: str  # "deque", "queue", "lru_cache", "slots", or the type of a trimmed container
    argument: str | None  # the argument that sets the limit, such as "maxlen"
    capacity: int | None = None  # the limit to suggest


@dataclass(frozen=True, kw_only=True)
class BoundCache(Fix):
    """Give an unbounded `functools.lru_cache` a `maxsize`."""

    function: str
    maxsize: int


@dataclass(frozen=True, kw_only=True)
class KeepFewerItems(Advice):
    """Advice on a list or dict that the line at `site` adds to.

    Only the whole source shows whether items can be dropped, so the text lists the options.
    """

    container: str
    cache_size: int  # the number of items to keep, should it be a cache
    has_plain_items: bool  # They are data, so nothing else happens when one is freed.


class Wrapper(Enum):
    """Source text to put around an expression, which takes the place of the braces."""

    COPY_ARRAY = "{}.copy()"
    COPY_TENSOR = "tf.raw_ops.DeepCopy(x={})"
    DROP_TRACEBACK = "{}.with_traceback(None)"
    TO_TENSOR = "tf.constant({})"


@dataclass(frozen=True, kw_only=True)
class WrapExpression(Fix):
    """Wrap the value that the line at `site` stores or passes."""

    wrapper: Wrapper
    # The container that the value is stored in, or the parameter that it is passed as. It is None
    # for a parameter of a library's function.
    destination: str | None


@dataclass(frozen=True, kw_only=True)
class BuildOnCpu(Fix):
    """Put the statement at `site` under `with tf.device("CPU"):`."""


@dataclass(frozen=True, kw_only=True)
class StreamData(Fix):
    """Replace the `from_tensor_slices` or `from_tensors` at `site` with `from_generator`."""


@dataclass(frozen=True, kw_only=True)
class FeedPlaceholder(Fix):
    """Build the TF1 dataset at `site` from a placeholder, and feed it the data."""

    placeholder: str  # the job's name for that function


@dataclass(frozen=True, kw_only=True)
class DeleteReferrers(Fix):
    """Delete the variables that still refer to something which the job has deleted."""

    variables: tuple[str, ...]
    of_dataset: bool


@dataclass(frozen=True, kw_only=True)
class AddSignature(Fix):
    """Give the `tf.function` that is defined at `site` a signature that lets a shape vary."""

    parameter: str
    # The argument of `tf.function` that relaxes shapes without a signature, unless it is set.
    relaxing_option: str | None


class Hoisted(Enum):
    """The kinds of object that can be made once, before a loop."""

    CALL_RESULT = auto()  # of any call that is made in the same way each time
    TF_FUNCTION = auto()
    LIBRARY_FUNCTION = auto()  # a function that a library's call builds and traces
    DATASET = auto()
    GENERATOR_DATASET = auto()
    PY_FUNCTION = auto()
    CYCLE_MAKER = auto()  # a function or dataset that leaves a reference cycle behind
    COMPILE = auto()
    SAVED_MODEL = auto()
    # The rest are parts of a TF1 graph.
    PIPELINE = auto()
    ITERATOR = auto()
    SAVER = auto()
    VARIABLES = auto()
    ASSIGN_OP = auto()
    OPS = auto()


@dataclass(frozen=True, kw_only=True)
class Hoist(Fix):
    """Move the call at `site` out of its loop."""

    what: Hoisted
    function: str = ""  # the user's function that the call wraps
    placeholder: str | None = None  # the job's name for `placeholder`, if data must be fed
    repetition: str = "iteration"  # the loop's unit, such as "epoch"


class NewCall(Enum):
    """The calls that a fix can add to a job, as source text."""

    COLLECT = "gc.collect()"
    CLEAR_SESSION = "keras.backend.clear_session()"
    MALLOC_TRIM = 'ctypes.CDLL("libc.so.6").malloc_trim(0)'
    FINALIZE_GRAPH = "session.graph.finalize()"
    CLOSE_FIGURE = "plt.close(figure)"
    STOP_AUTO_CLUSTERING = "tf.config.optimizer.set_jit(False)"


@dataclass(frozen=True, kw_only=True)
class InsertCall(Fix):
    """Add a call to the job. `site` is the line that the call must precede, if there is one."""

    call: NewCall


@dataclass(frozen=True, kw_only=True)
class SetVariable(Fix):
    """Set an environment variable for the job, or unset it if `value` is None."""

    name: str
    value: str | None
    tunes_allocator: bool  # It is about free memory, and not about what the job's ops keep.


def either(*options: Fix) -> list[Fix]:
    """Return the fixes with each one after the first marked as an alternative."""
    first, *others = options
    return [first, *(replace(fix, is_alternative=True) for fix in others)]


def are_alike(first: Sequence[Fix], second: Sequence[Fix]) -> bool:
    """Return whether two findings recommend the same changes, each at its own line."""
    return list(map(_without_place, first)) == list(map(_without_place, second))


def _without_place(fix: Fix) -> Fix:
    is_cycle_maker = isinstance(fix, Hoist) and fix.what is Hoisted.CYCLE_MAKER
    if is_cycle_maker or isinstance(fix, (WrapExpression, LowerCapacity)):
        # Its line may not be the finding's, so its wording gives the line.
        return replace(fix, saving=None)
    if isinstance(fix, KeepFewerItems):
        fix = replace(fix, cache_size=0)
        if fix.remark:  # The remark identifies the advice, and the text only adds the name.
            fix = replace(fix, text="", container="")
    return replace(fix, site=None, saving=None)
