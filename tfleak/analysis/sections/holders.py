"""The tables of stages and of lines."""

from collections.abc import Iterator, Sequence

from tfleak.analysis.accounts.account import Account
from tfleak.analysis.arbiter import Judgement
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.lines import Place
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import feeding_stages
from tfleak.report import LineRow, StageRow, Verdict
from tfleak.report.words import MIB

_MOST_LINES = 20


def growing(judgements: Sequence[Judgement]) -> set[Account]:
    leaks = (g for each in judgements for g in each.findings if g.verdict is Verdict.LEAK)
    accounts = (claim.case.account for group in leaks for claim in group.claims)
    return {account for account in accounts if account.shape.has_risen}


def stage_rows(host: Judgement, judgements: Sequence[Judgement]) -> Iterator[StageRow]:
    """Each stage on the device where it holds the most."""
    process = host.books.space.process
    own = [each for each in judgements if each.books.space.process is process]
    leaking = {each.stage.stage.id for each in growing(own) if each.stage and not each.is_worker}
    for pipeline in host.books.space.pipelines:
        for position, id in enumerate(each.stage.id for each in pipeline.usages):
            books = max((each.books for each in own), key=lambda books: books.stages[id].peak)
            usage, pool = books.stages[id], books.space.pool
            stage, capacity, frame = usage.stage, usage.capacity, usage.frame
            grows = stage.id in leaking
            inputs = feeding_stages(process.topology, stage.id)
            if stage.added_by_tensorflow and position:  # after the stages that it merged
                inputs = [pipeline.usages[position - 1].stage.id]
            outer = process.topology.nodes.get(usage.node.outer or 0)
            yield StageRow(
                pipeline=pipeline.label,
                name=usage.name,
                file=process.places.file(frame) if frame else None,
                line=frame.line if frame else None,
                source=frame.source if frame else None,
                pid=process.pid,
                added_by=usage.added_by,
                peak_bytes=usage.peak if usage.known else None,
                peak_elements=usage.peak_elements,
                capacity_elements=capacity.elements if capacity and not grows else None,
                ceiling_bytes=None if grows else usage.ceiling,
                bound="none" if grows else usage.bound,
                method=usage.method,
                grows=grows,
                id=stage.id,
                inputs=inputs,
                inside=outer.stage if outer and outer.stage != stage.id else None,
                device=pool.label if pool else "host",
            )


def line_rows(job: Job, judgements: Sequence[Judgement]) -> list[LineRow]:
    """Each over all the paths that call it."""
    leaking = growing(judgements)
    rows: dict[Process, list[LineRow]] = {process: [] for process in job.processes}
    paths: dict[tuple[Process, Place], list[Account]] = {}
    for account in (each for judged in judgements for each in judged.books.accounts):
        if account.line:
            paths.setdefault((account.space.process, account.line.place), []).append(account)
    for (process, _), own in paths.items():
        fullest = max(own, key=lambda account: account.peak).line
        peak = max(process.timeline.total(account.own or account.bytes for account in own))
        if fullest and peak >= MIB:
            rows[process].append(
                LineRow(
                    file=process.places.file(fullest.frames[0]),
                    line=fullest.frames[0].line,
                    source=fullest.frames[0].source,
                    called_from=process.places.callers(fullest.frames),
                    pid=process.pid,
                    peak_bytes=round(peak),
                    grows=not leaking.isdisjoint(own),
                )
            )
    return [
        row
        for own in rows.values()
        for row in sorted(own, key=lambda r: -r.peak_bytes)[:_MOST_LINES]
    ]
