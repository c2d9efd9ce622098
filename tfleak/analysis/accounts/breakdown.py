"""Breaks each memory space down into a set of accounts that covers all of its memory.

At every sample, the accounts add up to the total that the kernel or the GPU's pool reports.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

from tfleak.analysis.accounts import shapes
from tfleak.analysis.accounts.account import Account, Holder
from tfleak.analysis.accounts.holders import apply_estimates, measured_accounts, new_account
from tfleak.analysis.accounts.live_datasets import LiveInstances, find_live_instances
from tfleak.analysis.accounts.residency import untouched_parts
from tfleak.analysis.accounts.shapes import Shape
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.phases import Phase
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.space import MemorySpace
from tfleak.analysis.model.stages import StageUsage
from tfleak.analysis.model.timeline import Series, minus
from tfleak.recording.events import Sample, TreeSample

# A worker that was killed records no exit. It is taken to outlive its last sample by this many of
# its longest gaps between samples, and by at least this many seconds.
_GRACE_GAPS = 2
_SHORTEST_GRACE = 0.2


@dataclass(frozen=True, eq=False)
class Breakdown:
    """All the accounts of one memory space, and their total at each sample."""

    space: MemorySpace
    total: Series
    accounts: Sequence[Account]
    child_counts: Series = ()  # how many other processes the job has
    _shapes: dict[object, tuple[Series, Shape]] = field(default_factory=dict)
    _live_instances: dict[Process, list[LiveInstances]] = field(default_factory=dict)

    @cached_property
    def stages(self) -> dict[int, StageUsage]:
        """Map each stage id to its usage, with estimates cut down to fit the measured total."""
        stages = dict(self.space.stages)
        for account in self.accounts:
            if account.stage and not account.is_worker:
                stages[account.stage.stage.id] = account.stage
        return stages

    def shape_during_rise(self, account: Account, series: Series) -> Shape:
        """Classify another series of an account's process, over the time that the account rose."""
        shape = account.shape
        key = (id(series), shape.phase, shape.onset, account.lifetime)
        if key not in self._shapes:
            first, last = account.lifetime
            phases = account.phases
            if shape.phase:
                phases = [shape.phase]
                if shape.onset > max(shape.phase.indices[0], first):
                    first = shape.onset
            found = shapes.classify(account.resample(series), phases, first, last)
            # The cache keeps the series alive, so that its id cannot be reused.
            self._shapes[key] = series, found
        return self._shapes[key][1]

    def newly_mapped_share(self, account: Account) -> float | None:
        """Return the share of an account's growth for which its process took more address space.

        It is near 0 while a preallocated array is filled in, and near 1 for an ordinary leak. It is
        None if address space was not recorded.
        """
        process, gained = account.space.process, account.shape.gained
        timeline = process.timeline
        if not gained or all(sample.mapped is None for sample in timeline.samples):
            return None
        measures = [timeline.reserved, timeline.live or timeline.reserved]
        if process.is_injected:
            # An array from before the agent came may be filling beside a leak that has a line.
            named = timeline.total(
                other.bytes for other in self.accounts if other.line and not other.is_worker
            )
            measures = [minus(measure, named) for measure in measures]
        mapped = max(self.shape_during_rise(account, measure).gained for measure in measures)
        return min(mapped / gained, 1)

    def live_instances(self, process: Process) -> list[LiveInstances]:
        """Return the process's datasets and iterators whose instances accumulate."""
        if process not in self._live_instances:
            self._live_instances[process] = find_live_instances(process)
        return self._live_instances[process]

    def live_instances_with(self, process: Process, usage: StageUsage) -> LiveInstances | None:
        """Return the accumulating datasets or iterators that each have a copy of this stage."""
        for instances in self.live_instances(process):
            if usage.stage.id in instances.stages:
                return instances
        return None

    @cached_property
    def child_count_shape(self) -> Shape:
        """Return how the number of the job's other processes changed over the run."""
        phases = self.space.process.phases
        return shapes.classify(self.child_counts, phases, 0, len(self.total) - 1)

    @cached_property
    def in_use(self) -> list[Series]:
        """Return the memory in use by each available measure: resident, and then allocated."""
        timeline = self.space.process.timeline
        idle = timeline.total(
            account.resident
            for account in self.accounts
            if account.holder.is_slack or account.holder is Holder.FILES
        )
        measures: list[Series] = [minus(self.total, idle)]
        if timeline.live and not self.space.pool:
            measures.append(timeline.live)
        return measures

    @cached_property
    def named_growth(self) -> dict[Phase | None, float]:
        """Map each phase to the bytes that the named accounts gained gradually in it."""
        grown: dict[Phase | None, float] = {}
        for account in self.accounts:
            is_named = account.stage or account.line or account.library or account.is_worker
            if is_named and account.shape.has_risen:
                phase = account.shape.phase
                grown[phase] = grown.get(phase, 0) + account.shape.gained
        return grown

    @cached_property
    def shrinking_lines(self) -> list[tuple[Account, Shape]]:
        """Return the accounts of lines that shrank gradually, each with the shape of its fall."""
        shrunk = []
        for account in self.accounts:
            if not account.line or account.is_worker:
                continue
            below_peak = [account.peak - size for size in account.bytes]
            fall = shapes.classify(below_peak, account.phases, *account.lifetime)
            if fall.has_risen:
                shrunk.append((account, fall))
        return shrunk


def build_breakdowns(job: Job) -> list[Breakdown]:
    """Return a breakdown of host memory for each process that is not a worker, then of each GPU."""
    workers_of: dict[Process | None, list[Process]] = {}
    for process in job.processes:
        workers_of.setdefault(process.lead, []).append(process)
    active_leads = [lead for lead in job.leads if lead.tensorflow or lead.phases]

    breakdowns = []
    for lead in job.leads:
        workers = workers_of.get(lead, [])
        start_times = sorted(worker.stream.opened.time for worker in workers)
        worker_accounts = []
        for worker in workers:
            worker_accounts += _worker_accounts(job.host_spaces[worker], lead, start_times)
        has_peers = any(other is not lead for other in active_leads)
        others_holder = Holder.PEERS if has_peers else Holder.CHILDREN
        breakdowns.append(
            _host_breakdown(job.host_spaces[lead], job.tree, worker_accounts, others_holder)
        )
    for space in (*job.from_outside, *job.gpu_spaces):
        breakdowns.append(_gpu_breakdown(space) if space.pool else _host_breakdown(space))
    return breakdowns


def _gpu_breakdown(space: MemorySpace) -> Breakdown:
    assert space.pool
    states = space.pool.states
    live = [state.live for state in states]
    reserved = [max(state.reserved or 0, state.live) for state in states]
    idle = minus(reserved, [state.peak for state in states])

    named = measured_accounts(space)
    named_bytes = space.process.timeline.total(account.bytes for account in named)
    unexplained = new_account(space, Holder.UNEXPLAINED, minus(live, named_bytes))
    accounts = _fit_to_resident(apply_estimates([*named, unexplained]), live)
    free = new_account(space, Holder.FREE_POOL, minus(reserved, live), reported=idle)
    return Breakdown(space, reserved, [*accounts, free])


def _host_breakdown(
    space: MemorySpace,
    tree: Sequence[TreeSample] = (),
    worker_accounts: Sequence[Account] = (),
    others_holder: Holder = Holder.PEERS,
) -> Breakdown:
    """Return a process's breakdown. `others_holder` gets the rest of other processes' memory."""
    timeline = space.process.timeline
    samples = timeline.samples
    shared, files, in_others, child_counts = [], [], [], []
    for sample in samples:
        nearby = _nearest_tree_samples(sample, tree)
        shared_bytes = _shared_bytes(sample, nearby)
        shared.append(shared_bytes)
        files.append((sample.rss or 0) - (sample.anonymous or 0) - shared_bytes)
        in_others.append(_bytes_in_other_processes(sample, shared_bytes, nearby))
        child_counts.append(nearby[0].processes - 1 if nearby else 0)

    # A line's shared pages are resident even where only another process, or none, has them mapped.
    claimed = [(sample.line_shared or 0) + (sample.pinned_size or 0) for sample in samples]
    mapped_here = list(map(min, claimed, shared))
    mapped_elsewhere = list(map(min, minus(claimed, shared), in_others))
    unmapped = [sample.line_detached or 0 for sample in samples]
    anonymous = [sample.anonymous or 0 for sample in samples]
    resident = timeline.total([anonymous, mapped_here, mapped_elsewhere, unmapped])
    unclaimed_shared = minus(shared, claimed)

    others = minus(in_others, mapped_elsewhere)
    in_workers = timeline.total(account.bytes for account in worker_accounts)
    rest_of_others = new_account(space, others_holder, minus(others, in_workers))
    accounts = [
        *_fit_to_resident(_own_accounts(space, resident), resident),
        new_account(space, Holder.SHARED, unclaimed_shared),
        new_account(space, Holder.FILES, files),
        *_fit_to_resident([*worker_accounts, rest_of_others], others),
    ]
    whole = timeline.total([resident, unclaimed_shared, files, others])
    return Breakdown(space, whole, accounts, child_counts)


def _own_accounts(space: MemorySpace, resident: Series) -> list[Account]:
    """Return the accounts of a process's own memory, those most likely to be untouched first."""
    timeline = space.process.timeline
    slack = _slack_accounts(space)
    named = measured_accounts(space)
    named_bytes = timeline.total(account.bytes for account in named)
    pool_index = [sample.pool_index or 0 for sample in timeline.samples]
    known = timeline.total([named_bytes, pool_index, *(account.bytes for account in slack)])
    unnamed = minus(resident, known)
    imports = _import_bytes(space.process, unnamed)

    unexplained = minus(unnamed, imports)
    if timeline.live and not space.has_lines:
        # malloc's own count shows an allocation at once, while RSS waits for the first write.
        allocated = [live - part for live, part in zip(timeline.live, named_bytes, strict=True)]
        for index in range(timeline.start, len(unexplained)):
            growth = allocated[index] - allocated[timeline.start]
            unexplained[index] = max(unexplained[index], growth)

    named.sort(key=lambda account: account.holder is Holder.STAGE)
    return [
        *slack,
        new_account(space, Holder.POOL_INDEX, pool_index),
        *apply_estimates([new_account(space, Holder.UNEXPLAINED, unexplained), *named]),
        new_account(space, Holder.IMPORTS, imports),
    ]


def _slack_accounts(space: MemorySpace) -> list[Account]:
    """Return the accounts of the free memory that malloc and TensorFlow's host pools keep."""
    samples = space.process.timeline.samples
    pool_resident = [sample.pool_resident or 0 for sample in samples]
    pool_used = [sample.pool_used or 0 for sample in samples]
    # Room that every step uses for temporaries is free, but it is not idle.
    pool_needed = [max(sample.pool_peak or 0, sample.pool_used or 0) for sample in samples]
    pool_idle = minus(pool_resident, pool_needed)
    pinned_size = [sample.pinned_size or 0 for sample in samples]
    pinned_used = [sample.pinned_used or 0 for sample in samples]
    return [
        new_account(space, Holder.FREE_HEAP, [sample.heap_free or 0 for sample in samples]),
        new_account(space, Holder.FREE_POOL, minus(pool_resident, pool_used), reported=pool_idle),
        new_account(space, Holder.FREE_PINNED, minus(pinned_size, pinned_used)),
    ]


def _import_bytes(process: Process, unnamed: list[float]) -> list[float]:
    """Return the part of the `unnamed` memory that is due to imports, at each sample."""
    samples, start = process.timeline.samples, process.timeline.start
    baseline: float = 0
    if process.has_agent:
        # By the agent's first sample, all memory that no line holds has come from imports.
        baseline = unnamed[start] - (samples[start].import_bytes or 0)
    since_start = [max(baseline + (sample.import_bytes or 0), 0) for sample in samples[start:]]
    return unnamed[:start] + since_start


def _fit_to_resident(accounts: Sequence[Account], resident: Series) -> list[Account]:
    """Mark as untouched the bytes by which the accounts exceed `resident`."""
    stages = {position for position, account in enumerate(accounts) if account.stage}
    parts = untouched_parts([account.bytes for account in accounts], resident, written=stages)
    return [
        replace(account, untouched=parts.get(position)) for position, account in enumerate(accounts)
    ]


def _nearest_tree_samples(sample: Sample, tree: Sequence[TreeSample]) -> Sequence[TreeSample]:
    """Return the supervisor's samples of the process tree just before and just after `sample`."""
    after = bisect_left(tree, sample.time, key=lambda tree_sample: tree_sample.time)
    return tree[max(after - 1, 0) : after + 1]


def _shared_bytes(sample: Sample, nearby: Sequence[TreeSample]) -> int:
    """Return a process's resident shared memory, in which the kernel includes pinned pages."""
    not_anonymous = (sample.rss or 0) - (sample.anonymous or 0)
    shared = sample.shared
    if shared is None:
        # An older agent did not tell shared pages from those of a file.
        files = [tree_sample.file_bytes for tree_sample in nearby if tree_sample.file_bytes]
        file_bytes = max(files, default=not_anonymous)
        shared = max(not_anonymous - file_bytes, sample.pinned_size or 0)
    return min(shared, not_anonymous)


def _bytes_in_other_processes(sample: Sample, shared: int, nearby: Sequence[TreeSample]) -> int:
    """Return the memory of the job's other processes at the time of `sample`."""
    estimates = []
    for tree_sample in nearby:
        if tree_sample.processes <= 1:
            continue
        if tree_sample.file_bytes:
            own = (sample.anonymous or 0) + shared
            estimates.append(tree_sample.bytes - tree_sample.file_bytes - own)
        else:
            estimates.append(tree_sample.bytes - (sample.rss or 0))
    # Take the smaller, or memory that this process has just freed would be charged to the others.
    return max(min(estimates, default=0), 0)


def _worker_accounts(space: MemorySpace, lead: Process, start_times: Series) -> list[Account]:
    """Return the accounts of a worker's holders, resampled at the samples of its lead process."""
    sample_indices = _worker_sample_indices(space.process, lead, start_times)
    if all(index is None for index in sample_indices):
        return []
    accounts = []
    for own in _host_breakdown(space).accounts:
        stands_for_lines = own.holder is Holder.UNEXPLAINED and not space.has_lines
        is_named = own.stage or own.line or own.library
        if own.peak and (is_named or stands_for_lines):
            moved = replace(
                own,
                phases=lead.phases,
                own_sample_indices=sample_indices,
                own_bytes=own.bytes,
                untouched=None,
            )
            reported = moved.resample(own.reported) if own.reported else None
            accounts.append(replace(moved, bytes=moved.resample(own.bytes), reported=reported))
    return accounts


def _worker_sample_indices(worker: Process, lead: Process, start_times: Series) -> list[int | None]:
    """Return the worker's latest sample at each of the lead's, or None while it is not alive.

    `start_times` has the times at which the lead's workers started, in order.
    """
    times = worker.timeline.times
    end = times[-1]
    if not worker.has_exited:
        longest_gap = max((after - before for before, after in pairwise(times)), default=0)
        end += max(_GRACE_GAPS * longest_gap, _SHORTEST_GRACE)
    # A worker that starts after this one's last sample is taken to have replaced it.
    successor = bisect_right(start_times, times[-1])
    if successor < len(start_times):
        end = min(end, start_times[successor])
    return [
        bisect_right(times, time) - 1 if times[0] <= time <= end else None
        for time in lead.timeline.times
    ]
