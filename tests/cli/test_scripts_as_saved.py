"""However an editor saved a script, and wherever it is, its findings are the same."""

import pytest
from support import watch

SCRIPT = """\
# {coding}
import tfleak
{page}
kept = []
for epoch in range(40):
    tfleak.step()
    item = "é".encode() * (1 << 19)  # café
    kept.append(item)
"""
PIPELINE = """\
# {coding}
import tensorflow as tf
{page}
data = (
    tf.data.Dataset.range(9).map(lambda _: tf.random.normal([1 << 18], name="e"))  # é
    .repeat()
    .cache()  # café
)
for _ in data.take(40):
    pass
"""
WAYS = {
    "clean": {},
    "CRLF": {"newline": "\r\n"},
    "CR": {"newline": "\r"},
    "BOM": {"encoding": "utf-8-sig", "newline": "\r\n"},
    "latin-1": {"encoding": "latin-1", "coding": "-*- coding: latin-1 -*-"},
    "form feed": {"page": "\f", "coding": "\x1c \u2028 \x85 \f"},
    "path": {"name": "mes données/entraîne ment.py"},
    "capitals": {"name": "JOB.PY"},
    "symlink": {"link": "link.py"},
}


def save(folder, text, name="job.py", link=None, encoding="utf-8", newline="\n", **parts):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text.format(**{"coding": "", "page": "", **parts}), encoding, newline=newline)
    if link:
        (folder / link).symlink_to(path)
    return link or name


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("version", ["newest", "1.15"])
def test_a_line_with_its_source_its_keeper_and_its_loop(tmp_path, python_for, way, version):
    name = save(tmp_path, SCRIPT, **WAYS[way])
    watched = watch(tmp_path, "--python", python_for(version), name, cwd=tmp_path)
    found = watched.first
    assert (found["file"], found["line"], found["kept_by"]) == (name, 7, "kept")
    assert found["source"] == 'item = "é".encode() * (1 << 19)'
    assert "# café" in watched.done.stderr
    assert f"{name}:8 adds to it" in " ".join(found["evidence"])  # which takes the syntax tree


@pytest.mark.tensorflow
def test_a_stage_in_a_chain(tmp_path):
    everything = {**WAYS["latin-1"], **WAYS["CRLF"], **WAYS["path"], "page": "\f"}
    name = save(tmp_path, PIPELINE, link="é link.py", **everything)
    found = watch(tmp_path, name, cwd=tmp_path).first
    assert (found["file"], found["line"], found["source"]) == (name, 7, ".cache()")
