"""A search in slices does little in each, keeps nothing alive, and reads nothing that was freed."""

import json

import pytest
from support import slow, watch_job

MOST_REFERENCES_PER_SLICE = 4096


def seen_by(folder, change, **options):
    watched = watch_job(folder, "sliced_search.py", arguments=[change], **options)
    return json.loads(next(line for line in watched.done.stdout.splitlines() if line[:1] == "{"))


@pytest.mark.parametrize("python", [slow("3.8"), "3.14"])
def test_it_finds_what_a_search_at_once_finds(tmp_path, bare_python, python):
    seen = seen_by(tmp_path, "nothing", python=bare_python(python))
    assert seen["at_once"]["in_kept"] == pytest.approx(1, abs=0.02)
    assert seen["in_slices"]["in_kept"] == pytest.approx(1, abs=0.02)
    assert seen["slices"] > seen["references"] / MOST_REFERENCES_PER_SLICE


def test_objects_die_between_slices_as_they_would_without_it(tmp_path):
    seen = seen_by(tmp_path, "churn")
    assert seen["outlived"] == 0
    assert seen["most_references"] == seen["usual_references"]
    assert seen["in_slices"]["garbage"] == 0


def test_what_the_job_moves_is_not_taken_for_garbage_or_given_to_another_object(tmp_path):
    found = seen_by(tmp_path, "hide")["in_slices"]
    assert found["sampled"] == pytest.approx(1, abs=0.02)
    assert (found["garbage"], found["broken_links"]) == (0, 0)
