"""Which open files count as a save. The files are real, and the test moves the clock."""

import os
import sys

import pytest

from tfleak.supervisor.saves import Saves

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture
def saves(tmp_path):
    (tmp_path / "recording").mkdir()
    found = Saves(tmp_path / "recording")
    # The test runner's own files are logs.
    found.poll([os.getpid()], 0)
    found.treat_as_logs(opened_before=0)
    return found


def saving(saves, time):
    saves.poll([os.getpid()], time)
    path = saves.in_progress(time)
    return path and os.path.basename(path)


def test_a_save_lasts_until_no_further_file_follows(saves, tmp_path):
    with open(tmp_path / "shard-0", "wb"):
        assert saving(saves, 10) == "shard-0"
    assert saving(saves, 10.1) == "shard-0"
    with open(tmp_path / "shard-1", "wb"):
        assert saving(saves, 10.5) == "shard-1"
    assert [saving(saves, time) for time in (11, 13)] == ["shard-1", None]


def test_a_new_file_that_stays_open_counts_only_while_it_changes(saves, tmp_path):
    with open(tmp_path / "weights", "wb", buffering=0) as file:
        assert [saving(saves, time) for time in (10, 14)] == ["weights", "weights"]
        file.write(b"x")
        assert [saving(saves, time) for time in (16, 20, 30)] == ["weights", "weights", None]


def test_a_file_that_has_long_been_open_is_a_log_until_it_is_written_anew(saves, tmp_path):
    with open(tmp_path / "file", "wb", buffering=0) as file:
        saving(saves, 1)
        saves.treat_as_logs(opened_before=5)
        file.write(b"line")
        assert (saving(saves, 10), saves.are_logs_quiet(10)) == (None, False)
        assert saves.are_logs_quiet(12)
        file.truncate(0)
        assert saving(saves, 13) == "file"


def test_a_file_that_is_appended_to_is_a_save_unless_it_has_long_been_open(saves, tmp_path):
    with open(tmp_path / "records", "ab", buffering=0) as file:
        assert saving(saves, 10) == "records"
        saves.treat_as_logs(opened_before=10)
        file.write(b"x")
        assert (saving(saves, 20), saves.are_logs_quiet(20)) == (None, True)


def test_what_a_log_gains_is_not_taken_for_a_save_in_other_files(saves, tmp_path):
    with open(tmp_path / "log", "wb", buffering=0) as file:
        saving(saves, 1)
        saves.treat_as_logs(opened_before=5)
        file.write(bytes(1 << 20))
        assert saving(saves, 10) is None


@pytest.mark.parametrize(
    ("name", "mode"), [("data", "rb"), ("recording/own", "wb"), ("/dev/null", "wb")]
)
def test_what_a_stop_cannot_spoil_is_no_save(saves, tmp_path, name, mode):
    (tmp_path / "data").touch()
    with open(tmp_path / name, mode):
        assert saving(saves, 10) is None
