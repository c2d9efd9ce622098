"""The outlook of the host and of each GPU, from their books."""

from collections.abc import Sequence
from dataclasses import replace

from tfleak.analysis.arbiter import Judgement
from tfleak.analysis.forecast import growth, slack, stages
from tfleak.analysis.forecast.outlook import Outlook, Share
from tfleak.analysis.forecast.workers import Turnover
from tfleak.analysis.model.arithmetic import SOURCES
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.progress import Progress, find_progress, progress_in
from tfleak.recording.events import Peak


def of_host(
    job: Job, judgements: Sequence[Judgement], peak: int, loop: Progress | None = None
) -> Outlook | None:
    """Return the outlook of the job's RAM. With `loop`, it is that of going on with that loop."""
    hosts = [each for each in judgements if not each.books.space.pool]
    if not hosts:
        return None
    turnover = Turnover(judgements)
    shares = {each.books: _share(each, turnover, loop) for each in hosts}

    def importance(judgement: Judgement) -> tuple[bool, bool, float]:
        own = shares[judgement.books].progress
        return loop is not None and own is loop, own is not None, max(judgement.books.total)

    main = max(hosts, key=importance)
    progress, timeline = shares[main.books].progress, main.books.space.process.timeline
    first, last = _of_late(progress)
    spikes = (s.peak_bytes for s in job.tree if timeline.times[first] < s.time)
    recent = max([*main.books.total[first:][: last - first + 1], *spikes])
    # One that ended earlier will add nothing.
    going = (e for e in hosts if e is not main and _last_time(e) >= timeline.times[first])
    gpus = (_share(each, turnover, loop) for each in judgements if each.books.space.pool)
    copied = (replace(s, terms=[term for term in s.terms if term.is_the_hosts]) for s in gpus)
    return Outlook(peak, min(recent, peak), [*(shares[e.books] for e in (main, *going)), *copied])


def of_gpu(
    judgement: Judgement, judgements: Sequence[Judgement], loop: Progress | None = None
) -> Outlook:
    pool, share = judgement.books.space.pool, _share(judgement, Turnover(judgements), loop)
    assert pool
    share = replace(share, terms=[term for term in share.terms if not term.is_the_hosts])
    first, _ = _of_late(share.progress)
    return Outlook(pool.peak, max(state.peak for state in pool.states[first:]), [share])


def as_if_on_a_gpu(host: Outlook, job: Job) -> Outlook | None:
    """The tensors outside the pipelines, and the arrays that their sources would put there."""
    found = [
        (space, peak)
        for space in job.hosts.values()
        for peak in space.process.timeline.all(Peak)[-1:]
    ]
    sizes = [
        sum(part.bytes for part in peak.parts if part.kind != "blocks" and not part.stage)
        + sum(
            usage.peak
            for usage in space.stages.values()
            if usage.node.op in SOURCES and usage.node.data_origin in ("array", "list")
        )
        for space, peak in found
    ]
    if not any(sizes):
        return None
    main = host.shares[0]
    tensors = replace(main, terms=[term for term in main.terms if term.is_tensors])
    return Outlook(max(sizes), max(sizes), [tensors])


def _share(judgement: Judgement, turnover: Turnover, loop: Progress | None) -> Share:
    books = judgement.books
    process = books.space.process
    progress = _progress_during(process, loop) if loop else find_progress(process)
    terms, rate = growth.terms(judgement, progress, turnover)
    terms += () if books.space.pool else stages.unread(books, progress)
    beside = slack.terms(judgement, progress, terms, rate) if progress else ()
    return Share(progress, [*terms, *beside])


def _progress_during(process: Process, loop: Progress) -> Progress | None:
    """Return a process's progress in its last phase that ran at the same time as `loop`."""
    if process is loop.process:
        return loop
    began, ended = (loop.process.timeline.times[loop.indices[end]] for end in (0, -1))
    times = process.timeline.times
    for phase in reversed(process.phases):
        if times[phase.indices[0]] < ended and began < times[phase.indices[-1]]:
            return progress_in(process, phase)
    return None


def _of_late(progress: Progress | None) -> tuple[int, int]:
    """The samples of the latter half of what was seen."""
    if progress is None:
        return -1, -1
    placed = zip(progress.positions, progress.indices, strict=True)
    return next(at for p, at in placed if p >= progress.now - progress.span / 2), progress.indices[
        -1
    ]


def _last_time(judgement: Judgement) -> float:
    return judgement.books.space.process.timeline.times[-1]
