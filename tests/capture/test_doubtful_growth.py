"""Growth that a run cannot tell from a leak is `inconclusive`. Growth that it can tell is not."""

import pytest
from support import slow, watch_job

JOB = "doubtful.py"


@pytest.mark.parametrize(
    ("job", "options", "words"),
    [
        ("cache_by_index", [], "Run two epochs"),
        ("cache_by_path", [], "`Images.read_path` is a cache"),
        ("made_anew_each_epoch", ["--max-steps", "60"], "replaces it on each pass"),
        ("under_a_sawtooth", [], "its lowest point has risen"),
        ("garbage", ["--no-ledger"], "awaits the collector"),
    ],
)
def test_the_report_says_what_it_cannot_tell(tmp_path, job, options, words):
    report = watch_job(tmp_path, JOB, *options, arguments=[job]).report
    assert report["verdict"] == "inconclusive"
    assert words in report["headline"]


@pytest.mark.parametrize(
    ("job", "options", "verdict"),
    [
        ("cache_by_a_random_float", [], "leak"),
        ("cache_by_a_new_name", [], "leak"),
        ("history_by_step", [], "leak"),
        ("made_anew_too_late", ["--max-steps", "60"], "leak"),
        ("native", ["--no-ledger"], "leak"),
        slow("cache_over_two_epochs", [], "healthy"),
    ],
)
def test_like_growth_that_it_can_tell(tmp_path, job, options, verdict):
    assert watch_job(tmp_path, JOB, *options, arguments=[job]).report["verdict"] == verdict
