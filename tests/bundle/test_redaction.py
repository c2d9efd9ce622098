import dataclasses
import json
import typing

import pytest
from madeup import GIB, frame
from sharing import bundled, everything_in, leaking, saved, tfleak

from tfleak.analysis.diagnose import diagnose
from tfleak.analysis.model.devices import visible
from tfleak.bundle import fields
from tfleak.bundle.placeholders import Anonymiser
from tfleak.bundle.redaction import Redactor
from tfleak.recording import events as e
from tfleak.recording.board import Progress
from tfleak.recording.snapshot import Snapshot
from tfleak.recording.writer import encode
from tfleak.render.formats import FILES, FORMATS
from tfleak.session import reports

KINDS = (*typing.get_args(e.Event), Snapshot)
PRIVATE = {
    "directory": "/home/zelda/project",
    "file": "/home/zelda/project/train.py",
    "home": "/home/zelda",
    "user": "zelda",
    "host": "hyrule7.lab.example.org",
    "command": ["/home/zelda/env/bin/python", "train.py", "--token", "hunter", "--on=hyrule7"],
    "environment": {"LD_PRELOAD": "/home/zelda/libtcmalloc.so"},
    "source": 'kept.append(load("/scratch/zelda/x", password="hunter"))',
}


def leaks(text):
    return [word for word in ("zelda", "hyrule", "example.org", "hunter") if word in text.lower()]


def redacted(recording, kind=Redactor):
    return kind({None: recording.launch}).recording(recording)


def filled(hint, text):
    """With this text in every UserText."""
    if hint is e.UserText:
        return text
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Union:
        return filled(arguments[0], text)
    if origin in (list, dict):
        return [filled(arguments[0], text)] if origin is list else {"X": filled(arguments[1], text)}
    if dataclasses.is_dataclass(hint):
        return hint(**{f.name: filled(f.type, text) for f in dataclasses.fields(hint)})
    return hint()


def user_fields(hint):
    for argument in typing.get_args(hint):
        yield from user_fields(argument)
    for field in dataclasses.fields(hint) if dataclasses.is_dataclass(hint) else ():
        yield from user_fields(field.type)
        if "UserText" in str(field.type):
            yield hint, field.name


def test_every_field_of_users_text_has_been_given_a_role():
    found = {each for kind in KINDS for each in user_fields(kind)}
    assert len(found) > 40
    assert not [(kind, name) for kind, name in found if name not in fields.ROLES.get(kind, {})]


@pytest.mark.parametrize("kind", KINDS)
def test_no_field_lets_a_home_user_or_host_through(kind):
    launches = {None: leaking(**PRIVATE).launch}
    event = filled(kind, "/home/zelda/hyrule7/acme")
    assert not leaks(encode(fields.redacted(event, Redactor(launches))).decode())
    if kind not in (e.Trial, e.Tried, e.Launch, e.Setting):  # those have a form, tested below
        assert b"acme" not in encode(fields.redacted(event, Anonymiser(launches)))


def test_a_field_with_no_role_is_still_redacted():
    @dataclasses.dataclass
    class Later:
        paths: dict[str, list[e.UserText]]

    launches, event = (
        {None: leaking(**PRIVATE).launch},
        Later({"a": ["/home/zelda/x --key hunter"]}),
    )
    assert fields.redacted(event, Redactor(launches)).paths == {"a": ["~/x --key <secret>"]}
    assert fields.redacted(event, Anonymiser(launches)).paths == {"a": ["..."]}


def test_all_that_is_saved_or_printed_for_sharing_is_redacted(tmp_path):
    recording = leaking(**PRIVATE)
    recording.agents[0].events.append(e.Note("It failed.", "OSError: zelda@hyrule7 token=hunter"))
    run = saved(recording, tmp_path / "run")
    other = saved(leaking(**{**PRIVATE, "command": ["python", "/home/zelda/b.py"]}), tmp_path / "b")
    assert (
        "hunter" in tfleak("report", run).stdout and "zelda" in tfleak("compare", run, other).stdout
    )
    texts = [(run / name).read_text() for name in FILES]
    texts += (tfleak("report", run, "--format", form).stdout for form in FORMATS)
    texts += (tfleak("compare", run, other, "--format", f).stdout for f in ("json", "markdown"))
    for text in (*texts, everything_in(bundled(run))):
        assert not leaks(text) and ("train.py" in text or text.startswith("<svg"))
    assert reports.read(run).launch.command == PRIVATE["command"]


def test_one_analysis_gives_both_the_users_own_report_and_the_shared_one(tmp_path, monkeypatch):
    recording, analysed = leaking(**PRIVATE), []
    monkeypatch.setattr(reports, "diagnose", lambda each: analysed.append(each) or diagnose(each))
    own, shared = reports.own_and_shareable([saved(recording, tmp_path / "run")])
    assert len(analysed) == 1
    assert own.findings == diagnose(recording).findings != shared.findings


@pytest.mark.parametrize(
    "name", ["root", "data", "train", "tf", "main", "a", "ds", "kept", "step", "limit", "app", "py"]
)
def test_a_name_that_is_also_a_word_does_not_damage_the_diagnosis(name):
    source = "kept.append(tf.data.main(root, a, train_ds, limit, step))"
    home = "/root" if name == "root" else f"/home/{name}"
    recording = leaking(
        file=f"{home}/project/data/main/train.py",
        source=source,
        directory=f"{home}/project",
        command=["python", f"{home}/x.py", "--split", "train", "--user", name, f"{name}@{name}:/x"],
        home=home,
        user=name,
        host=name,
    )
    before, after = diagnose(recording), diagnose(redacted(recording))
    assert after.findings == before.findings and after.headline == before.headline
    assert (after.findings[0].file, after.findings[0].source) == ("data/main/train.py", source)
    assert after.run.command[:5] == ["python", "~/x.py", "--split", "train", "--user"]
    assert [word[0] for word in after.run.command[5:]] == ["<", "<"]
    assert after.run.command[6].endswith(">:/x")


def test_an_older_recording_is_redacted_by_its_paths():
    recording = leaking(**{**PRIVATE, "home": None, "user": None})
    report = diagnose(redacted(recording))
    assert not leaks(repr(report)) and report.findings[0].file == "train.py"


@pytest.mark.parametrize(
    ("word", "shared"),
    [
        ("/home/link/x:/mnt/nfs/zelda/y", "/home/<user>/x:/mnt/nfs/<user>/y"),
        ("/home/zelda2/x", "/home/<user>/x"),
        ("file:///home/zelda/home/x", "file://~/home/x"),
        ("--name=Zelda_run-on-HYRULE7", "--name=<user>_run-on-<host>"),
        ("hyrule70.lab.example.org", "hyrule70.<domain>"),
        ("--mail=someone@example.com", "--mail=<address>"),
        ("--chief=192.0.2.7:2222", "--chief=<address>:2222"),
        ("zeldas 9.1.0.70 shuffle@train.py:3=1", "zeldas 9.1.0.70 shuffle@train.py:3=1"),
    ],
)
def test_names_and_addresses_in_an_argument(word, shared):
    assert redacted(leaking(**{**PRIVATE, "command": [word]})).launch.command == [shared]


def test_hosts_stay_apart_and_each_is_hidden_from_all(tmp_path):
    for rank, host in enumerate(["hyrule1", "hyrule1", "hyrule12"]):
        command = ["python", "--chief=hyrule1:2222", "hyrule12"]
        saved(
            leaking(host=host, rank=rank, ranks=3, command=command), tmp_path / f"run/rank-{rank}"
        )
    path = bundled(tmp_path / "run")
    report = json.loads(tfleak("report", path, "--format", "json").stdout)
    assert [row["host"] for row in report["ranks"]] == ["<host-0>", "<host-0>", "<host-2>"]
    assert report["run"]["command"] == ["python", "--chief=<host-0>:2222", "<host-2>"]
    assert not leaks(everything_in(path))


def test_a_gpu_is_still_found_by_its_hidden_uuid():
    recording = leaking(environment={"CUDA_VISIBLE_DEVICES": "GPU-bbbb"})
    gpus = [e.Gpu(n, "A100", f"GPU-{letter * 8}-1234", GIB) for n, letter in enumerate("ab")]
    recording.streams[0].events += gpus
    recording.agents[0].events.append(e.Device("GPU:0", 0, "bbbbbbbb-1234"))
    hidden = redacted(recording)
    [gpu] = visible(hidden.all(e.Gpu), hidden.launch.environment)
    assert gpu.index == 1 and gpu.uuid.endswith(hidden.last(e.Device).uuid)
    assert "bbbb" not in repr(hidden)
    gpus[0].uuid = "GPU-bbbbaaaa-1234"
    ambiguous = redacted(recording)
    assert visible(ambiguous.all(e.Gpu), ambiguous.launch.environment) == []


@pytest.mark.parametrize(
    ("expression", "shared"),
    [
        ('history["loss"][3]', 'history["loss"][3]'),
        ('log["Sale Price"]', 'log["Sale Price"]'),  # the source has it too
        ('notes["Jo Bloggs"].scan', "notes[...].scan"),
        ('notes["patient_48213"]', "notes[...]"),
        ('notes["a \\"] Jo"]', "notes[...]"),
        ("notes[48213771]", "notes[...]"),
        ('notes["Jo Blo', "notes[...]"),
    ],
)
def test_a_key_that_came_from_data_is_dropped(expression, shared):
    recording = leaking()
    stores = [frame(3, "log['Sale Price'].append(x)")]
    keeper = e.Keeper(1, e.Reference(expression, "global"), "list", 1, stores=stores)
    recording.agents[0].events.append(keeper)
    assert redacted(recording).last(e.Keeper).reference.expression == shared


def test_a_traced_number_is_dropped_and_a_shape_is_kept():
    recording = leaking()
    arguments = [e.Argument("pay", "number", 9, ["7731"]), e.Argument("x", "shape", 9, ["(3, 2)"])]
    recording.agents[0].events.append(e.Traces(1, "step", arguments=arguments))
    assert [a.examples for a in redacted(recording).last(e.Traces).arguments] == [
        ["<value-1>"],
        ["(3, 2)"],
    ]


def test_the_board_travels_redacted(tmp_path):
    recording = leaking(**PRIVATE)
    surge = (GIB, 7, "/home/zelda/project/load.py")
    recording.agents[0].board = Progress(77, surge=surge, holders=[(1, "hunter")])
    board = redacted(recording).agents[0].board
    assert board == Progress(77, surge=(GIB, 7, "/~/project/load.py"))


def test_no_source_keeps_the_figures_and_the_unit_but_no_name(tmp_path):
    change = "shuffle@acme/input.py:3=10"
    recording = leaking(
        "/acme/acme.py", "acme.append(1)", command=["acme", "--acme"], changes=[change]
    )
    recording.last(e.Phase).variable = "acme_epoch"
    recording.agents[0].events += [
        e.Tried(change, "ValueError: acme"),
        e.Trial(change, "shuffle at acme/input.py:3 capped to 10", "broke the run", "acme"),
        e.Note("Sizes are estimated: /opt/acme/x.so is missing.", "AcmeError: acme"),
        e.Exit("AcmeError"),
    ]
    run = saved(recording, tmp_path / "run")
    printed = tfleak("report", run, "--no-source")
    assert "file" in printed.stdout and "acme" not in printed.stdout.lower()
    assert "acme" not in everything_in(bundled(run, "--no-source")).lower()
    report = reports.shareable(run, no_source=True)
    assert report.run.changes[0].error == "ValueError"
    assert report.findings[0].growth == reports.load(run).findings[0].growth
    assert "acme.append" in (run / "report.md").read_text()


def test_one_failing_renderer_does_not_lose_the_other_files(tmp_path, monkeypatch):
    monkeypatch.setitem(FILES, "report.json", lambda report: 1 / 0)
    run = saved(leaking(), tmp_path / "run")
    assert "making report.json failed" in tfleak("report", run).stderr
    assert {path.name for path in run.iterdir()} == {"recording", *FILES} - {"report.json"}
    assert "There is no report.json" in everything_in(bundled(run))
