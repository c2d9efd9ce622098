"""Finds the Python objects that keep an account's memory alive, and describes them in words."""

from itertools import pairwise

from tfleak.analysis.model.keepers import KeeperHistory, bytes_from
from tfleak.analysis.model.lines import LineUsage, call_at
from tfleak.analysis.model.progress import progress_in
from tfleak.analysis.rules.rule import Case
from tfleak.recording.events import Call, Frame, Keeper, Line, Reference
from tfleak.report.words import MIB, counted, with_article

# A keeper's bytes are estimated from a sample of its items, so it has grown only by this factor or
# more.
_KEEPER_GROWTH = 1.25
# If lines account for less than this share of a keeper, the survey could not see inside its items.
_OPAQUE_SHARE = 0.5
# A keeper of less than this share of a line's memory may hold it by chance.
_NEGLIGIBLE_SHARE = 0.05
# A container that falls below this share of its length between two surveys has been emptied.
_EMPTIED_SHARE = 0.5
# A keeper's memory is described as native if more than this share of it is.
_NATIVE_SHARE = 0.5

_NOUNS = {
    "str": "string", "bytes": "bytes object", "int": "number", "float": "number",
    "mmap": "memory mapping", "lru_cache": "`lru_cache`", "tf.function": "`tf.function`",
}  # fmt: skip
# These have rules of their own, and most of their memory is native.
_TENSORFLOW_TYPES = (
    "Keras model", "Keras layer", "Keras metric", "optimizer", "tf.function", "graph", "session",
    "gradient tape", "variable", "dataset", "iterator", "Operation", "SymbolicTensor", "Tensor",
    "Saver", "Keras callback",
)  # fmt: skip


def shares(case: Case) -> dict[KeeperHistory, float]:
    """Map each keeper to the fraction of the account that it was seen to hold, largest first."""
    line, heap = case.account.line, case.process.heap
    share_of: dict[KeeperHistory, float] = {}
    if case.covers_all_lines:
        for history in heap.histories:
            share_of[history] = _share_of_growth(case, history)
    elif line:
        share_of = _shares_of_line(case, line)
        if sum(share_of.values()) < case.policy.cause_share and not case.allocated_by_tensorflow:
            for history in heap.histories:
                if _has_enough_unattributed_bytes(case, history):
                    share_of[history] = 1
    positive = [(history, share) for history, share in share_of.items() if share > 0]
    return dict(sorted(positive, key=lambda pair: -pair[1]))


def _shares_of_line(case: Case, line: LineUsage) -> dict[KeeperHistory, float]:
    """Map each keeper of a line's memory to its fraction of what the line had gained by then.

    An early survey can catch a temporary, such as a tuple that only a running call refers to, while
    the line has gained next to nothing. So a keeper that has gone by a later survey, or that has no
    name and was not seen to grow, is measured against the later gain.

    A late survey can come after the line's memory was freed, as when a session has closed. A keeper
    that is at its fullest then cannot have held more before, so the earlier gains count too.
    """
    seen = case.process.heap.by_line.get(line.id, [])

    def share(history: KeeperHistory, *later_gains: float) -> float:
        sample, keeper = history.weighed
        gains = [case.gained_by(at) for at, _ in history.sightings if at <= sample]
        return bytes_from(keeper, line) / max(*gains, *later_gains, 1)

    explained_at = 0
    for history in seen:
        sample, _ = history.weighed
        if history.is_user_owned and share(history) >= case.policy.cause_share:
            explained_at = max(explained_at, sample)
    share_of = {}
    for history in seen:
        if history.is_user_owned and history.earlier:
            share_of[history] = share(history)
            continue
        sample, keeper = history.weighed
        later = [max(sample, explained_at), *_searches_that_missed(case, history, line)]
        gains = [case.gained_by(at) for at in later]
        if keeper.reference.scope == "native" and not history.earlier:
            gains.append(case.shape.gained)
        share_of[history] = share(history, *gains)
    return share_of


def _searches_that_missed(case: Case, history: KeeperHistory, line: LineUsage) -> list[int]:
    """Return the samples of the later searches that would have found the keeper, and did not."""
    last_seen, keeper = history.sightings[-1]
    samples = []
    for sample, survey in case.process.heap.surveys:
        could_see = survey.scanned_native or not keeper.native_bytes
        if sample > last_seen and line.id in survey.searched and could_see:
            samples.append(sample)
    return samples


def _share_of_growth(case: Case, history: KeeperHistory) -> float:
    """Return the keeper's growth as a fraction of the account's growth over the same period."""
    if history.earlier:
        earlier_sample, earlier_keeper = history.earlier
        account_growth = case.bytes_at(history.fullest_sample) - case.bytes_at(earlier_sample)
        return (history.keeper.bytes - earlier_keeper.bytes) / max(account_growth, 1)
    if history.keeper.stores or history.limits or not case.shape.has_risen:
        return history.keeper.bytes / max(case.gained_by(history.fullest_sample), 1)
    return 0


def _has_enough_unattributed_bytes(case: Case, history: KeeperHistory) -> bool:
    """Return whether the keeper's bytes that no line accounts for cover most of the growth.

    A survey attributes small objects to lines by sampling, which can miss a line. The keeper then
    has more bytes than its own lines held.
    """
    keeper = history.keeper
    gained = case.gained_by(history.fullest_sample)
    is_growing_user_object = history.is_user_owned and may_be_growing(case, history)
    if not (case.shape.has_risen and is_growing_user_object and keeper.lines):
        return False
    lines = case.account.space.line_by_id
    attributed: float = 0
    for line_id, size in keeper.lines.items():
        if int(line_id) in lines:
            attributed += min(size, lines[int(line_id)].bytes[history.fullest_sample])
    return keeper.bytes - attributed >= case.policy.cause_share * gained > 0


def may_be_growing(case: Case, history: KeeperHistory) -> bool:
    """Return True unless two or more surveys saw the keeper and it did not grow between them."""
    if len(history.sightings) < 2:
        return True
    _, first = history.sightings[0]
    fullest = history.keeper
    is_longer = (fullest.items or 0) > (first.items or 0)
    is_larger = fullest.bytes > _KEEPER_GROWTH * first.bytes
    return is_longer or is_larger


def is_emptied(case: Case, history: KeeperHistory) -> bool:
    """Return whether a survey saw the keeper lose most of its items, or a loop makes it anew."""
    lengths = [keeper.items or 0 for _, keeper in history.sightings]
    if any(later < _EMPTIED_SHARE * earlier for earlier, later in pairwise(lengths)):
        return True
    phase = case.shape.phase
    if phase is None or case.account.is_worker:
        return False
    progress = progress_in(case.process, phase)
    name = history.keeper.reference.expression.rpartition(".")[2]
    for depth, level in enumerate(progress.levels):
        if name in level.loop.resets and progress.has_finished_iteration(depth):
            return True
    return False


def opaque_collections(case: Case) -> list[KeeperHistory]:
    """Return the user's growing collections whose items may hold more than a survey can see."""
    collections = []
    for history in case.process.heap.histories:
        is_long = (history.keeper.items or 0) >= case.policy.fewest_rises
        if (
            is_long
            and history.is_user_owned
            and _may_be_lengthening(history)
            and _is_opaque(history.keeper)
        ):
            collections.append(history)
    return collections


def _may_be_lengthening(history: KeeperHistory) -> bool:
    """Return True unless two or more surveys saw the keeper and it gained no items."""
    _, first = history.sightings[0]
    return len(history.sightings) < 2 or (history.keeper.items or 0) > (first.items or 0)


def collection_of(case: Case, subjects: set[int]) -> Keeper | None:
    """Return a growing collection, whoever owns it, that leads to objects of these subjects."""
    for history in case.process.heap.histories:
        keeper = history.keeper
        is_long = (keeper.items or 0) >= case.policy.fewest_rises
        if is_long and subjects.intersection(keeper.subjects) and _may_be_lengthening(history):
            return keeper
    return None


def _is_opaque(keeper: Keeper) -> bool:
    has_tensors = "tensor" in (keeper.item_type, keeper.payload_type)
    is_unattributed = sum(keeper.lines.values()) < _OPAQUE_SHARE * keeper.bytes - MIB
    return keeper.link == "library" or has_tensors or is_unattributed


def holds_part_of_account(case: Case, keeper: Keeper | None) -> bool:
    """Return whether the keeper was seen to hold more than a negligible part of the account."""
    line = case.account.line
    if not keeper or not line:
        return False
    return bytes_from(keeper, line) > _NEGLIGIBLE_SHARE * line.peak


def native_type(history: KeeperHistory) -> str | None:
    """Return the class of the objects that point to the keeper's memory, if that is native."""
    _, keeper = history.weighed
    return keeper.native_type if keeper.native_bytes > _NATIVE_SHARE * keeper.bytes else None


def holds_tensorflow_object(history: KeeperHistory) -> bool:
    """Return whether the keeper is, or leads to, a TensorFlow object such as a model or graph."""
    keeper = history.keeper
    if keeper.type in _TENSORFLOW_TYPES:
        return True
    return keeper.link == "library" and keeper.payload_type in _TENSORFLOW_TYPES


def is_in_tensorflow(history: KeeperHistory) -> bool:
    """Return whether the keeper is among the globals of TensorFlow or Keras."""
    name = history.keeper.reference.expression
    return not history.is_user_owned and name.startswith(("tensorflow", "keras", "tf_keras"))


def is_notebook_output(keeper: Keeper) -> bool:
    """Return whether the keeper is in `Out`, IPython's history of cell results."""
    reference = keeper.reference
    return reference.scope == "global" and reference.expression.partition("[")[0] == "Out"


def call_to_report(case: Case, keeper: Keeper) -> Call | None:
    """Return the source location to show for a keeper's memory.

    That is the account's own line if it has one. Otherwise it is the line that tracemalloc saw
    allocate the most, or else the line that stores into the keeper.
    """
    if case.account.line:
        return case.account.line.call
    traced = [line for line in case.process.timeline.all(Line) if str(line.id) in keeper.lines]
    if traced and case.covers_all_lines:
        frames = max(traced, key=lambda line: keeper.lines[str(line.id)]).frames
    else:
        frames = keeper.stores[:1]
    return call_at(frames) if frames else None


def nearest_store(keeper: Keeper, call: Call | None) -> Frame | None:
    """Return the statement that stores into the keeper and is closest to `call` in the source."""

    def distance(store: Frame) -> tuple[bool, int]:
        frames = call.frames if call else [store]
        return min((store.file != frame.file, abs(store.line - frame.line)) for frame in frames)

    return min(keeper.stores, key=distance, default=None)


def describe_reference(reference: Reference) -> str:
    """Name a variable and its scope, as in "`self.outputs` in your Keras callback `Probe`"."""
    text = f"`{reference.expression}`"
    scope, owner = reference.scope, reference.owner
    is_generator = reference.role == "generator"
    if _belongs_to_instance(reference):
        return f"{text} in your {reference.role or 'class'} `{reference.instance}`"
    if scope == "native":
        return f"{text}, which only native code refers to"
    if scope == "global" and owner not in ("__main__", "__mp_main__"):
        return f"{text} in the module `{owner}`"
    function = f"the generator `{owner}`" if is_generator else f"`{owner}`"
    if scope == "local":
        return f"{text} in {function}" if is_generator else f"{text} in `{owner}()`"
    if scope == "closure":
        return f"{text}, which {function} closes over"
    if scope == "default":
        return f"{text}, a default argument of {function}"
    return text


def describe_keeper(keeper: Keeper) -> str:
    """Give the keeper's name and type, as in "`history` in `main()`: a list of tensors"."""
    return f"{describe_reference(keeper.reference)}: {describe_type(keeper)}"


def describe_as_subject(reference: Reference) -> str:
    """Name a variable as the subject of a sentence, where a clause needs a closing comma."""
    has_clause = reference.scope in ("native", "closure", "default")
    if has_clause and not _belongs_to_instance(reference):
        return f"{describe_reference(reference)},"
    return describe_reference(reference)


def _belongs_to_instance(reference: Reference) -> bool:
    """Return whether the variable is best known by the class that it is in."""
    has_class_role = reference.role not in (None, "generator")
    return reference.scope == "self" or bool(reference.instance and has_class_role)


def noun(type_name: str) -> str:
    """Return the word for an object of this type, such as "string" or "`Probe` object"."""
    if type_name in _NOUNS:
        return _NOUNS[type_name]
    is_word = type_name.islower() and type_name.isalpha()
    if is_word or " " in type_name:
        return type_name
    return f"`{type_name}` object"


def describe_contents(keeper: Keeper) -> str:
    """Describe what the keeper holds, for example as "a list of 4,000 tensors"."""
    if keeper.link == "chain" and keeper.item_type:
        return f"a chain of {noun(keeper.item_type)}s, each of which refers to the one before"
    if keeper.items is None or not keeper.item_type:
        return with_article(noun(keeper.type))
    return f"{_describe_container(keeper)} of {counted(keeper.items, noun(keeper.item_type))}"


def _describe_container(keeper: Keeper) -> str:
    """Return the keeper's type for use before "of", as in "a list" or "an `OrderedDict`"."""
    if keeper.type.islower() or " " in keeper.type:
        return with_article(noun(keeper.type))
    return with_article(f"`{keeper.type}`")


def describe_type(keeper: Keeper) -> str:
    """Describe the keeper without its item count, for a survey that may be out of date."""
    if keeper.item_type:
        return f"{_describe_container(keeper)} of {noun(keeper.item_type)}s"
    return with_article(noun(keeper.type))
