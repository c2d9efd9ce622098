"""Which files belong to a job, and whether they are as its run saw them."""

import json
import os
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfleak.patches import diff, notebooks
from tfleak.patches.loading import SourceChanged, load_program
from tfleak.recording.events import Launch, Opened
from tfleak.recording.streams import Recording, Stream
from tfleak.report.fixes import Site


def load(folder, copies, command=("python", "job.py")):
    launch = Launch(list(command), str(folder), "0", "", 1, None, None, 0)
    stream = Stream(Opened(2, "supervisor", 1, 0, time.time() + 5), [launch])
    texts = {str(folder / name): text for name, text in copies.items()}
    return load_program(Recording([stream], source_texts=texts), launch)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return files


def names(program):
    return sorted(os.path.relpath(path, program.directory) for path in program.texts)


def test_modules_that_the_run_never_reached_are_included(tmp_path):
    files = {
        "job.py": "import numpy\ndef at_the_end():\n    from pkg import plots\n",
        "pkg/__init__.py": "",
        "pkg/plots.py": "from . import colours\nfrom .deep.fonts import bold\n",
        "pkg/colours.py": "",
        "pkg/deep/fonts.py": "",
    }
    write(tmp_path, {**files, "unrelated.py": ""})
    assert names(load(tmp_path, {})) == sorted(files)


def test_installed_packages_are_left_out(tmp_path):
    files = {
        "job.py": "import vendored\n",
        "vendored/__init__.py": "a = 1\n",
        "env/site-packages/kit.py": "a = 1\n",
        "env/lib/python3.9/threading.py": "a = 1\n",
    }
    write(tmp_path, {**files, "vendored-1.0.dist-info/RECORD": "vendored/__init__.py,sha256=x,6\n"})
    assert names(load(tmp_path, files)) == ["job.py"]


def test_line_endings_are_kept_and_are_no_change(tmp_path):
    write(tmp_path, {"job.py": "a = 1\r\n"})
    assert list(load(tmp_path, {"job.py": "a = 1\n"}).texts.values()) == ["a = 1\r\n"]


@pytest.mark.parametrize("change", ["edited", "deleted", "imported module written"])
def test_a_change_since_the_run_is_refused(tmp_path, change):
    write(tmp_path, {"job.py": "import plots\n", "plots.py": ""})
    if change == "edited":
        write(tmp_path, {"job.py": "import plots  # new\n"})
    elif change == "deleted":
        (tmp_path / "job.py").unlink()
    else:
        os.utime(tmp_path / "plots.py", (time.time() + 60,) * 2)
    with pytest.raises(SourceChanged):
        load(tmp_path, {"job.py": "import plots\n"})


CELLS = ["%matplotlib inline\nimport numpy", "\nsize = 900\n%time use(size)", "%%bash\nls -l"]


def save_notebook(folder, cells):
    code = [{"cell_type": "code", "source": cell} for cell in cells]
    write(folder, {"a.ipynb": json.dumps({"nbformat": 4, "cells": code})})


def test_a_notebook_is_one_module_whose_edits_go_back_to_its_cells(tmp_path):
    save_notebook(tmp_path, CELLS)
    compiled = "\nsize = 900\nget_ipython().run_line_magic('time', 'use(size)')\n"
    program = load(tmp_path, {"a.ipynb, cell 2": compiled}, ["python"])
    document, line = program.locate(Site("a.ipynb, cell 2", 2))
    assert document.text.splitlines()[line - 1] == "size = 900"
    assert program.location(document, line) == "a.ipynb, cell 2, line 2"

    patched = program.with_texts({document.path: document.text.replace("900", "9")})
    assert diff.file_changes(program, patched) == []
    changed = {f"{tmp_path}/a.ipynb, cell 2": "\nsize = 9\n%time use(size)"}
    assert diff.changed_cells(program, patched) == changed

    save_notebook(tmp_path, [cell.replace("900", "901") for cell in CELLS])
    with pytest.raises(SourceChanged):
        load(tmp_path, {"a.ipynb, cell 2": compiled}, ["python"])


LINES = ["", "a = 1", "  %time f('x')", '!pip install "a"', "%%bash", "b = !ls $a", "% 2", "# é"]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from(LINES)).map("\n".join), min_size=1, max_size=4))
def test_cells_survive_being_joined(cells):
    assert list(notebooks.split_cells(notebooks.join_cells(cells)).values()) == cells
