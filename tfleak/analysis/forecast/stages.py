"""What a pipeline's buffers have still to take in, even those that nothing has read yet."""

from collections.abc import Iterator

from tfleak.analysis.accounts.account import Account
from tfleak.analysis.accounts.books import Books
from tfleak.analysis.forecast.term import Term
from tfleak.analysis.forecast.trend import Curve, Trend, lump
from tfleak.analysis.model.arithmetic import BATCHES, MAPS, READERS, SHUFFLES, SOURCES
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.progress import Progress, dataset_of
from tfleak.analysis.model.stages import Usage
from tfleak.recording.events import ENDLESS, Node
from tfleak.report.words import roughly, size

_DOUBT_OF_A_LENGTH = 0.1


def cache_term(account: Account, trend: Trend, progress: Progress | None) -> Term | None:
    """None for one that has no end, or none in sight."""
    usage, process, now = (
        account.stage,
        account.space.process,
        account.bytes[progress.indices[-1] if progress else -1],
    )
    assert usage
    length, elements = _elements_read(process, usage.node), usage.peak_elements
    if not (length and elements):
        return None
    more = max(account.bytes) * max(length / elements, 1) - now
    is_exact = process.arithmetic.cardinality(usage.node) is not None
    doubt = 0 if is_exact else _DOUBT_OF_A_LENGTH
    # The job may end before one pass does.
    pace = trend.rate if progress and _feeds_the_loop(progress, usage.node) else 0
    low, likely, high = (
        Curve(pace * share, most=more * share) if pace > 0 else lump(more * share)
        for share in (1 - doubt, 1, 1 + doubt)
    )
    count = f"{length:,}" if is_exact else f"about {roughly(length):,}"
    claim = f"{account.name} fills up with {count} elements"
    if usage.ceiling and now + more > (1 + process.policy.minor) * usage.ceiling:
        claim += f", which take {size(now + more)} with TensorFlow's bookkeeping"
    return Term(low, likely, high, claim)


def unread(books: Books, progress: Progress | None) -> Iterator[Term]:
    """Buffers that are built, and still there to be read."""
    process = books.space.process
    after = min((progress and progress.left_of_round(0)) or 0, (progress and progress.left) or 0)
    for usage in books.stages.values():
        node = usage.node
        if node.op not in ("Cache", *SHUFFLES) or not usage.capacity or node.outer is not None:
            continue
        is_idle = not (process.timeline.alive(node.id)[-1] or _is_consumed(process, node))
        if usage.peak > process.policy.tolerance * (usage.ceiling or 0) or is_idle:
            continue
        if _is_being_read(usage, process) or not _has_its_own_data(process, node):
            continue
        name, full = process.mention(node), _when_full(books, usage)
        if full is None:
            why = f"{name} has not been read yet, and its size is unknown"
            yield Term(unknown=why) if node.op == "Cache" else Term()
            continue
        claim = f"{name}, which has not been read yet, fills up"
        certain = lump(full, after) if _is_validation(progress, node) else Curve()
        yield Term(certain, lump(full, after), lump(full, after), claim)


def _is_consumed(process: Process, node: Node) -> bool:
    """TensorFlow keeps a dataset for as long as one that was made from it."""
    return any(process.timeline.alive(each.id)[-1] for each in process.topology.downstream(node))


def _is_being_read(usage: Usage, process: Process) -> bool:
    """A look at its first element leaves a cache as empty as it was."""
    readers = {each.id for each in process.topology.downstream(usage.node)}
    consumers = (each for each in process.topology.consumers if each.node in readers)
    is_open = any(process.timeline.alive(each.id)[-1] for each in consumers)
    return usage.bytes[-1] > 0 or (bool(usage.peak) and is_open)


def _is_validation(progress: Progress | None, node: Node) -> bool:
    """Keras was given it, and so will read it."""
    given = {level.loop.validation for level in progress.levels} if progress else set()
    return progress is not None and any(
        each.id in given for each in progress.process.topology.downstream(node)
    )


def _has_its_own_data(process: Process, node: Node) -> bool:
    """Otherwise it refers to what a source or a cache has already."""
    for each in process.topology.straight_upstream(node):
        if each.op in (*MAPS, *BATCHES, *READERS, "FlatMap"):
            return True
        if each.op == "Cache" or each.op in SOURCES:
            return bool(each.arguments.get("to_file"))
    return True


def _when_full(books: Books, usage: Usage) -> float | None:
    """A stage like it, which has been read, stands in for what is unknown."""
    process, node = books.space.process, usage.node
    twins = (
        other.element_bytes
        for other in books.stages.values()
        if other.peak and (other.node.op, other.node.element) == (node.op, node.element)
    )
    each = usage.element_bytes or next(filter(None, twins), None)
    length = _elements_read(process, node) if node.op == "Cache" else None
    elements = length or (usage.capacity and usage.capacity.elements)
    return elements * each if elements and each else None


def _elements_read(process: Process, node: Node) -> int | None:
    """Of one pass, which a `take` after it may cut short."""
    lengths, outputs = process.lengths, process.topology.outputs
    length, seen = lengths.cardinality(node), {node.id}
    if length is None or length == ENDLESS:
        return None
    while len(outputs[node.id]) == 1 and outputs[node.id][0].id not in seen:
        before, node = lengths.cardinality(node), outputs[node.id][0]
        seen.add(node.id)
        after = lengths.cardinality(node)
        if node.op == "Repeat" or not before or after is None:
            break
        length = round(length * after / before) if node.op == "Take" else length
    return length


def _feeds_the_loop(progress: Progress, node: Node) -> bool:
    process = progress.process
    read = (dataset_of(process, level.loop) for level in progress.levels)
    fed = {each.id for each in process.topology.downstream(node)}
    known = [each.id for each in read if each]
    return not known or not fed.isdisjoint(known)
