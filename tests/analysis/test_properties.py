"""What holds of every diagnosis, on jobs that are put together from faults at random."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from madeup import Job
from support import MIB

from tfleak.analysis.accounts.breakdown import build_breakdowns
from tfleak.analysis.diagnose import diagnose, policy_for
from tfleak.analysis.model.job import Job as Model
from tfleak.analysis.rules import RULES
from tfleak.recording import events as e

STEPS = 120
# The share of its size that each sort of holder has at a step.
SHAPES = {
    "leak": lambda step: step / STEPS,
    "late leak": lambda step: max(step / STEPS - 0.7, 0) / 0.3,
    "retracing": lambda step: step / STEPS,
    "deque": lambda step: step / STEPS,
    "filled": lambda step: min(3 * step / STEPS, 1),
    "data": lambda step: 1,
    "shuffle": lambda step: 1,
    "endless cache": lambda step: step / STEPS,
}
faults = st.lists(st.tuples(st.sampled_from(sorted(SHAPES)), st.integers(1, 900)), max_size=5)
few = settings(max_examples=40)


def job_with(faults, untouched=0):
    job, holders = Job(), []
    for number, (sort, _) in enumerate(faults):
        line = 100 * (number + 1)
        if sort == "shuffle":
            holder = job.stage("shuffle", "Shuffle", job.source(), line=line, buffer_size=10)
        elif sort == "endless cache":
            endless = job.stage("repeat", "Repeat", job.source(10), line=line - 1, count=-1)
            holder = job.stage("cache", "Cache", endless, line=line)
        else:
            holder = job.line(line)
        holders.append((holder, job.activity("trace", line) if sort == "retracing" else None))
    for step in range(1, STEPS + 1):
        held = {}
        job.counts += [e.Survey(True)] * (step % 40 == 0)
        for (holder, traces), (sort, mib) in zip(holders, faults, strict=True):
            held[holder] = mib * SHAPES[sort](step)
            size = int(held[holder] * MIB)
            if traces:
                job.count(traces, step)
                job.counts.append(e.Traces(traces, "step", functions=1))
            if step % 40 == 0 and sort in ("leak", "deque", "filled"):
                name, id = e.Reference(f"kept{holder}", "global"), 9000 + holder
                job.counts.append(e.Keeper(id, name, "list", size, {str(holder): size}, items=step))
                job.counts += [e.Container(id, "deque", step, 999, size // step)] * (
                    sort == "deque"
                )
        resident = int((100 + sum(held.values()) * (1 - untouched)) * MIB)
        job.step(holding=held, anonymous=resident, rss=resident + 200 * MIB)
    return job


@few
@given(faults, st.integers(0, 999))
def test_the_order_of_the_rules_changes_nothing(faults, seed):
    recording = job_with(faults).recording()
    shuffled = random.Random(seed).sample(RULES, len(RULES))
    assert diagnose(recording, rules=shuffled) == diagnose(recording)


@few
@given(faults)
def test_findings_never_add_up_to_more_than_grew(faults):
    findings = job_with(faults).report().findings
    assert sum(finding.held_bytes for finding in findings) <= sum(mib for _, mib in faults) * MIB


@few
@given(faults)
def test_each_large_fault_is_one_finding_with_its_own_bytes(faults):
    faults = [(sort, mib + 100) for sort, mib in faults]
    found = {
        finding.line: finding.held_bytes / MIB for finding in job_with(faults).report().findings
    }
    real = {100 * (n + 1): mib for n, (sort, mib) in enumerate(faults) if sort != "data"}
    assert found == pytest.approx(real, rel=0.05)


@few
@given(
    st.sampled_from(sorted(SHAPES.keys() - {"data"})),
    st.sampled_from(sorted(SHAPES)),
    st.integers(1, 60),
)
def test_a_small_fault_does_not_move_a_large_finding(large, small, mib):
    def finding(*others):
        findings = job_with([(large, 600), *others]).report().findings
        [own] = [finding for finding in findings if finding.line == 100]
        return own.verdict, own.kind, own.held_bytes, own.ceiling_bytes, own.kept_by

    assert finding((small, mib)) == finding()


@few
@given(faults, st.floats(0, 0.9))
def test_the_accounts_add_up_whatever_is_resident(faults, untouched):
    recording = job_with(faults, untouched).recording()
    [breakdown] = build_breakdowns(Model(recording, policy_for(recording)))
    for at, sample in enumerate(breakdown.space.process.timeline.samples):
        parts = [account.resident[at] for account in breakdown.accounts]
        assert min(parts) >= -1 and sum(parts) == pytest.approx(sample.rss, abs=1)


@few
@given(faults)
def test_an_account_that_no_rule_explains_is_still_a_finding(faults):
    findings = diagnose(job_with([("leak", 300), *faults]).recording(), rules=[]).findings
    assert {finding.kind for finding in findings} == {"unexplained"}
    assert any(finding.held_bytes == pytest.approx(300 * MIB, rel=0.05) for finding in findings)
