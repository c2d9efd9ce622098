"""A package outside site-packages is a library if an installer's record says so."""

import sys

import pytest
from support import script, watch

from tfleak.agent.python import distributions

WHEEL = {"kit-1.0.dist-info/RECORD": "kit/__init__.py,sha256=x,0\nkit/a/b.py,,\nsolo.py,,\n"}
NAMESPACE = {"kit-1.0.dist-info/RECORD": "corp/kit/__init__.py,,\n../../bin/run.py,,\n"}
EDITABLE = {"kit-1.0.dist-info/RECORD": "__editable__.kit-1.0.pth,,\n"}
SOURCE_TREE = {"kit.egg-info/top_level.txt": "kit\n", "kit.egg-info/SOURCES.txt": "kit/a.py\n"}


@pytest.mark.parametrize(
    ("metadata", "file", "package"),
    [
        (WHEEL, "kit/a/b.py", "kit"),
        (WHEEL, "solo.py", "solo"),
        (WHEEL, "train.py", None),
        (WHEEL, "kit_tools/a.py", None),
        (NAMESPACE, "corp/kit/a.py", "corp"),
        (NAMESPACE, "corp/mine/a.py", None),
        ({"kit-1.0-py3.8.egg-info/installed-files.txt": "../kit/a.py\n"}, "kit/a.py", "kit"),
        ({"kit-1.0.egg-info/top_level.txt": "kit\n"}, "kit/a.py", "kit"),
        ({"EGG-INFO/top_level.txt": "kit\n"}, "kit/a.py", "kit"),
        (EDITABLE, "kit/a.py", None),
        (SOURCE_TREE, "kit/a.py", None),
        ({"kit-1.0.dist-info/METADATA": "Name: kit\n"}, "kit/a.py", None),
    ],
)
def test_only_an_installers_record_makes_a_library(tmp_path, monkeypatch, metadata, file, package):
    for name, text in metadata.items():
        script(tmp_path, text, name)
    monkeypatch.setattr(distributions, "installed", {})
    monkeypatch.setattr(sys, "path", [str(tmp_path), None, str(tmp_path / "absent")])
    distributions.search_new_folders()
    assert distributions.package_of(str(tmp_path / file)) == package


KIT = """\
kept = []

def remember():
    kept.append(bytearray(b"x") * (4 << 20))
"""
JOB = """\
import sys
import tfleak
tfleak.step()
sys.path.append("vendor")
import kit
for step in range(40):
    kit.remember()
    tfleak.step()
"""


@pytest.mark.parametrize(
    ("metadata", "on_pythonpath", "place"),
    [
        (WHEEL, True, ("job.py", 7)),
        (WHEEL, False, ("job.py", 7)),
        (SOURCE_TREE, True, ("vendor/kit/__init__.py", 4)),
    ],
)
def test_a_leak_in_an_installed_package_is_charged_to_the_users_call(
    tmp_path, metadata, on_pythonpath, place
):
    for name, text in {**metadata, "kit/__init__.py": KIT}.items():
        script(tmp_path / "vendor", text, name)
    script(tmp_path, JOB)
    env = {"PYTHONPATH": "vendor"} if on_pythonpath else {}
    finding = watch(tmp_path, "job.py", cwd=tmp_path, env=env).first
    assert (finding["verdict"], finding["file"], finding["line"]) == ("leak", *place)
