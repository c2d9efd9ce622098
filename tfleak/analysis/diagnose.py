"""The way in: recording -> model -> accounts -> rules -> arbiter -> Report."""

from collections.abc import Sequence
from dataclasses import replace

from tfleak.analysis import arbiter, shortages, trials, verdict
from tfleak.analysis.accounts.books import keep_books
from tfleak.analysis.diagnosis import Diagnosis
from tfleak.analysis.findings import write_findings
from tfleak.analysis.forecast import assemble
from tfleak.analysis.forecast.time_to_limit import LeakProjector
from tfleak.analysis.model import attached, remedies
from tfleak.analysis.model.job import Job
from tfleak.analysis.policy import DEFAULT, FROM_OUTSIDE, Policy
from tfleak.analysis.rules import RULES
from tfleak.analysis.rules.rule import Rule
from tfleak.analysis.sections import (
    autotune,
    chart,
    gpus,
    holders,
    in_flight,
    last_moment,
    outcome,
    peaks,
    ranks,
    split,
)
from tfleak.recording.events import Trial
from tfleak.recording.streams import Recording
from tfleak.report import Report, Stall


def diagnose(
    recording: Recording, policy: Policy | None = None, rules: Sequence[Rule] = RULES
) -> Report:
    """Return the report of one recording by itself, without regard to other ranks."""
    return analyse(recording, policy, rules).report


def analyse(
    recording: Recording, policy: Policy | None = None, rules: Sequence[Rule] = RULES
) -> Diagnosis:
    """Return the diagnosis of one recording, which can be merged with those of other ranks."""
    recording = attached.since_injection(recording)
    job = Job(recording, policy_for(recording, policy))
    books = keep_books(job)
    judgements = [arbiter.judge(each, rules) for each in books if job.processes or job.is_attached]

    run = outcome.describe_run(job)
    cut_short = (run.end, run.exit_code) != ("exited", 0)
    pause = last_moment.find_last_pause(job) if cut_short else None
    last_holders = last_moment.holders_at_end(job, books) if cut_short or job.ran_out else []
    selected = arbiter.select(
        judgements, shortages.exhausted_pools(job), shortages.largest_holder(job, last_holders)
    )
    findings = write_findings(selected, run, LeakProjector(job, judgements, run).growth)
    forecast = assemble.describe(job, judgements, run, findings)
    conclusion = verdict.decide(findings, judgements, run, pause)

    hosts = [each for each in judgements if not each.books.space.pool]
    largest = split.largest(books)
    devices = gpus.describe(job)
    remarks = [*autotune.over_budget(job), *gpus.remarks(job, devices)]
    draft = Report(
        verdict=conclusion.verdict,
        headline="",
        details=[],
        run=run,
        findings=findings,
        stages=[row for each in hosts for row in holders.stage_rows(each, judgements)],
        in_flight=[row for each in hosts for row in in_flight.describe(each.books)],
        lines=holders.line_rows(job, hosts),
        memory=split.describe(largest) if largest and job.processes else None,
        history=chart.describe(job, largest, holders.growing(hosts)) if largest else None,
        peaks=peaks.describe(job, findings),
        forecast=forecast,
        gpus=devices,
        cgroup=outcome.describe_cgroup(recording),
        last_holders=last_holders if cut_short else [],
        stall=pause if isinstance(pause, Stall) else None,
        notes=outcome.collect_notes(job),
        remedies=sorted({name for process in job.processes for name in remedies.applied(process)}),
        trials=[trials.describe(t) for t in {t.change: t for t in recording.all(Trial)}.values()],
        environment=outcome.describe_environment(job),
    )
    diagnosis = Diagnosis(draft=draft, conclusion=conclusion, remarks=list(dict.fromkeys(remarks)))
    return ranks.add_rank_table(diagnosis, ranks.rows_in_one_recording(judgements, findings))


def policy_for(recording: Recording, given: Policy | None = None) -> Policy:
    """Unless one is given, it follows from how the job was watched."""
    launch = recording.launch
    if given or not launch:
        return given or DEFAULT
    return replace(
        FROM_OUTSIDE if launch.attached else DEFAULT, least_retained=launch.min_retained_bytes
    )
