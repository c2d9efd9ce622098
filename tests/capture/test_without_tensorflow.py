"""A job that never imports TensorFlow gets lines too, wherever its memory comes from."""

import pytest
from support import MIB, line_of, slow, watch_job

JOB = "without_tensorflow.py"


def report_of(folder, job):
    return watch_job(folder, JOB, arguments=[job]).report


@pytest.mark.parametrize(
    ("job", "kind", "marker", "kept_by", "mib"),
    [
        ("views", "pinned-views", "views", "corners", 160),
        ("mappings", "python-retention", "mapped", "frames", 100),  # of 400 that are mapped
        slow("remapped", "python-retention", "resized", "log", 100),
        ("open_segments", "python-retention", "segment", "made", 50),
        ("closed_segments", "shared-segments", "segment", None, 50),
        ("arrow_tables", "python-retention", "arrow", "doubled", None),
        slow("million_dicts", "python-retention", "dicts", "rows", None),
        ("returned_unread", "python-retention", "every step", "steps", 60),
    ],
)
def test_one_leak_is_one_finding_at_its_line(tmp_path, job, kind, marker, kept_by, mib):
    [finding] = report_of(tmp_path, job)["findings"]
    assert (finding["verdict"], finding["kind"], finding["kept_by"]) == ("leak", kind, kept_by)
    assert finding["line"] == line_of(JOB, marker)
    assert mib is None or finding["held_bytes"] == pytest.approx(mib * MIB, rel=0.2)


@pytest.mark.parametrize(
    ("job", "kind"),
    [
        ("arrow_pool", "library-pool"),
        ("opened_reservation", "library-pool"),
        ("past_every_hook", "unexplained"),
    ],
)
def test_a_leak_that_has_no_line_is_still_a_leak(tmp_path, job, kind):
    [finding] = report_of(tmp_path, job)["findings"]
    assert (finding["verdict"], finding["kind"], finding["line"]) == ("leak", kind, None)


def test_an_array_that_is_replaced_by_a_larger_one_is_not_called_a_leak(tmp_path):
    report = report_of(tmp_path, "larger_each_time")
    assert report["verdict"] == "inconclusive"
    assert "`tiles` in `larger_each_time()` is replaced at" in report["headline"]


@pytest.mark.parametrize("job", ["mapped_file", "mapped_ring"])
def test_pages_of_a_file_or_of_one_fixed_mapping_are_no_finding(tmp_path, job):
    assert report_of(tmp_path, job)["verdict"] == "healthy"


def test_call_paths_beyond_the_table_are_counted_and_noted(tmp_path):
    report = report_of(tmp_path, "thousands_of_paths")
    assert report["memory"]["peak"]["lines"] >= 100 * MIB
    assert any("other lines" in note for note in report["notes"])
