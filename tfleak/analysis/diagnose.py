"""Runs the steps of the analysis on one recording, and gives access to the results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tfleak.analysis import arbiter, large_peaks, patch_outcome, shortages, trials, verdict
from tfleak.analysis.accounts.breakdown import Breakdown, build_breakdowns
from tfleak.analysis.arbiter.peaks import with_large_peaks, without_side_effects
from tfleak.analysis.diagnosis import Diagnosis
from tfleak.analysis.findings import write_findings
from tfleak.analysis.forecast import assemble, pending
from tfleak.analysis.forecast.batch import BatchSizing, find_batch, main_process
from tfleak.analysis.forecast.time_to_limit import LeakProjector
from tfleak.analysis.model import attached, remedies
from tfleak.analysis.model.job import Job
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.progress import find_progress
from tfleak.analysis.model.stages import StageUsage
from tfleak.analysis.policy import DEFAULT, FROM_OUTSIDE, Policy
from tfleak.analysis.rules import RULES
from tfleak.analysis.rules.rule import Rule
from tfleak.analysis.sections import (
    call_paths,
    gpus,
    holders,
    memory,
    outcome,
    peaks,
    ranks,
    read_ahead,
    stalls,
)
from tfleak.analysis.trend import is_climbing
from tfleak.recording.events import PatchOutcome, Trial
from tfleak.recording.streams import Recording
from tfleak.report import Finding, Report, Stall


@dataclass(frozen=True)
class Evidence:
    """What was recorded of the process in which a finding was made."""

    process: Process
    stages: Mapping[int, StageUsage]  # by stage id

    def is_climbing(self, usage: StageUsage) -> bool:
        """Return whether a stage was still growing when the recording ended."""
        return is_climbing(usage.bytes, self.process.policy)


class Analysis:
    """The analysis of one recording. Each part is worked out when it is first asked for.

    It keeps the recording alive. To hold the results of many ranks, keep only their `diagnosis`.
    """

    def __init__(
        self, recording: Recording, policy: Policy | None = None, rules: Sequence[Rule] = RULES
    ) -> None:
        """Unless a `policy` is given, it follows from how the job was watched."""
        self.recording = recording
        self._job = Job(attached.since_injection(recording), policy or policy_for(recording))
        self._rules = rules

    @property
    def report(self) -> Report:
        """The report of this recording by itself, without regard to other ranks."""
        return self.diagnosis.report

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """The result in a form that can be merged with those of other ranks."""
        return _diagnose_job(self._job, self._breakdowns, self._rules)

    def evidence_for(self, finding: Finding) -> Evidence | None:
        """Return the evidence behind a finding, or None if its process had no agent."""
        process = next((one for one in self._job.processes if one.pid == finding.pid), None)
        if process is None:
            return None
        for breakdown in self._breakdowns:
            if breakdown.space.process is process and not breakdown.space.pool and breakdown.stages:
                return Evidence(process, breakdown.stages)
        return Evidence(process, self._job.host_spaces[process].stages)

    def batch_sizing(self) -> BatchSizing | None:
        """Return a guide for reruns at other batch sizes, or None if the job sets no such size."""
        process = main_process(self._job)
        batch = find_batch(process) if process else None
        if process is None or batch is None:
            return None
        return BatchSizing(process, batch, self.diagnosis.forecast)

    def seconds_in_main_loop(self, horizon: float) -> float:
        """Return the time spent in the job's loop, or 0 if that only prepares for later work.

        A later call or checkpoint does not count as such work if it is over `horizon` seconds away.
        """
        seconds = 0.0
        for lead in self._job.leads:
            progress = find_progress(lead)
            if progress and not pending.prepares_for_later_work(progress, horizon):
                seconds = max(seconds, progress.phase.seconds)
        return seconds

    @cached_property
    def _breakdowns(self) -> list[Breakdown]:
        return build_breakdowns(self._job)


def diagnose(
    recording: Recording, policy: Policy | None = None, rules: Sequence[Rule] = RULES
) -> Report:
    """Return the report of one recording. This is a shorthand for tests and benchmarks."""
    return Analysis(recording, policy, rules).report


def policy_for(recording: Recording) -> Policy:
    """Return the policy that suits the way in which the job was watched."""
    launch = recording.launch
    if not launch:
        return DEFAULT
    policy = FROM_OUTSIDE if launch.attached else DEFAULT
    return replace(policy, least_retained=launch.min_retained_bytes)


def _diagnose_job(job: Job, breakdowns: Sequence[Breakdown], rules: Sequence[Rule]) -> Diagnosis:
    """Judge the accounts, select the findings, and assemble every section of the report."""
    judgements = []
    if job.processes or job.is_attached:
        judgements = [arbiter.judge(breakdown, rules) for breakdown in breakdowns]

    run = outcome.describe_run(job)
    was_cut_short = (run.end, run.exit_code) != ("exited", 0)
    pause = stalls.find_last_pause(job) if was_cut_short else None
    last_holders = []
    if was_cut_short or job.ran_out:
        last_holders = holders.holders_at_end(job, breakdowns)

    peak_candidates = large_peaks.find(judgements, run)
    judgements = without_side_effects(judgements, peak_candidates)
    selected = arbiter.select(
        judgements, shortages.exhausted_pools(job), shortages.largest_holder(job, last_holders)
    )
    selected = with_large_peaks(selected, peak_candidates)
    largest = memory.find_main_process(breakdowns)
    findings = write_findings(selected, run, LeakProjector(job, judgements, run).growth, largest)
    conclusion = verdict.decide(findings, judgements, run, pause)

    hosts = [judgement for judgement in judgements if not judgement.breakdown.space.pool]
    devices = gpus.describe(job)
    latest_trials = {trial.change: trial for trial in job.recording.all(Trial)}
    tested_patches = job.recording.last(PatchOutcome)
    draft = Report(
        verdict=conclusion.verdict,
        headline="",
        details=[],
        run=run,
        findings=patch_outcome.with_patches(findings, tested_patches),
        stages=[row for host in hosts for row in holders.stage_rows(host, judgements)],
        in_flight=[row for host in hosts for row in read_ahead.describe(host.breakdown)],
        lines=holders.line_rows(job, hosts),
        memory=memory.describe_peak(largest) if largest and job.processes else None,
        history=memory.describe_history(job, largest, findings) if largest else None,
        peaks=peaks.describe(job, findings),
        call_paths=call_paths.describe(largest, breakdowns),
        forecast=assemble.describe(job, judgements, run, findings),
        gpus=devices,
        cgroup=outcome.describe_cgroup(job.recording),
        last_holders=last_holders if was_cut_short else [],
        stall=pause if isinstance(pause, Stall) else None,
        notes=outcome.collect_notes(job),
        remedies=sorted({name for process in job.processes for name in remedies.applied(process)}),
        trials=[trials.describe(trial) for trial in latest_trials.values()],
        patch_trials=patch_outcome.describe_outcome(tested_patches),
        environment=outcome.describe_environment(job),
    )
    remarks = [*read_ahead.autotune_remarks(job), *gpus.remarks(job, devices)]
    if largest and not findings:
        remarks += memory.library_pool_remarks(largest)
    diagnosis = Diagnosis(draft=draft, conclusion=conclusion, remarks=list(dict.fromkeys(remarks)))
    return ranks.add_rank_table(diagnosis, ranks.rows_in_one_recording(judgements, findings))
