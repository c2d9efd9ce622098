from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st
from madeup import Job

from tfleak.experiments.compare import compare, same_findings


def with_shuffles(sizes, offset=0, steps=20):
    job = Job()
    source = job.source()
    held = {
        job.stage("shuffle", "Shuffle", source, line=10 * n + offset, buffer_size=16 * mib): mib
        for n, mib in enumerate(sizes, start=1)
    }
    for _ in range(steps):
        job.step(holding=held)
    return job.report()


@given(st.lists(st.integers(80, 900), min_size=1, max_size=4), st.integers(0, 40))
def test_lines_that_read_alike_are_paired_in_order_however_far_they_move(sizes, offset):
    result = compare(with_shuffles(sizes), with_shuffles(sizes, offset))
    assert {change.status for change in result.findings} == {"still-there"}
    assert all(change.after.line == change.before.line + offset for change in result.findings)
    assert all(stage.before_bytes == stage.after_bytes for stage in result.stages)


def test_a_finding_is_found_again_among_lines_that_read_alike():
    recorded, rerun = with_shuffles([400, 400]), with_shuffles([400, 400])
    assert len(recorded.findings) == 2
    for finding in recorded.findings:
        assert same_findings(finding, rerun)[0].line == finding.line


def test_another_program_needs_the_same_diagnosis_but_not_the_same_source():
    report = with_shuffles([400])
    [finding] = report.findings
    elsewhere = replace(finding, file="repro.py", line=3, source="xyz")
    assert not same_findings(elsewhere, replace(report, findings=[replace(finding, stage="cache")]))
    assert same_findings(elsewhere, report, same_program=False) == [finding]
    assert not same_findings(replace(finding, verdict="leak"), report, same_program=False)


def test_a_stage_is_matched_after_its_argument_was_edited():
    before, after = with_shuffles([400]), with_shuffles([4], 3)
    after.stages[1] = replace(after.stages[1], source="data = data.shuffle(64, seed=1)")
    result = compare(before, after)
    assert [change.status for change in result.findings] == ["fixed"]
    assert [(s.before_place, s.after_place) for s in result.stages] == [
        ("train.py:10", "train.py:13")
    ]


def test_a_run_that_is_too_short_shows_nothing_to_be_fixed():
    result = compare(with_shuffles([400]), with_shuffles([4], steps=2))
    assert result.outcomes == {"not-seen", "inconclusive"}
