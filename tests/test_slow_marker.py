"""The `slow` marker leaves variants out of CI, and never a whole test."""

import os
import sys

import pytest
from support import ROOT, run, script

TEST = """
import pytest
from support import slow

@pytest.mark.parametrize("version", [{first}, slow("2.15")])
def test_it(version):
    pass
"""


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        ("'newest'", "1 passed, 1 deselected"),
        ("slow('newest')", "Every variant of test_it is marked slow"),
    ],
)
def test_a_test_needs_one_variant_that_is_not_slow(tmp_path, first, expected):
    test = script(tmp_path, TEST.format(first=first), "test_example.py")
    command = [sys.executable, "-m", "pytest", "-p", "conftest", "-m", "not slow", test]
    env = {"PYTHONPATH": os.fspath(ROOT / "tests"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert expected in run(command, env=env, cwd=tmp_path).stdout
