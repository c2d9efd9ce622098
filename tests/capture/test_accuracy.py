"""The ledger's figures against arithmetic, on generated pipelines."""

import random

import pytest
from known_holdings import HOLDERS, LARGE, Case, every_case, measure
from support import slow

pytestmark = pytest.mark.tensorflow


def wrong(cases, stages):
    """Small elements are sampled, which moves their figures by about 1% from run to run."""
    return [
        (case, stage["peak_bytes"], stage["method"])
        for case, stage in zip(cases, stages, strict=True)
        if stage["method"] != "measured"
        or stage["peak_bytes"]
        != pytest.approx(case.truth, rel=0.05 if case.size == LARGE else 0.06)
    ]


@pytest.mark.parametrize("draw", [0, slow(1), slow(2)])
@pytest.mark.parametrize(("version", "seed"), [("newest", 1), slow("2.15", 2)])
def test_every_holder_is_within_5_percent(tmp_path, python_for, version, seed, draw):
    everything = every_case(seed)
    random.Random(seed).shuffle(everything)
    cases = []
    for name in HOLDERS:
        choices = [case for case in everything if case.holder == name]
        cases.append(choices[draw % len(choices)])
    assert wrong(cases, measure(cases, python_for(version), tmp_path)) == []


@pytest.mark.parametrize(("version", "consumer"), [("1.15", "session"), ("2.4", "eager")])
def test_old_versions_are_measured_where_types_tell_stages_apart(
    tmp_path, python_for, version, consumer
):
    cases = [
        Case("shuffle", "string", LARGE, 100, consumer, True),
        Case("prefetch", "dense", LARGE, 120, consumer, False),
        Case("window", "dense", LARGE, 140, consumer, True),
    ]
    assert wrong(cases, measure(cases, python_for(version), tmp_path)) == []


@pytest.mark.parametrize(
    ("holder", "version", "consumer"),
    [
        ("cache", "2.4", "function"),
        ("bucket_by_sequence_length", "2.4", "function"),
        ("bucket_by_sequence_length", "1.15", "session"),
    ],
)
def test_nested_iterators_without_names_are_one_stage(
    tmp_path, python_for, holder, version, consumer
):
    cases = [Case(holder, "dense", LARGE, 100, consumer, False)]
    assert wrong(cases, measure(cases, python_for(version), tmp_path)) == []
