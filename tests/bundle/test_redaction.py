import dataclasses
import json
import typing

import pytest
from madeup import GIB
from sharing import bundled, entries, everything_in, leaking, saved, tfleak

from tfleak.analysis import Analysis, report_for_run
from tfleak.analysis.diagnose import diagnose
from tfleak.analysis.model.devices import visible_gpus
from tfleak.bundle import fields
from tfleak.bundle.anonymiser import Anonymiser
from tfleak.bundle.redaction import Redactor
from tfleak.recording import events as e
from tfleak.recording.events.raw import RawFact
from tfleak.recording.snapshot import Snapshot
from tfleak.recording.status_file import AgentProgress
from tfleak.recording.writer import encode
from tfleak.render.formats import FILES, FORMATS
from tfleak.session import reports

RAW_KINDS = [kind for kind in typing.get_args(e.Event) if issubclass(kind, RawFact)]
KINDS = [kind for kind in (*typing.get_args(e.Event), Snapshot) if kind not in RAW_KINDS]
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
    found = {user_field for kind in KINDS for user_field in user_fields(kind)}
    assert len(found) > 40
    assert not [(kind, name) for kind, name in found if name not in fields.ROLES.get(kind, {})]


@pytest.mark.parametrize("kind", RAW_KINDS)
def test_redaction_drops_raw_facts(kind):
    recording = leaking(**PRIVATE)
    recording.agents[0].events.append(filled(kind, "text"))
    assert not redacted(recording).all(RawFact)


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
    for kind in (Redactor, Anonymiser):
        assert fields.redacted(event, kind(launches)).paths == {"a": ["..."]}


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


def test_the_terminal_has_all_that_the_files_lack(tmp_path):
    recording = leaking(**PRIVATE)
    twin = e.Frame(PRIVATE["file"], 21, "train", PRIVATE["source"].replace("hunter", "other"))
    recording.agents[0].events += [e.Line(99, [twin]), e.Note("It failed.", "KeyError: 'hunter'")]
    run_reports = reports.of_ended_run(saved(recording, tmp_path / "run"))
    own, shared = run_reports.own, run_reports.shared
    assert own == report_for_run(Analysis(recording).diagnosis)
    assert own.findings[0].source == PRIVATE["source"]
    assert shared.findings[0].source == 'kept.append(load("...", password="..."))'
    assert "It failed. (KeyError)" in map(str, shared.notes)


@pytest.mark.parametrize(
    ("directory", "script", "file", "shown"),
    [
        ("/c/acme", "/c/acme/train.py", "/c/acme/lib/x.py", ("train.py", "lib/x.py")),
        ("/c/acme (1) b", "/c/acme (1) b/a b.py", "/c/acme (1) b/x.py", ("a b.py", "x.py")),
        ("/c/acme/runs", "../train.py", "/c/acme/x.py", ("/script/train.py", "x.py")),
        ("/", "/c/acme/train.py", "/c/acme/x.py", ("/script/train.py", "x.py")),
        ("/link", "train.py", "/c/acme/x.py", ("train.py", "x.py")),
        ("/c/acme", "train.py", "/c/acme2/x.py", ("train.py", "x.py")),
        ("/c/acme", "train.py", "<made in /c/acme/x>", ("train.py", "<made in .../x>")),
    ],
)
def test_the_jobs_folder_is_in_no_part_of_a_bundle(tmp_path, directory, script, file, shown):
    folder = directory if "acme" in directory else "/c/acme"
    change = f"shuffle@{folder}/train.py:3=10"
    recording = leaking(
        file,
        directory=directory,
        command=[f"{folder}/.venv/bin/python", script, f"--out={folder}/out", folder],
        environment={"LD_PRELOAD": f"{folder}/libtcmalloc.so:{folder}/libacme.so"},
        changes=[change],
    )
    library = e.Frame(f"{folder}/env/lib/python3.11/site-packages/keras/a.py", 1, "fit", "")
    standard = e.Frame(f"{folder}/env/lib/python3.11/queue.py", 1, "get", "")
    recording.agents[0].events += [
        e.Interpreter("3.11", f"{folder}/.venv/bin/python"),
        e.Note(f"No ledger: {folder}/.venv/ledger.so: it is missing.", f"{folder}/train.py"),
        e.Tried(change, f"OSError: {folder}"),
        e.Trial(change, f"shuffle at {folder}/a.py:3 bypassed", "helps", f"OSError: {folder}"),
        e.Stalled(0, [e.Thread(f"reader {folder}", [library, standard])], []),
        e.Keeper(1, e.Reference(f'cache["{folder}"]', "global", f"{folder}/a.py"), "list", 1),
    ]
    path = bundled(saved(recording, tmp_path / "run"))
    report = json.loads(entries(path)["report.json"])
    assert "acme" not in everything_in(path)
    assert (report["run"]["command"][1], report["findings"][0]["file"]) == shown
    assert "No ledger: .../ledger.so: it is missing. (...)" in report["notes"]
    assert report["run"]["changes"][0]["error"] == "OSError"
    assert json.loads(tfleak("report", path, "--format", "json").stdout) == report


def test_an_environment_below_the_jobs_folder_is_not_named():
    redactor = Redactor({None: leaking(directory="/c").launch})
    path = "/c/envs/acme/lib/python3.11/site-packages/keras/a.py"
    assert redactor.file(path, None) == "/project/site-packages/keras/a.py"


@pytest.mark.parametrize(
    ("value", "shared"),
    [
        ("cuda_malloc_async", "cuda_malloc_async"),
        ("PCI_BUS_ID", "PCI_BUS_ID"),
        ("0,1, 2,-1", "0,1, 2,-1"),
        ("131072", "131072"),
        ("dirty_decay_ms:1000,prof_prefix:/acme/x", "dirty_decay_ms:1000,prof_prefix:..."),
        ("/acme/libjemalloc.so.2 libacme.so", ".../libjemalloc.so.2 ..."),
        ("hunter", "..."),
    ],
)
def test_a_variable_keeps_what_the_diagnosis_needs(value, shared):
    assert redacted(leaking(environment={"X": value})).launch.environment == {"X": shared}


def test_a_name_that_the_job_made_does_not_give_away_its_arguments_or_data():
    recording = leaking(command=["python", "a.py", "--client=acme", "--stem", "conv", "adam"])
    names = ["MainThread", "Thread-3 (feed)", "reader", "globex", "get https://x/y", "Jo Bloggs"]
    recording.agents[0].events += [
        e.Stalled(0, [e.Thread(name, []) for name in names], []),
        *map(e.StepLabel, ["video clip", "acme", "patient 48213"]),
    ]
    hidden = redacted(recording)
    assert [thread.name for thread in hidden.last(e.Stalled).threads] == [*names[:3], *["..."] * 3]
    assert [step_label.label for step_label in hidden.all(e.StepLabel)] == [
        "video clip",
        "step",
        "step",
    ]
    redactor = Redactor({None: recording.launch})
    assert redactor.op("adam/Acme_net/conv2d/Relu", None) == "adam/..._net/conv2d/Relu"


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
        command=["python", f"{home}/project/x.py", "--split", "train", f"{name}@{name}:/x"],
        home=home,
        user=name,
        host=name,
    )
    before, after = diagnose(recording), diagnose(redacted(recording))
    assert after.findings == before.findings and after.headline == before.headline
    assert (after.findings[0].file, after.findings[0].source) == ("data/main/train.py", source)
    assert after.run.command == ["python", "x.py", "--split", "train", "..."]


def test_an_older_recording_is_redacted_by_its_paths():
    recording = leaking(**{**PRIVATE, "home": None, "user": None})
    report = diagnose(redacted(recording))
    assert not leaks(repr(report)) and report.findings[0].file == "train.py"


@pytest.mark.parametrize(
    ("file", "shared"),
    [
        ("Zelda_run-on-HYRULE7.py", "<user>_run-on-<host>.py"),
        ("users/zelda/zeldas_hyrule70.py", "users/<user>/zeldas_hyrule70.py"),
    ],
)
def test_a_user_or_host_in_a_files_name(file, shared):
    recording = leaking(**{**PRIVATE, "file": f"/home/zelda/project/{file}"})
    assert diagnose(redacted(recording)).findings[0].file == shared


def test_hosts_stay_apart_and_each_is_hidden_from_all(tmp_path):
    for rank, host in enumerate(["hyrule1", "hyrule1", "hyrule12"]):
        command = ["python", "hyrule12_a.py", "--chief=hyrule1:2222"]
        saved(
            leaking(host=host, rank=rank, ranks=3, command=command), tmp_path / f"run/rank-{rank}"
        )
    path = bundled(tmp_path / "run")
    report = json.loads(tfleak("report", path, "--format", "json").stdout)
    assert [row["host"] for row in report["ranks"]] == ["<host-0>", "<host-0>", "<host-2>"]
    assert report["run"]["command"] == ["python", "<host-2>_a.py", "--chief=..."]
    assert not leaks(everything_in(path))


def test_a_gpu_is_still_found_by_its_hidden_uuid():
    recording = leaking(environment={"CUDA_VISIBLE_DEVICES": "GPU-bbbb"})
    gpus = [e.Gpu(n, "A100", f"GPU-{letter * 8}-1234", GIB) for n, letter in enumerate("ab")]
    recording.streams[0].events += gpus
    recording.agents[0].events.append(e.Device("GPU:0", 0, "bbbbbbbb-1234"))
    hidden = redacted(recording)
    [gpu] = visible_gpus(hidden.all(e.Gpu), hidden.launch.environment)
    assert gpu.index == 1 and gpu.uuid.endswith(hidden.last(e.Device).uuid)
    assert "bbbb" not in repr(hidden)
    gpus[0].uuid = "GPU-bbbbaaaa-1234"
    ambiguous = redacted(recording)
    assert visible_gpus(ambiguous.all(e.Gpu), ambiguous.launch.environment) == []


@pytest.mark.parametrize(
    ("expression", "shared"),
    [
        ('history["loss"][3]', 'history["loss"][3]'),
        ('log["val/top5_error"]', 'log["val/top5_error"]'),  # which a line has as a key
        ('sessions["hunter"]', "sessions[...]"),  # which a line has as a value
        ('per_client["acme"]', "per_client[...]"),
        ('sessions["x7k2q9"]', "sessions[...]"),
        ('notes["Jo Bloggs"].scan', "notes[...].scan"),
        ('notes["patient_48213"]', "notes[...]"),
        ('notes["a \\"] Jo"]', "notes[...]"),
        ("notes[48213771]", "notes[...]"),
        ('notes["Jo Blo', "notes[...]"),
    ],
)
def test_a_key_that_came_from_data_is_dropped(expression, shared):
    recording = leaking(source="log['val/top5_error'].append(use('hunter'))")
    keeper = e.Keeper(1, e.Reference(expression, "global"), "list", 1)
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


def test_the_status_file_travels_redacted(tmp_path):
    recording = leaking(**PRIVATE)
    surge = (GIB, 7, "/home/zelda/project/load.py")
    recording.agents[0].progress = AgentProgress(77, surge=surge, holders=[(1, "hunter")])
    progress = redacted(recording).agents[0].progress
    assert progress == AgentProgress(77, surge=(GIB, 7, "/project/load.py"))
    recording.agents[0].progress = AgentProgress(
        77, surge=(GIB, 7, "me/zelda/project/load.py")
    )  # cut
    assert redacted(recording).agents[0].progress.surge == (GIB, 7, "load.py")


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
