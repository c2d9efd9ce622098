"""Memory outside the stages is traced to lines, and the parts add up."""

import pytest
from support import MIB, line_of, slow, watch_job

pytestmark = pytest.mark.tensorflow


@pytest.fixture(scope="module", params=["newest", slow("2.15"), "1.15"])
def watched(request, python_for, tmp_path_factory):
    return watch_job(tmp_path_factory.mktemp("lines"), "lines.py", python=python_for(request.param))


def row(watched, marker):
    [found] = [
        line for line in watched.report["lines"] if line["line"] == line_of("lines.py", marker)
    ]
    return found


@pytest.mark.parametrize(
    ("marker", "mib"),
    [
        ("array", 21),
        ("tensor", 24),
        ("variable", 28),
        ("malloc", 32),
        ("objects", 33.6),
        ("on other threads", 36),
    ],
)
def test_each_kind_of_memory_is_charged_to_its_line(watched, marker, mib):
    assert row(watched, marker)["peak_bytes"] == pytest.approx(mib * MIB, rel=0.1)


def test_a_line_comes_with_its_call_path(watched):
    assert row(watched, "array")["called_from"] == [
        f"lines.py:{line_of('lines.py', 'array caller')}"
    ]


def test_a_traced_functions_constants_are_charged_to_its_code(watched):
    lines = {line_of("lines.py", marker) for marker in ("traced", "tracing")}
    assert (
        sum(row["peak_bytes"] for row in watched.report["lines"] if row["line"] in lines) > 20 * MIB
    )


def test_what_a_cache_shares_with_a_shuffle_is_counted_once_for_the_cache(watched):
    cache, shuffle = (
        next(s for s in watched.stages("lines.py", line_of("lines.py", name)) if s["name"] == name)
        for name in ("cache", "shuffle")
    )
    assert cache["peak_bytes"] == pytest.approx(100 * MIB, rel=0.02)
    assert shuffle["peak_bytes"] < MIB


def test_the_bytes_add_up_and_little_is_unexplained(watched):
    for split in (watched.report["memory"]["peak"], watched.report["memory"]["growth"]):
        assert sum(split.values()) == 2 * split["total"]
        # Below zero, it is room that the traced graph has reserved and never touched.
        assert -0.25 < split["unexplained"] / split["total"] < 0.1
    assert watched.report["memory"]["growth"]["stages"] == pytest.approx(100 * MIB, rel=0.05)


def test_an_idle_bfc_pool_is_the_allocator_and_no_leak(tmp_path):
    pooled = {"TF_ENABLE_ONEDNN_OPTS": "0", "TF_CPU_ALLOCATOR_USE_BFC": "true"}
    [finding] = watch_job(tmp_path, "pool_after_peak.py", env=pooled).report["findings"]
    assert (finding["verdict"], finding["kind"]) == ("allocator", "bfc-pool")
    assert finding["held_bytes"] == pytest.approx(600 * MIB, rel=0.1)
    assert "TF_CPU_ALLOCATOR_USE_BFC" in finding["fix"]
