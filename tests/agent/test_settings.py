"""What a run's options tell the agent, and which file a `--try` change names."""

from pathlib import Path

import pytest

from tfleak.agent.trials import changes
from tfleak.session import run
from tfleak.session.commands import Command


@pytest.mark.parametrize(
    ("name", "file", "matches"),
    [
        ("../train.py", "/project/train.py", True),
        ("./../lib/../train.py", "/project/train.py", True),
        ("../train.py", "/project/runs/train.py", False),
        ("train.py", "/project/train.py", True),
        ("train.py", "/project/pretrain.py", False),
    ],
)
def test_a_change_matches_the_file_that_it_names(name, file, matches):
    change = changes.parse(f"cache@{name}:3=off")
    assert change.is_in(file, job_directory="/project/runs") == matches


@pytest.mark.parametrize(
    ("options", "expected"), [(run.Options(), False), (run.Options(max_seconds=5), True)]
)
def test_the_agent_listens_for_a_pause_if_the_run_has_a_limit(options, expected):
    settings = run._agent_settings(Command(["python"], "job"), options, Path("recording"), None)
    assert settings.may_be_stopped == expected
