"""The files that a run wrote are listed before the user agrees to run it again."""

import zipfile

import pytest
from support import script, slow, tfleak, watch

from tfleak.cli.side_effects import summarise_files
from tfleak.experiments.rerun import RecordedJob


def record(tmp_path, text, *options):
    job = script(tmp_path / "job", text).parent.resolve()
    watched = watch(tmp_path, *options, "job.py", cwd=job, env={"PYTHONDONTWRITEBYTECODE": ""})
    assert watched.done.returncode == 0, watched.done.stderr
    written = RecordedJob.load(watched.folder).written_files
    return watched, [path.removeprefix(f"{job}/") for path in written]


def test_short_writes_are_listed_and_shown_but_never_shared(tmp_path):
    script(tmp_path / "job", "", "helper.py")
    text = """\
import os, stat, subprocess, tempfile
import helper
os.umask(0)
os.close(os.open("private-name", os.O_WRONLY | os.O_CREAT, 0o641))
assert stat.S_IMODE(os.stat("private-name").st_mode) == 0o641
open("job.py").close()
open(os.devnull, "w").close()
tempfile.NamedTemporaryFile().close()
tempfile.TemporaryFile().close()
descriptor, name = tempfile.mkstemp(dir=".")
os.replace(name, "replaced")
subprocess.run("echo > by-shell", shell=True)
os.mkdir("sub")
os.close(os.open("by-folder", os.O_RDWR | os.O_CREAT, dir_fd=os.open("sub", os.O_RDONLY)))
os.chdir("sub")
open("../log", "a").close()
try:
    open("absent/file", "w")
except FileNotFoundError:
    pass
"""
    watched, written = record(tmp_path, text)
    assert written == ["by-shell", "log", "private-name", "replaced", "sub/by-folder"]

    asked = tfleak("verify", watched.folder, "--try", "gc", input="")
    assert "write:\n  4 files in ./, such as by-shell\n  sub/by-folder\n" in asked.stderr
    assert tfleak("bundle", watched.folder, "-o", tmp_path / "b.zip").returncode == 0
    with zipfile.ZipFile(tmp_path / "b.zip") as bundle:
        assert not [name for name in bundle.namelist() if b"by-folder" in bundle.read(name)]


def test_a_folder_of_endless_files_leaves_room_for_the_others(tmp_path):
    text = """\
import os
os.mkdir("frames")
for number in range(5000):
    open(f"frames/{number:0100}", "w").close()
    open("log", "a").close()
open("model", "w").close()
"""
    watched, written = record(tmp_path, text)
    assert {"frames/", "log", "model"} <= set(written)
    assert (watched.folder / "recording" / "written-files").stat().st_size < 64 << 10


@pytest.mark.tensorflow
@pytest.mark.parametrize("version", ["newest", slow("2.15"), slow("2.4")])
def test_what_native_code_writes_is_listed(tmp_path, python_for, version):
    text = """\
import h5py, numpy as np, tensorflow as tf
tf.train.Checkpoint(weight=tf.Variable(1.0)).write("checkpoints/last")
tf.summary.create_file_writer("logs").close()
np.save("array.npy", tf.function(lambda x: x + 1)(1))
h5py.File("weights.h5", "w").close()
"""
    _, written = record(tmp_path, text, "--python", python_for(version))
    assert [path.partition(".tfevents")[0] for path in written] == [
        "array.npy",
        "checkpoints/last.data-00000-of-00001",
        "checkpoints/last.index",
        "logs/events.out",
        "weights.h5",
    ]


@pytest.mark.parametrize(
    ("paths", "lines"),
    [
        ([], []),
        (["/job/a", "/job/b", "/data/c"], ["a, b", "/data/c"]),
        (["/job/out/a", "/job/out/b", "/job/out/c"], ["3 files in out/, such as a"]),
        (["/job/out/", "/job/out/a"], ["many files in out/, such as a"]),
        (["/job/out/"], ["files in out/"]),
        (
            ["/job/log", *(f"/job/runs/7/epoch-{n}/weights" for n in range(20))],
            ["log", "20 files in runs/7/, such as epoch-0/weights"],
        ),
        (
            [f"/job/{n}/a" for n in range(10)],
            [*(f"{n}/a" for n in range(7)), "and files in 3 more folders"],
        ),
    ],
)
def test_many_files_become_a_few_lines(paths, lines):
    assert summarise_files(paths, "/job") == lines
