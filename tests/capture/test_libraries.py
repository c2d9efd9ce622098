"""Watches jobs that only call a framework, whose own lines the report must show."""

import json
import re

import pytest
from sharing import bundled, everything_in
from support import JOBS, script, watch, watch_job

INPUTS = (JOBS / "site-packages/framekit/inputs.py").read_text().splitlines()
# The number counts only as a value, since a size or a process id could be the same.
PLANTED = re.compile(r"Zq81mXw4|globex|acme-raw|(?:[\"`]|= )73519\b")


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cached")
    watch_job(folder, "framework.py", arguments=["cached"])
    return folder / "out"


def test_every_format_has_the_line_that_built_a_stage_and_its_condition(cached):
    report = json.loads((cached / "report.json").read_text())
    [finding] = report["findings"]
    functions = [call["function"] for call in finding["library_path"]]
    assert functions == ["run_experiment", "read", "keep"]
    [condition] = finding["library_path"][1]["conditions"]
    assert condition["values"]["params.cache"] == "True"
    assert "params.cache" in finding["fix"]
    location = f"framekit/inputs.py:{INPUTS.index('    return data.cache()') + 1}"
    for name in ("report.md", "report.html", "report.txt"):
        text = (cached / name).read_text()
        assert location in text
        assert "params.cache = True" in text
    stage_lines = {stage["name"]: stage["library_line"] for stage in report["stages"]}
    assert stage_lines["cache"] == location != stage_lines["map"]


def test_a_framework_s_settings_leak_no_secret(cached):
    shared = everything_in(bundled(cached))
    anonymous = everything_in(bundled(cached, "--no-source"))
    assert "params.account" in shared
    assert PLANTED.findall(shared + anonymous) == []
    for name in ("framekit", "inputs.py", "run_experiment", "params", "api_token"):
        assert name not in anonymous


SIMULATOR = """\
import time
import numpy as np

STATES = []

def simulate(settings, report_step):
    grid = np.ones(3_000_000)
    for step in range(settings["steps"]):
        scratch = np.ones(500_000)
        state = np.full(100_000, scratch[0] + grid[0])
        if settings["record"]:
            STATES.append(state)
        report_step()
        time.sleep(0.005)
"""


def test_a_leak_names_the_lines_that_allocate_and_store_it(tmp_path):
    script(tmp_path, SIMULATOR, "site-packages/simulator.py")
    job = script(
        tmp_path,
        "import sys, tfleak\n"
        f"sys.path.append({str(tmp_path / 'site-packages')!r})\n"
        "import simulator\n"
        "simulator.simulate({'steps': 200, 'record': True}, tfleak.step)\n",
    )
    watch(tmp_path, job)
    [finding] = json.loads((tmp_path / "out/report.json").read_text())["findings"]
    assert [(call["file"], call["line"]) for call in finding["library_path"]] == [
        ("simulator.py", 10)
    ]
    [stored] = [sentence for sentence in finding["evidence"] if "simulator.py:12" in sentence]
    assert 'settings["record"]' in stored
