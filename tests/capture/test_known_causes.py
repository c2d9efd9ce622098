"""Causes inside TensorFlow, which are named from native stacks. The corpus has the others."""

import pytest
from support import line_of, slow, watch_job

from tfleak.recording.events import NativeStacks
from tfleak.session import reports

pytestmark = pytest.mark.tensorflow


@pytest.mark.parametrize(
    ("version", "job", "kind", "function"),
    [
        ("newest", "tables", "named-resources", "tensorflow::lookup::"),
        slow("2.15", "onednn", "onednn-cache", "dnnl::"),
    ],
)
def test_the_native_stack_names_the_cause(tmp_path, python_for, version, job, kind, function):
    watched = watch_job(tmp_path, "known_causes.py", arguments=[job], python=python_for(version))
    found = watched.first
    assert (found["kind"], found["line"]) == (kind, line_of("known_causes.py", job))
    assert any(function in frame["function"] for frame in found["native_stack"])
    assert not any("/" in frame["library"] for frame in found["native_stack"])
    for shared in ("report.md", "report.html"):
        assert function in (watched.folder / shared).read_text()


def test_with_the_printed_fix_nothing_grows_and_no_stack_is_sampled(tmp_path):
    watched = watch_job(tmp_path, "known_causes.py", arguments=["tables", "fixed"])
    assert watched.report["verdict"] == "healthy"
    assert not reports.read(watched.folder).all(NativeStacks)
