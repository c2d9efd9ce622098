"""The file, the port and the event files, as their real readers see them."""

import contextlib
import os
import shutil
import socket
import sys
import threading
from dataclasses import replace

import archives
import pytest
from published import samples, scalars, scrape, status, value, values
from support import MIB, wait_until

from tfleak.agent import ranks
from tfleak.session.errors import Misuse
from tfleak.session.metrics import exporter, targets
from tfleak.session.metrics.event_files import EventFile
from tfleak.session.metrics.exporter import Exporter, Writer
from tfleak.session.metrics.figures import Figures
from tfleak.session.metrics.prometheus import TextFile
from tfleak.session.metrics.server import MAX_CLIENTS, Endpoint
from tfleak.session.metrics.targets import Address, Targets

RAM = "tfleak/RAM (MiB)"


def export(where, report, environment=None):
    """Publish one poll and the end of a job."""
    one = Exporter(where)
    one.start(environment or {})
    one.update(status(steps=0))
    one.finish(report)


def at_step(step, mebibytes=1):
    return Figures(time=100.0 + step, steps=step, ram=mebibytes * MIB)


@contextlib.contextmanager
def serving(port, environment=None):
    """Yield the messages of an endpoint that has been given its first figures."""
    messages = []
    rank = ranks.find(environment or {})
    endpoint = Endpoint(Address("127.0.0.1", port), rank, {}, messages.append)
    with contextlib.closing(endpoint):
        endpoint.write([at_step(7)])
        yield messages


def port_in(messages):
    [message] = messages
    return int(message.rpartition(":")[2].removesuffix("/metrics"))


def test_a_job_that_ends_before_any_analysis_has_whole_curves(tmp_path):
    report = archives.report_of("simulated_gpu_leak")
    export(Targets(file=tmp_path / "new/job.prom", logdir=tmp_path), report)
    text = (tmp_path / "new/job.prom").read_text()
    assert (value(text, "running"), value(text, "steps")) == (0, report.run.steps)
    assert value(text, "memory_limit_bytes") == report.run.limit_bytes
    assert value(text, "time_to_limit_seconds") is None
    assert values(text, "finding_bytes", "device") == {"gpu:0": report.findings[0].held_bytes}

    charts = scalars(tmp_path / "tfleak")
    assert any(tag.endswith(f":{report.findings[0].line} on gpu:0") for tag in charts)
    live = charts["tfleak/GPU 0 (MiB)/live tensors"]
    assert len(live) > 10
    assert live == sorted(live)
    assert live[-1][1] == pytest.approx(values(text, "gpu_live_bytes", "gpu")["0"] / MIB)


def test_a_hostile_file_name_stays_one_label_and_one_tag(tmp_path):
    report = archives.report_of("cache_still_filling")
    band = replace(report.history.bands[0], stage=None, file='a"} 1\nb\\\x1b\udcff é.py', line=3)
    report = replace(report, last_holders=[], history=replace(report.history, bands=[band]))
    export(Targets(file=tmp_path / "job.prom", logdir=tmp_path), report)
    name = 'a"} 1\\nb\\\\x1b\\udcff é.py:3'
    assert list(values((tmp_path / "job.prom").read_text(), "holder_bytes", "holder")) == [name]
    assert any(tag.endswith(f"/{name}") for tag in scalars(tmp_path / "tfleak"))


@pytest.mark.parametrize("slurm", [{}, {"SLURM_JOB_ID": "7"}])
def test_ranks_and_jobs_that_share_a_folder_share_no_file_and_no_series(tmp_path, slurm):
    report = archives.report_of("cache_still_filling")
    for job in ("71", "72"):
        for rank in ("0", "1"):
            variables = {"RANK": rank, "WORLD_SIZE": "2", **slurm}
            export(Targets(tmp_path / f"{job}.prom", None, tmp_path / "logs"), report, variables)
    series = []
    for name in ("71.rank-0.prom", "71.rank-1.prom", "72.rank-0.prom", "72.rank-1.prom"):
        found = samples((tmp_path / name).read_text())
        series += [(sample.name, *sorted(sample.labels.items())) for sample in found]
    assert len(set(series)) == len(series) > 20
    assert found[0].labels.get("slurm_job") == slurm.get("SLURM_JOB_ID")
    assert sorted(os.listdir(tmp_path / "logs")) == [
        "tfleak-rank-0",
        "tfleak-rank-0-attempt-2",
        "tfleak-rank-1",
        "tfleak-rank-1-attempt-2",
    ]


def test_the_file_is_replaced_whole_and_anyone_can_read_it(tmp_path):
    path = tmp_path / "job.prom"
    file = TextFile(path, None, {}, began=100.0)
    umask = os.umask(0o077)
    try:
        file.write([at_step(1)])
        with open(path) as earlier:
            file.write([at_step(2), at_step(3)])
            assert value(earlier.read(), "steps") == 1
    finally:
        os.umask(umask)
    assert value(path.read_text(), "steps") == 3
    assert path.stat().st_mode & 0o777 == 0o644
    assert os.listdir(tmp_path) == ["job.prom"]


def test_events_go_on_after_half_a_record_and_after_the_job_deletes_its_logdir(tmp_path):
    file = EventFile(tmp_path / "logs", None, began=100.0)
    file.write([at_step(1)])
    [path] = (tmp_path / "logs/tfleak").iterdir()
    with open(path, "ab") as events:
        events.write(b"what a full disk left")
    file.write([at_step(2, mebibytes=5)])
    assert scalars(path.parent) == {RAM: [(1, 1), (2, 5)]}

    shutil.rmtree(tmp_path / "logs")
    file.write([at_step(3)])
    assert scalars(path.parent) == {RAM: [(3, 1)]}


def test_no_folder_is_made_while_the_job_may_be_about_to_make_it(tmp_path):
    events = EventFile(tmp_path / "logs", None, began=100.0)
    gauges = TextFile(tmp_path / "out/job.prom", None, {}, began=100.0)
    for destination in (events, gauges):
        destination.write([at_step(0)])
    assert list(tmp_path.iterdir()) == []

    for destination in (events, gauges):
        destination.write([at_step(1)])
    assert scalars(tmp_path / "logs/tfleak") == {RAM: [(1, 1)]}
    assert value((tmp_path / "out/job.prom").read_text(), "steps") == 1


def test_a_job_without_steps_is_charted_by_the_second(tmp_path):
    moments = [Figures(time=100.0 + second, ram=second * MIB) for second in (1, 30, 35)]
    EventFile(tmp_path, None, began=100.0).write(moments)
    assert scalars(tmp_path / "tfleak")["tfleak by second/RAM (MiB)"] == [(30, 30), (35, 35)]


def test_a_plain_loop_has_its_iterations_and_whole_curves_by_the_second(tmp_path):
    report = archives.report_of("plain_views")
    export(Targets(file=tmp_path / "job.prom", logdir=tmp_path), report)
    assert value((tmp_path / "job.prom").read_text(), "steps") == report.run.steps > 0
    [leak] = report.findings
    charts = scalars(tmp_path / "tfleak")
    sizes = [size for _, size in charts[f"tfleak by second/holders (MiB)/{leak.file}:{leak.line}"]]
    assert len(sizes) > 10
    assert (sizes[-1] - sizes[0]) * MIB > 0.8 * leak.held_bytes


def test_a_rank_takes_the_next_free_port_and_a_lone_job_does_not():
    with serving(0) as messages:
        taken = port_in(messages)
        with serving(taken, {"RANK": "1", "WORLD_SIZE": "200"}) as messages:
            assert port_in(messages) > taken
            assert value(scrape(port_in(messages)), "steps") == 7
        with pytest.raises(OSError, match="in use"), serving(taken):
            pass


def test_idle_clients_are_dropped_and_block_no_scrape():
    with serving(0) as messages, contextlib.ExitStack() as stack:
        address = ("127.0.0.1", port_in(messages))
        idle = [
            stack.enter_context(socket.create_connection(address, timeout=120))
            for _ in range(MAX_CLIENTS + 1)
        ]
        assert idle[0].recv(1) == b""
        assert value(scrape(address[1]), "steps") == 7


class Troubled:
    """A destination whose writes raise the given errors in turn, or wait until it is released."""

    name = "there"

    def __init__(self, *errors):
        self.errors = list(errors)
        self.released = threading.Event()
        self.written = []

    def write(self, figures):
        if self.errors:
            raise self.errors.pop(0)
        self.released.wait()
        self.written += figures

    def close(self):
        pass


def test_a_write_that_hangs_holds_up_nobody_and_its_backlog_is_bounded():
    destination, messages = Troubled(), []
    writer = Writer(destination, messages.append)
    for step in range(10_000):
        writer.add(at_step(step))
    writer.add(replace(at_step(10_000), is_running=False))
    writer.wait(0)
    assert messages == ["cannot publish metrics at there: it does not answer. The job goes on."]
    destination.released.set()
    writer.wait(120)
    assert destination.written[-1].steps == 10_000
    assert len(destination.written) < 1000


def test_failed_writes_warn_once_and_are_tried_again(monkeypatch):
    monkeypatch.setattr(exporter, "_MIN_SECONDS_BETWEEN_WRITES", 0)
    destination, messages = Troubled(OSError(28, "No space"), ValueError()), []
    destination.released.set()
    writer = Writer(destination, messages.append)
    for errors_left in (1, 0):
        writer.add(at_step(1))
        wait_until(lambda left=errors_left: len(destination.errors) == left)
    writer.add(replace(at_step(2), is_running=False))
    writer.wait(120)
    assert [figures.steps for figures in destination.written] == [2]
    assert messages == ["cannot publish metrics at there: No space. The job goes on."]


@pytest.mark.parametrize(
    ("text", "address"),
    [("9464", ("127.0.0.1", 9464)), ("0.0.0.0:80", ("0.0.0.0", 80)), ("[::1]:0", ("::1", 0))],
)
def test_addresses(text, address):
    assert targets.parse(None, text, None).address == address


@pytest.mark.parametrize(
    ("file", "address", "logdir", "words"),
    [
        (".", None, None, "is a folder"),
        ("", None, None, "empty"),
        ("pipe", None, None, "not a regular file"),
        ("link", None, None, "not a regular file"),
        ("train.py", None, None, "would replace train.py"),
        (None, "65536", None, "up to 65535"),
        (None, "localhost", None, "such as 9464"),
        (None, "::1:80", None, r"\[::\]:9464"),
        (None, None, "train.py", "takes a folder"),
        (None, None, "gs://bucket/logs", "local or mounted"),
    ],
)
def test_values_that_could_never_work(tmp_path, monkeypatch, file, address, logdir, words):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    (tmp_path / "train.py").touch()
    os.symlink("train.py", "link")
    with pytest.raises(Misuse, match=words):
        targets.parse(file, address, logdir)


@pytest.mark.parametrize("variables", [{}, {"OPENBLAS_NUM_THREADS": "7"}])
def test_importing_tensorboard_leaves_the_jobs_environment_alone(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", dict(variables))
    targets.parse(None, None, "logs")
    assert os.environ == variables


def test_a_missing_tensorboard_package_is_explained(monkeypatch):
    monkeypatch.delitem(sys.modules, "tfleak.session.metrics.event_files")
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(Misuse, match="-m pip install tensorboard"):
        targets.parse(None, None, "logs")
