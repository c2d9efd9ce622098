"""Faults are diagnosed end to end on real TensorFlow."""

import pytest
from support import MIB, line_of, slow, watch_job

pytestmark = pytest.mark.tensorflow


@pytest.mark.parametrize(
    ("job", "options", "marker", "kind", "per", "mib"),
    [
        ("kept_iterators.py", [], "iterator", "iterators-kept", "epoch", 6.25),
        slow("kept_iterators.py", ["--no-ledger"], "iterator", "iterators-kept", "epoch", 6.25),
        ("kept_datasets.py", [], "source", "datasets-kept", "epoch", 7.8),
        ("endless_cache.py", [], "cache", "endless-cache", "step", 0.5),
        slow("endless_cache.py", ["--no-ledger"], "cache", "endless-cache", "step", 0.5),
    ],
)
def test_one_leak_gives_one_finding(tmp_path, job, options, marker, kind, per, mib):
    [finding] = watch_job(tmp_path, job, *options).report["findings"]
    assert (finding["kind"], finding["line"]) == (kind, line_of(job, marker))
    assert finding["growth"]["per"] == per
    assert finding["growth"]["bytes"] == pytest.approx(mib * MIB, rel=0.2)


def test_the_users_own_loop_gives_the_steps_when_nothing_else_does(tmp_path):
    finding = watch_job(tmp_path, "eager_hoarding.py").first
    assert (finding["verdict"], finding["growth"]["per"]) == ("leak", "iteration")
    assert finding["growth"]["bytes"] == pytest.approx(MIB, rel=0.2)
    assert finding["line"] == line_of("eager_hoarding.py", "hoard")


def test_marked_steps_override_the_others_where_tfleak_is_not_installed(tmp_path, python_for):
    watched = watch_job(tmp_path, "marked_steps.py", python=python_for("2.15"))
    assert (watched.report["run"]["steps"], watched.first["growth"]["per"]) == (30, "trial")
