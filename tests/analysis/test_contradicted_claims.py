"""The arbiter drops a claim or a fix that the measurements contradict, whichever rule made it."""

import pytest
from madeup import Job
from support import MIB

from tfleak.analysis.diagnose import diagnose
from tfleak.analysis.rules import RULES
from tfleak.analysis.rules.rule import Description, Explanation, Rule, Strength
from tfleak.recording import events as e
from tfleak.report import Kind
from tfleak.report.fixes import Advice, AppendPrefetch, LowerArgument, Site, either
from tfleak.report.notes import UnchargedElements


def diagnose_with_claim(job, kind, fixes=(), **claimed):
    """Return the one finding, given a rule that makes the strongest claim on every line."""

    def explain(case):
        if not case.account.line:
            return None
        description = Description(summary="claimed", evidence=[], fixes=fixes)
        return Explanation(Strength.FLAW, lambda _: description, ends=True, **claimed)

    others = [rule for rule in RULES if rule.kind is not kind]
    [finding] = diagnose(job.recording(), rules=[*others, Rule(kind, "", "", explain)]).findings
    return finding


def growing_job():
    job = Job()
    line = job.line(7, "kept.append(batch)")
    for step in range(1, 101):
        job.step(holding={line: 2 * step})
    return job


@pytest.mark.parametrize(("ceiling", "verdict"), [(50, "leak"), (190, "retained")])
def test_a_ceiling_that_was_passed_long_ago_does_not_excuse_growth(ceiling, verdict):
    finding = diagnose_with_claim(growing_job(), Kind.BOUNDED_CONTAINER, ceiling=ceiling * MIB)
    assert finding.verdict == verdict


@pytest.mark.parametrize(
    ("collects", "frees", "is_garbage"),
    [(False, False, True), (True, True, True), (True, False, False)],
)
def test_memory_that_survives_a_full_collection_is_no_garbage(collects, frees, is_garbage):
    job = Job()
    line = job.line(7, "model = load(path)")
    for step in range(1, 101):
        has_collected = collects and step > 70
        mib = 2 * (step - 70 if has_collected and frees else step)
        job.step(holding={line: mib}, full_collections=int(has_collected))
        if step == 60:
            dead = {str(line): 100 * MIB}
            garbage = e.Keeper(999, e.Reference("", "garbage"), "dict", 100 * MIB, dead)
            job.events += [e.Survey(complete=True), garbage]
    finding = diagnose_with_claim(job, Kind.GARBAGE_CYCLES)
    assert (finding.kind is Kind.GARBAGE_CYCLES) == is_garbage


def fix_given(fixes):
    return diagnose_with_claim(growing_job(), Kind.STAGE_BUFFER, fixes, ceiling=200 * MIB).fix


def lower_cycle_length(name, op):
    return LowerArgument(site=Site("train.py", 3, name, op), argument="cycle_length")


def test_an_argument_is_offered_only_to_a_call_that_takes_it():
    other = Advice("make each input smaller.")
    assert fix_given([lower_cycle_length("interleave", "Interleave")]).startswith("Lower `cycle")
    assert fix_given(either(lower_cycle_length("flat_map", "FlatMap"), other)) == (
        "Make each input smaller."
    )


def test_a_fix_that_leaves_as_much_is_not_offered():
    assert "prefetch(2)" in fix_given([AppendPrefetch(buffer_size=2, bytes_after=20 * MIB)])
    assert "knows no change" in fix_given([AppendPrefetch(buffer_size=2, bytes_after=200 * MIB)])


@pytest.mark.parametrize(
    ("before", "mib", "is_doubted"), [("Map", 2, True), ("Map", 50, False), ("Cache", 2, False)]
)
def test_a_full_shuffle_that_is_charged_almost_nothing_gets_a_note(before, mib, is_doubted):
    job = Job()
    upstream = job.stage(before.lower(), before, job.source(), line=2)
    shuffle = job.stage("shuffle", "Shuffle", upstream, line=3, buffer_size=800)
    job.consumer(shuffle)
    for _ in range(30):
        job.step(holding={shuffle: mib})
        holding = next(event for event in reversed(job.events) if isinstance(event, e.Holding))
        holding.peak_elements = 800
    said = [str(note) for note in job.report().notes if isinstance(note, UnchargedElements)]
    assert bool(said) == is_doubted
    assert all("800 elements in `shuffle` at train.py:3 need 50 MiB" in text for text in said)
