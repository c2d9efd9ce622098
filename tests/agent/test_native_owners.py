"""Native memory is traced to the Python object that points to it, on real heaps."""

import pytest
from support import line_of, watch_job

JOB = "native_owners.py"


@pytest.mark.parametrize(
    ("fault", "marker", "kept_by", "owner"),
    [
        ("compressors", "compress", "streams", "Compress"),
        ("database", "insert", "connection", "Connection"),
        ("reused_message", "parse", "message", "BytesValue"),
    ],
)
def test_the_owner_of_native_memory_is_named(tmp_path, fault, marker, kept_by, owner):
    [finding] = watch_job(tmp_path, JOB, arguments=[fault]).report["findings"]
    assert (finding["kind"], finding["kept_by"]) == ("python-retention", kept_by)
    assert finding["line"] == line_of(JOB, marker)
    assert f"which `{owner}` objects point to" in " ".join(finding["evidence"])


def test_pointers_to_unreadable_memory_neither_crash_the_job_nor_own_anything(tmp_path):
    [finding] = watch_job(tmp_path, JOB, arguments=["wild_pointers"]).report["findings"]
    assert (finding["kind"], finding["kept_by"]) == ("native-leak", None)
    assert finding["line"] == line_of(JOB, "lost")
