"""What must hold of every real run in the corpus."""

import json
import re

import archives
import jsonschema
import pytest
from archives import report_of
from runs import RUNS

from tfleak.analysis.accounts.breakdown import build_breakdowns
from tfleak.analysis.diagnose import diagnose, policy_for
from tfleak.analysis.model.job import Job
from tfleak.analysis.rules import RULES
from tfleak.bundle.redaction import Redactor
from tfleak.recording import thinning
from tfleak.render.formats import render_json
from tfleak.report import Kind
from tfleak.report.schema import json_schema

VALIDATOR = jsonschema.Draft202012Validator(json_schema())
every_run = pytest.mark.parametrize("name", archives.NAMES)


def test_every_run_is_recorded_and_every_kind_is_found():
    assert set(RUNS) == {name.partition(archives.RANK)[0] for name in archives.NAMES}
    found = {finding.kind for name in archives.NAMES for finding in report_of(name).findings}
    assert set(Kind) - found == set()


@every_run
def test_no_recording_has_a_path_of_the_machine_that_made_it(name):
    text = b"".join(archives.streams_of(name).values()).decode()
    top_folders = set(re.findall(r"""["' (=:](/[\w.-]+)/""", text))
    assert top_folders <= {"/project", "/python", "/site-packages", "/usr"}


@every_run
def test_the_accounts_add_up_at_every_sample(name):
    recording = archives.load(name)
    job = Job(recording, policy_for(recording))
    for breakdown in build_breakdowns(job):
        for at, whole in enumerate(breakdown.total):
            parts = [account.resident[at] for account in breakdown.accounts]
            assert min(parts) >= -1 and sum(parts) == pytest.approx(whole, abs=1)
        if not breakdown.space.pool and all(look.processes <= 1 for look in job.tree):
            samples = breakdown.space.process.timeline.samples
            assert breakdown.total == [
                sample.rss + (sample.line_detached or 0) for sample in samples
            ]


@every_run
def test_the_split_and_the_chart_add_up_and_follow_the_schema(name):
    report = json.loads(render_json(report_of(name)))
    history, memory = report.pop("history"), report["memory"]
    VALIDATOR.validate(report)
    for peak in report["peaks"]:
        sizes = [holder["bytes"] for holder in peak["holders"]]
        assert (sum(sizes), sizes) == (peak["live_bytes"], sorted(sizes, reverse=True))
    columns = zip(*(band["bytes"] for band in history["bands"]), strict=True)
    assert [*map(sum, columns)] == history["total_bytes"]
    assert min(min(band["bytes"]) for band in history["bands"]) >= 0
    for parts in [[*filter(None, memory["peak"].values())]] if memory else ():
        assert sum(parts) == 2 * memory["peak"]["total"] and min(parts) > 0


def test_a_gpus_points_have_the_peaks_within_steps():
    [gpu] = report_of("simulated_gpu_fit").gpus
    assert max(point.peak_live_bytes for point in gpu.steps) == gpu.peak_live_bytes
    assert max(point.live_bytes for point in gpu.steps) < gpu.peak_live_bytes / 1.5


def test_the_row_of_prefetch_to_device_has_what_waits_on_the_gpu():
    report = report_of("simulated_gpu_prefetched")
    row = max(report.stages, key=lambda stage: stage.peak_bytes or 0)
    assert (row.device, row.peak_bytes) == ("gpu:0", report.findings[0].held_bytes)
    assert row.peak_bytes == pytest.approx(25 * 6 << 20, rel=0.1)


def test_resnet50_has_the_weights_and_the_state_of_arithmetic():
    """Of its 25,636,712 parameters, 53,120 are not trained."""
    roles = report_of("simulated_gpu_resnet").peaks[0].roles
    assert roles["weights"] == pytest.approx(4 * 25_636_712, rel=0.005)
    assert roles["optimizer"] == pytest.approx(2 * 4 * 25_583_592, rel=0.005)


@every_run
def test_the_rules_in_reverse_give_the_same_report(name):
    assert diagnose(archives.load(name), rules=RULES[::-1]) == report_of(name)


@every_run
def test_thinning_does_not_change_the_verdict(name):
    streams = {}
    for file, data in archives.streams_of(name).items():
        *lines, snapshot = data.splitlines(keepends=True)
        streams[file] = thinning.thinned(lines, len(data) // 2) + snapshot
    whole, thinned = report_of(name), diagnose(archives.recording_from(streams))
    is_at_the_floor = whole.verdict == "leak" and whole.findings[0].held_bytes < 18 << 20
    assert thinned.verdict in (whole.verdict, *["inconclusive"] * is_at_the_floor)


@every_run
def test_redaction_does_not_change_the_diagnosis(name):
    def diagnosis(report):
        names = ("verdict", "kind", "file", "line", "kept_by", "held_bytes", "growth", "fix")
        findings = [[getattr(finding, n) for n in names] for finding in report.findings]
        return report.headline, re.sub(r'\["\w+"\]', "[...]", repr(findings))  # a key may be data

    recording = archives.load(name)
    shared = diagnose(Redactor({None: recording.launch}).recording(recording))
    assert diagnosis(shared) == diagnosis(report_of(name))


@every_run
def test_the_call_paths_add_up_to_the_peak(name):
    report = report_of(name)
    sizes = [path.bytes for path in report.call_paths if path.device == "host"]
    assert min(sizes, default=1) > 0
    if report.memory:
        assert sum(sizes) == pytest.approx(report.memory.peak.total, abs=len(sizes) + 100)
