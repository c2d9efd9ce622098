"""A space's books: at every sample, its accounts add up to what the kernel or the pool says."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

from tfleak.analysis.accounts import holders, segmenter
from tfleak.analysis.accounts.account import Account, Holder
from tfleak.analysis.accounts.holders import account
from tfleak.analysis.accounts.piles import Pile, find_piles
from tfleak.analysis.accounts.residency import untouched_parts
from tfleak.analysis.accounts.segmenter import Shape
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.phases import Phase
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.space import Space
from tfleak.analysis.model.stages import Usage
from tfleak.analysis.model.timeline import Series, minus
from tfleak.recording.events import Sample, TreeSample

_SHORTEST_GRACE = 0.2  # seconds that a worker is taken to outlive its last sample


@dataclass(frozen=True, eq=False)
class Books:
    space: Space
    total: Series
    accounts: Sequence[Account]
    children: Series = ()  # how many other processes the job has
    _shapes: dict[object, tuple[Series, Shape]] = field(default_factory=dict)
    _piles: dict[Process, list[Pile]] = field(default_factory=dict)

    @cached_property
    def stages(self) -> dict[int, Usage]:
        """With each estimate cut to what was measured around it."""
        own = (each.stage for each in self.accounts if each.stage and not each.clock)
        return self.space.stages | {usage.stage.id: usage for usage in own}

    def shape_beside(self, account: Account, series: Series) -> Shape:
        """Of another series of its process, over the samples in which the account rose."""
        shape = account.shape
        key = (id(series), shape.phase, shape.onset, account.life)
        if key not in self._shapes:
            first, last = account.life
            phases = [shape.phase] if shape.phase else account.phases
            began_late = shape.phase and shape.onset > max(shape.phase.indices[0], first)
            found = segmenter.over_the_run(
                account.on_clock(series), phases, shape.onset if began_late else first, last
            )
            self._shapes[key] = series, found  # it keeps the series, and so its id
        return self._shapes[key][1]

    def piles(self, process: Process) -> list[Pile]:
        if process not in self._piles:
            self._piles[process] = find_piles(process)
        return self._piles[process]

    @cached_property
    def more_children(self) -> Shape:
        phases = self.space.process.phases
        return segmenter.over_the_run(self.children, phases, 0, len(self.total) - 1)

    @cached_property
    def in_use(self) -> list[Series]:
        """The whole, by each count that there is: what is resident, and what is allocated."""
        idle = (
            each for each in self.accounts if each.holder.is_slack or each.holder is Holder.FILES
        )
        timeline = self.space.process.timeline
        resident = minus(self.total, timeline.total(each.resident for each in idle))
        return [resident, *([timeline.live] if timeline.live and not self.space.pool else [])]

    @cached_property
    def grown(self) -> dict[Phase | None, float]:
        """What the named accounts gained by degrees, in each phase."""
        grown: dict[Phase | None, float] = {}
        for each in self.accounts:
            if (each.stage or each.line or each.library or each.clock) and each.shape.has_risen:
                grown[each.shape.phase] = grown.get(each.shape.phase, 0) + each.shape.gained
        return grown

    @cached_property
    def shrunk(self) -> list[tuple[Account, Shape]]:
        """The lines that fell steadily."""
        lines = [each for each in self.accounts if each.line and not each.clock]
        falls = (
            segmenter.over_the_run(
                [each.peak - size for size in each.bytes], each.phases, *each.life
            )
            for each in lines
        )
        return [(line, fall) for line, fall in zip(lines, falls, strict=True) if fall.has_risen]


def keep_books(job: Job) -> list[Books]:
    """The host's for each process that is no worker, and then each GPU's."""
    workers: dict[Process | None, list[Process]] = {}
    for process in job.processes:
        workers.setdefault(process.lead, []).append(process)
    at_work = [lead for lead in job.leads if lead.tensorflow or lead.phases]
    books = []
    for lead in job.leads:
        own = workers.get(lead, [])
        births = sorted(worker.stream.opened.time for worker in own)
        lent = [each for worker in own for each in _lent(job.hosts[worker], lead, births)]
        is_alone = not any(other is not lead for other in at_work[:2])
        others = Holder.CHILDREN if is_alone else Holder.PEERS
        books.append(_of_host(job.hosts[lead], job.tree, lent, others))
    for space in (*job.from_outside, *job.gpus):
        books.append(_of_gpu(space) if space.pool else _of_host(space))
    return books


def _of_gpu(space: Space) -> Books:
    assert space.pool
    states, named = space.pool.states, holders.measured(space)
    live = [state.live for state in states]
    whole = [max(state.reserved or 0, state.live) for state in states]
    idle = minus(whole, [state.peak for state in states])
    rest = minus(live, space.process.timeline.total(each.bytes for each in named))
    accounts = holders.with_estimates([*named, account(space, Holder.UNEXPLAINED, rest)])
    free = account(space, Holder.FREE_POOL, minus(whole, live), reported=idle)
    return Books(space, whole, [*_balanced(accounts, live), free])


def _of_host(
    space: Space,
    tree: Sequence[TreeSample] = (),
    lent: Sequence[Account] = (),
    others_are: Holder = Holder.PEERS,
) -> Books:
    timeline = space.process.timeline
    samples, around = timeline.samples, _around(timeline.samples, tree)
    shared = [_shared(sample, pair) for sample, pair in zip(samples, around, strict=True)]
    files = [
        (s.rss or 0) - (s.anonymous or 0) - own for s, own in zip(samples, shared, strict=True)
    ]
    others: Series = [_others(*each) for each in zip(samples, shared, around, strict=True)]
    # A line's shared pages are resident even where only another process, or none, has them mapped.
    claimed = [(s.line_shared or 0) + (s.pinned_size or 0) for s in samples]
    borrowed = [*map(min, minus(claimed, shared), others)]
    others = minus(others, borrowed)
    anonymous = [sample.anonymous or 0 for sample in samples]
    detached = [sample.line_detached or 0 for sample in samples]
    resident = timeline.total([anonymous, [*map(min, claimed, shared)], borrowed, detached])
    in_workers = timeline.total(each.bytes for each in lent)
    accounts = [
        *_balanced(_own_accounts(space, resident), resident),
        account(space, Holder.SHARED, minus(shared, claimed)),
        account(space, Holder.FILES, files),
        *_balanced([*lent, account(space, others_are, minus(others, in_workers))], others),
    ]
    whole = timeline.total([resident, minus(shared, claimed), files, others])
    return Books(space, whole, accounts, [pair[0].processes - 1 if pair else 0 for pair in around])


def _own_accounts(space: Space, resident: Series) -> list[Account]:
    """In the order in which they are likely to have pages that are not resident."""
    timeline = space.process.timeline
    samples, start = timeline.samples, timeline.start
    pool = [s.pool_resident or 0 for s in samples]
    # Room that every step uses for temporaries is not idle.
    idle = minus(pool, [max(s.pool_peak or 0, s.pool_used or 0) for s in samples])
    pinned = minus([s.pinned_size or 0 for s in samples], [s.pinned_used or 0 for s in samples])
    free = [
        account(space, Holder.FREE_HEAP, [s.heap_free or 0 for s in samples]),
        account(
            space, Holder.FREE_POOL, minus(pool, [s.pool_used or 0 for s in samples]), reported=idle
        ),
        account(space, Holder.FREE_PINNED, pinned),
    ]
    named = holders.measured(space)
    held = timeline.total(each.bytes for each in named)
    index = account(space, Holder.POOL_INDEX, [s.pool_index or 0 for s in samples])
    unnamed = minus(resident, timeline.total([held, index.bytes, *(each.bytes for each in free)]))
    # Nothing but imports has run by the first sample, apart from what its lines hold.
    base = unnamed[start] - (samples[start].import_bytes or 0) if space.process.has_agent else 0
    imports = unnamed[:start] + [max(base + (s.import_bytes or 0), 0) for s in samples[start:]]
    rest = minus(unnamed, imports)
    if timeline.live and not space.has_lines:  # malloc's own count does not wait for a first touch
        beside = [size - part for size, part in zip(timeline.live, held, strict=True)]
        rest[start:] = (
            max(r, b - beside[start]) for r, b in zip(rest[start:], beside[start:], strict=True)
        )
    unexplained = account(space, Holder.UNEXPLAINED, rest)
    named.sort(key=lambda each: each.holder is Holder.STAGE)
    return [
        *free,
        index,
        *holders.with_estimates([unexplained, *named]),
        account(space, Holder.IMPORTS, imports),
    ]


def _balanced(accounts: Sequence[Account], resident: Series) -> list[Account]:
    stages = {n for n, each in enumerate(accounts) if each.stage}
    parts = untouched_parts([each.bytes for each in accounts], resident, stages)
    return [replace(each, untouched=parts.get(n)) for n, each in enumerate(accounts)]


def _around(samples: Sequence[Sample], tree: Sequence[TreeSample]) -> list[Sequence[TreeSample]]:
    """The supervisor's looks just before and after each sample."""
    after = (bisect_left(tree, sample.time, key=lambda whole: whole.time) for sample in samples)
    return [tree[max(at - 1, 0) : at + 1] for at in after]


def _shared(sample: Sample, around: Sequence[TreeSample]) -> int:
    """The kernel counts pinned pages as shared. An older agent did not tell those from a file's."""
    not_anonymous, shared = (sample.rss or 0) - (sample.anonymous or 0), sample.shared
    if shared is None:
        files = [whole.file_bytes for whole in around if whole.file_bytes]
        shared = max(not_anonymous - max(files, default=not_anonymous), sample.pinned_size or 0)
    return min(shared, not_anonymous)


def _others(sample: Sample, shared: int, around: Sequence[TreeSample]) -> int:
    """The lesser look, so that what the process itself has just freed is not taken for theirs."""
    looks = [
        whole.bytes - whole.file_bytes - (sample.anonymous or 0) - shared
        if whole.file_bytes
        else whole.bytes - (sample.rss or 0)
        for whole in around
        if whole.processes > 1
    ]
    return max(min(looks, default=0), 0)


def _lent(space: Space, lead: Process, births: Series) -> list[Account]:
    """A worker's holders, at its lead's samples."""
    worker, times = space.process, space.process.timeline.times
    gap = max((after - before for before, after in pairwise(times)), default=0)
    end = times[-1] + (0 if worker.has_exited else max(2 * gap, _SHORTEST_GRACE))
    end = min([end, *births[bisect_right(births, times[-1]) :][:1]])  # it has been replaced
    clock = [
        bisect_right(times, t) - 1 if times[0] <= t <= end else None for t in lead.timeline.times
    ]
    lent = []
    for own in _of_host(space).accounts if any(at is not None for at in clock) else ():
        stands_for_lines = own.holder is Holder.UNEXPLAINED and not space.has_lines
        if own.peak and (own.stage or own.line or own.library or stands_for_lines):
            moved = replace(own, phases=lead.phases, clock=clock, own=own.bytes, untouched=None)
            reported = own.reported and moved.on_clock(own.reported)
            lent.append(replace(moved, bytes=moved.on_clock(own.bytes), reported=reported))
    return lent
