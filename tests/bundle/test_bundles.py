import copy
import json
import shutil
import sys
import zipfile

import long_recording
import pytest
import support
from sharing import bundled, entries, everything_in, leaking, saved, tfleak

from tfleak.bundle import archive
from tfleak.recording import events as e
from tfleak.recording.events.raw import SourceText
from tfleak.recording.reader import read_recording
from tfleak.recording.writer import now
from tfleak.render.formats import FILES
from tfleak.session import bundles, reports

RELEASED = support.ROOT / "tests" / "recordings"
HOARDS = """
import os, subprocess, sys, time, tfleak
acme_scans = {"Jo Bloggs": []}
def block(*_):
    return bytearray(b"x" * (4 << 20)) or rb"hunter"
subprocess.run([sys.executable, "-c", "import time; time.sleep(0.2)", "--child=hunter"])
for _ in range(30):
    tfleak.step()
    next(iter(acme_scans.values())).append(block(os.getenv("KEY") or "hunter", '''hunter
    hunter'''.format(kept=block())))  # hunter
    next(iter(acme_scans.values())).append(block(os.environ.get("db_password", "hunter")))
    time.sleep(0.02)
"""


def report_of(*words):
    done = tfleak("report", *words, "--format", "json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def figures(report):
    names = ("verdict", "kind", "line", "stage", "held_bytes", "ceiling_bytes", "growth")
    return [[finding[name] for name in names] for finding in report["findings"]]


@pytest.fixture
def run(tmp_path):
    return saved(leaking(), tmp_path / "run")


def test_a_real_run_is_shared_without_its_owner(tmp_path):
    home = tmp_path / "zelda"
    job = support.script(home / "bigclient", HOARDS)
    env = {"HOME": str(home), "LOGNAME": "ganon"}
    watched = support.watch(tmp_path, job, "--dbpwd", "hunter", "ganon", cwd=job.parent, env=env)
    assert "hunter" in watched.done.stderr and "Bloggs" in watched.done.stderr
    launch = reports.read(watched.folder).launch
    assert (launch.home, launch.user) == (str(home), "ganon")
    (watched.folder / "output.log").write_text("hunter")
    (watched.folder / "recording" / "notes.jsonl").write_text("hunter\n")
    path = bundled(watched.folder)
    for text in (everything_in(path), *((watched.folder / name).read_text() for name in FILES)):
        assert not [word for word in ("zelda", "ganon", "hunter", "Bloggs") if word in text]
        assert "bigclient" not in text and str(tmp_path) not in text
    # The run's own folder has a copy of the whole script. The bundle has only the lines it names.
    [copy_of_job] = read_recording(str(watched.folder / "recording")).all(SourceText)
    assert "import os, subprocess" in copy_of_job.text
    assert "import os, subprocess" not in everything_in(path)
    assert report_of(path) == watched.report and watched.first["file"] == "job.py"
    bare = bundled(watched.folder, "--no-source")
    assert "acme" not in everything_in(bare) and figures(report_of(bare)) == figures(watched.report)


@pytest.mark.parametrize("name", ["format-1", "format-1-with-lines", "format-2"])
def test_a_released_recording_gives_the_same_report_from_a_bundle(tmp_path, name):
    run = shutil.copytree(RELEASED / name, tmp_path / "run" / "recording").parent
    original = report_of(run)
    assert original["findings"] and report_of(bundled(run)) == original
    assert figures(report_of(bundled(run, "--no-source"))) == figures(original)


def test_a_released_bundle_opens_with_no_tensorflow_and_in_any_locale(tmp_path):
    path = shutil.copy(support.ROOT / "tests" / "bundle" / "format-1.zip", tmp_path)
    blocked = (
        "import sys; sys.modules['tensorflow'] = None; from tfleak.cli.main import main; main()"
    )
    done = support.run([sys.executable, "-c", blocked, "report", path, "--format", "json"])
    first = json.loads(done.stdout)["findings"][0]
    then = json.loads(entries(path)["report.json"])["findings"][0]
    same = ("verdict", "kind", "file", "line", "kept_by")
    assert [first[name] for name in same] == [then[name] for name in same]
    assert first["held_bytes"] == pytest.approx(then["held_bytes"], rel=0.05)
    assert [entry.name for entry in tmp_path.iterdir()] == ["format-1.zip"]


def test_a_format_is_printed_as_utf_8_whatever_the_locale(tmp_path):
    run = saved(leaking("/project/données.py"), tmp_path / "run")
    env = {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    done = support.tfleak("report", run, "--format", "markdown", env=env, encoding="utf-8")
    assert "données.py" in done.stdout


def test_it_lists_what_it_holds_and_never_overwrites(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    listing = tfleak("bundle", run).stdout
    inside = entries(tmp_path / "run.zip")
    assert {*FILES, "README.txt", "manifest.json"} < set(inside)
    assert all(name in listing for name in inside) and "Removed:" in listing
    assert json.loads(inside["manifest.json"])["format"] == 1
    assert "Wrote run-2.zip" in tfleak("bundle", run).stdout
    (tmp_path / "mine.zip").write_text("mine")
    for output, words in (("mine.zip", "already exists"), ("no/such.zip", "Cannot write")):
        refused = tfleak("bundle", run, "-o", output)
        assert refused.exit_code == 2 and words in refused.stderr
    assert (tmp_path / "mine.zip").read_text() == "mine"


def test_bundling_a_bundle_changes_nothing(run):
    path = bundled(run)
    assert bundled(path).read_bytes() == path.read_bytes()


def test_compare_sees_no_difference_between_a_run_and_its_bundles(tmp_path):
    run = saved(leaking(command=["python", "/home/nobody/a.py", "--key=x"]), tmp_path / "run")
    for path in (bundled(run), bundled(run, "--no-source")):
        said = tfleak("compare", run, path).stdout
        assert "1 still there" in said and "The environments do not differ" in said
    assert tfleak("compare", run, run, "--format", "svg").exit_code == 2


def test_verify_refuses_a_bundle_zipped_or_not(run, tmp_path):
    path = bundled(run)
    shutil.unpack_archive(path, tmp_path / "unzipped")
    for bundle_path in (path, tmp_path / "unzipped"):
        refused = tfleak("verify", bundle_path, "--yes")
        assert refused.exit_code == 2 and "never runs a command from a bundle" in refused.stderr
    assert report_of(tmp_path / "unzipped") == report_of(path)


def test_a_job_that_was_running_is_not_taken_for_killed_later(tmp_path):
    recording = leaking()
    recording.streams[0].events.pop()
    recording.last(e.Sample).time = now() + 3600
    path = bundled(saved(recording, tmp_path / "run"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reports, "now", lambda: 1e12)
        assert report_of(path)["run"]["is_running"]


def test_earlier_attempts_come_too(run, tmp_path):
    saved(leaking(mib=8), run / "attempt-2")
    (run / "attempt-3" / "recording").mkdir(parents=True)
    saved(leaking(mib=0), run / "attempt-4")
    path = bundled(run)
    assert report_of(path)["verdict"] == "healthy"
    assert "Attempt 3 left no readable recording" in everything_in(path)
    shutil.unpack_archive(path, tmp_path / "unzipped")
    rates = [report_of(tmp_path / f"unzipped/earlier-{n}")["findings"][0]["growth"] for n in (1, 2)]
    assert [rate["bytes"] >> 20 for rate in rates] == [4, 8]


def test_a_long_run_is_thinned_until_the_zip_fits(tmp_path, monkeypatch):
    (tmp_path / "run" / "recording").mkdir(parents=True)
    long_recording.write(tmp_path / "run" / "recording", 10**6, 800)
    limit = bundled(tmp_path / "run").stat().st_size * 3 // 4
    (tmp_path / "run.zip").unlink()
    monkeypatch.setattr(archive, "LARGEST_ZIP", limit)
    monkeypatch.setattr(bundles, "_SMALLEST_BUDGET", 1000)
    path = bundled(tmp_path / "run")
    before, after = reports.load(tmp_path / "run"), report_of(path)
    assert path.stat().st_size < limit and "thinned to fit" in " ".join(after["notes"])
    assert after["run"]["peak_host_bytes"] == before.run.peak_host_bytes
    assert after["findings"][0]["line"] == before.findings[0].line == 20
    growth = after["findings"][0]["growth"]["bytes"]
    assert growth == pytest.approx(before.findings[0].growth.bytes, rel=0.05)


@pytest.mark.parametrize(
    "limit", [(archive, "MAX_ENTRIES", 15), (bundles, "_RECORDING_BUDGET", 60_000)]
)
def test_workers_and_then_healthy_ranks_are_left_out_first(tmp_path, monkeypatch, limit):
    for rank in range(12):
        recording = leaking(mib=4 * (rank == 9), rank=rank, ranks=12)
        worker = copy.deepcopy(leaking(mib=0).agents[0])
        worker.opened.pid, worker.opened.parent_pid = 3, 2
        recording.streams.append(worker)
        saved(recording, tmp_path / f"run/rank-{rank}")
    monkeypatch.setattr(*limit)
    monkeypatch.setattr(bundles, "_SMALLEST_BUDGET", 1000)
    path = bundled(tmp_path / "run")
    report = report_of(path)
    assert [(finding["rank"], finding["line"]) for finding in report["findings"]] == [(9, 20)]
    assert "recorded processes were left out" in " ".join(report["notes"])
    assert not [name for name in entries(path) if name.endswith("agent-2.jsonl")]
    assert len(json.loads(entries(path)["report.json"])["ranks"]) == 12


def test_an_honest_bundle_is_never_too_tight_to_open(run, tmp_path):
    files = entries(bundled(run))
    files["recording/agent-1.jsonl"] += (b'{"event":"Note","text":"%s"}\n' % (b"a" * 9999)) * 900
    (tmp_path / "tight.zip").write_bytes(archive.pack(files))
    assert zipfile.is_zipfile(tmp_path / "tight.zip")
    assert "LEAK" in tfleak("report", tmp_path / "tight.zip").stdout
