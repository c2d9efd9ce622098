"""A rule does not claim memory only because something else repeats at the same pace."""

import pytest
from madeup import Job, frame
from support import MIB

from tfleak.recording import events as e


def beside(kind, *, own_mib=0.0, part="framework_bytes", source="", call_source=""):
    """Line 20 gains 2 MiB a step, while line 30 repeats an activity and gains `own_mib`."""
    job = Job()
    leaking, other = job.line(20, source), job.line(30, call_source)
    activity = job.new_id()
    job.events.append(e.Activity(activity, kind, [frame(30, call_source)], kind))
    for step in range(1, 41):
        job.count(activity, 0, made=step)
        if step == 30:
            job.counts.append(e.Survey(True, [leaking, other]))
        job.step(holding={leaking: 2 * step, other: own_mib * step}, part=part)
    return job.report().findings


@pytest.mark.parametrize("kind", ["model", "saved-model", "predict", "table"])
def test_a_harmless_call_on_another_line_is_a_fact_and_not_the_cause(kind):
    [finding] = beside(kind)
    assert (finding.kind, finding.line) == ("inside-tensorflow", 20)
    assert "the cause is unknown" in finding.summary
    assert any("at train.py:30. That may be unrelated." in text for text in finding.evidence)


def test_lesser_growth_on_another_line_joins_the_call_that_leaks():
    [finding] = beside("saved-model", own_mib=3)
    assert (finding.kind, finding.line) == ("saved-models", 30)


@pytest.mark.parametrize(
    ("source", "kind"),
    [("batch = load()", "growing-resource"), ("weights = load()", "inside-tensorflow")],
)
def test_a_queue_is_blamed_only_for_what_it_is_given(source, kind):
    call = "queue.enqueue(batch)"
    [finding] = beside("enqueue", part="tensor_bytes", source=source, call_source=call)
    assert finding.kind == kind


def garbage_job(garbage_share, *, collected_at=None, is_freed=False):
    """A line gains 2 MiB of TensorFlow's memory a step, and a share of it is seen as garbage."""
    job = Job()
    line = job.line(20)
    held = 0
    for step in range(1, 81):
        held = 2 if step == collected_at and is_freed else held + 2
        if step == 30:
            dead = round(garbage_share * held * MIB)
            garbage = e.Keeper(900, e.Reference("", "garbage"), "graph", dead, {str(line): dead})
            job.counts += [e.Survey(True, [line]), garbage]
        collections = int(collected_at is not None and step >= collected_at)
        job.step(holding={line: held}, part="framework_bytes", full_collections=collections)
    return [finding.kind for finding in job.report().findings]


def test_memory_that_was_seen_to_be_garbage_is_called_that():
    assert garbage_job(0.9) == ["garbage-cycles"]


def test_garbage_that_survived_a_collection_is_not():
    assert garbage_job(0.9, collected_at=60) == ["inside-tensorflow"]


def test_a_little_garbage_stands_for_the_rest_only_if_a_collection_freed_the_rest():
    assert garbage_job(0.1) == ["inside-tensorflow"]
    assert garbage_job(0.1, collected_at=60, is_freed=True) == ["garbage-cycles"]


@pytest.mark.parametrize(("cycle", "is_blamed"), [("graph", True), ("Episode", False)])
def test_a_traced_function_is_blamed_only_for_a_cycle_through_a_graph(cycle, is_blamed):
    job = Job()
    line, traces = job.line(20), job.activity("trace", 30)
    for step in range(1, 81):
        job.count(traces, 0, made=step)
        if step == 30:
            dead = 2 * step * MIB
            garbage = e.Keeper(900, e.Reference("", "garbage"), cycle, dead, {str(line): dead})
            job.counts += [e.Survey(True, [line]), garbage]
        job.step(holding={line: 2 * step})
    [finding] = job.report().findings
    assert finding.kind == "garbage-cycles"
    assert ("train.py:30" in finding.fix) == is_blamed
