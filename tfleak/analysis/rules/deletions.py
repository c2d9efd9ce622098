"""Works out what happened to the memory of variables that the job deleted with `del`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tfleak.analysis.accounts.breakdown import Breakdown
from tfleak.analysis.model.lines import Place, place_of
from tfleak.analysis.model.stages import StageUsage
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case
from tfleak.recording.events import Deleted, Frame, Keeper
from tfleak.report.words import MIB, size, with_article

# One sentence cannot name more than this.
_MAX_REFERRERS = 3

# A `del` has failed if the stage still holds this share of its peak afterwards.
_STILL_HELD_SHARE = 0.5
# Nobody would look for a fall in RAM after deleting less than this.
_MIN_DELETED = 32 * MIB
# If RAM fell by less than this share of what was freed, the `del` seems to have done nothing.
_RETURNED_SHARE = 0.5


def assigns(deleted: Deleted, frames: Sequence[Frame]) -> bool:
    """Return whether one of the frames is a line that assigns the deleted variable."""
    file = deleted.frame.file
    return any(frame.file == file and frame.line in deleted.assigned for frame in frames)


def stage_outlives(case: Case, usage: StageUsage) -> tuple[str, list[Keeper]] | None:
    """Look for a `del` of a dataset with this stage that did not free the stage's memory.

    Return a sentence of evidence and up to three keepers that still refer to the dataset, or None.
    """
    process, topology = case.process, case.process.topology
    datasets = {node.id: node for node in topology.downstream(usage.node)}
    built_at: set[Place] = set()
    for node in datasets.values():
        built_at.update(map(place_of, process.call_of(node).frames))
    consumer_ids = {consumer.id for consumer in topology.consumers if consumer.node in datasets}
    subjects = datasets.keys() | consumer_ids

    for sample, deleted in process.timeline.indexed(Deleted):
        deletes_dataset = any((deleted.frame.file, line) in built_at for line in deleted.assigned)
        if not deletes_dataset or usage.bytes[sample] < _STILL_HELD_SHARE * usage.peak:
            continue
        referrers = []
        _, seen = process.heap.seen_since(sample)
        for keeper in seen:
            is_other_name = keeper.reference.expression != deleted.name
            if is_other_name and subjects.intersection(keeper.subjects):
                referrers.append(keeper)
        referrers = referrers[:_MAX_REFERRERS]
        if referrers:
            reason = _describe_referrers(referrers)
        elif usage.node.graph_mode:
            reason = "its ops and data are part of the graph"
        else:
            continue
        return f"{process.locations.quoted(deleted.frame)} did not free it: {reason}.", referrers
    return None


def freed_but_resident(breakdown: Breakdown) -> Iterator[str]:
    """Yield a sentence for each `del` that freed memory which the allocator then kept."""
    process = breakdown.space.process
    samples = process.timeline.samples
    accounts_at = defaultdict(list)
    for account in breakdown.accounts:
        if account.call and not account.is_worker:
            for frame in account.call.frames:
                accounts_at[place_of(frame)].append(account)

    for sample, deleted in process.timeline.indexed(Deleted):
        accounts = set()
        for line in deleted.assigned:
            accounts.update(accounts_at[deleted.frame.file, line])
        if sum(account.peak for account in accounts) < _MIN_DELETED:
            continue
        held = process.timeline.total(account.bytes for account in accounts)
        last_peak = max(range(sample + 1), key=lambda index: (held[index], index))
        freed = held[last_peak] - held[sample]
        returned = (samples[last_peak].anonymous or 0) - (samples[sample].anonymous or 0)
        if freed >= _MIN_DELETED and returned < _RETURNED_SHARE * freed:
            yield (
                f"{process.locations.quoted(deleted.frame)} did free {size(freed)}. The allocator"
                " keeps the pages for reuse, so the job's RAM did not fall."
            )


def _describe_referrers(referrers: Sequence[Keeper]) -> str:
    names = [
        f"{keepers.describe_reference(keeper.reference)} ({_relation_to_dataset(keeper)})"
        for keeper in referrers
    ]
    verb = "refers" if len(names) == 1 else "refer"
    return f"{' and '.join(names)} still {verb} to it"


def _relation_to_dataset(keeper: Keeper) -> str:
    if keeper.type == "dataset":
        return "a dataset made from it"
    if keeper.type == "iterator":
        return "an iterator over it"
    if keeper.items:
        return keepers.describe_contents(keeper)
    return with_article(keepers.noun(keeper.type))
