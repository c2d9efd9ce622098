"""The counts that a recording spreads over several fields become one list of counters."""

from madeup import frame

from tfleak.analysis.model.counters import Counters
from tfleak.analysis.model.timeline import Timeline
from tfleak.recording import events as e
from tfleak.recording.streams import Stream

EPOCHS, BATCHES = e.Loop(1, "loop", frame(10)), e.Loop(2, "loop", frame(11))


def counters_of(*events):
    opened = e.Opened(e.FORMAT_VERSION, "agent", 100, 1, 0.0)
    return Counters(Timeline(Stream(opened, [EPOCHS, BATCHES, *events])))


def test_a_nested_loop_has_its_site_parent_and_plan():
    counters = counters_of(
        e.Sample(0.0),
        e.Sample(1.0, loops=[[1, 0, 5], [2, 7, 100]]),
        e.Sample(2.0, loops=[[1, 1, 5], [2, None, None]]),
    )
    assert counters.running_at(0) == []
    outer, inner = counters.running_at(1)
    assert counters.running_at(2) == [outer, inner]
    assert (outer.site.line, outer.parent, outer.counts) == (10, None, {1: 0, 2: 1})
    assert (inner.site.line, inner.parent, inner.counts) == (11, outer, {1: 7})
    assert (outer.planned, inner.planned) == ({1: 5, 2: 5}, {1: 100})
    assert counters.all.index(outer) < counters.all.index(inner)
    assert counters.stand_in_for(inner, is_innermost=True) is counters.inner_iterations


def test_a_sample_with_an_unknown_or_damaged_loop_is_in_no_loop():
    counters = counters_of(e.Sample(0.0, loops=[[9, 0, 5]]), e.Sample(1.0, loops=[[1, 0]]))
    assert counters.running_at(0) == counters.running_at(1) == []


def test_a_job_that_only_serves_calls_or_exits_has_not_advanced():
    counters = counters_of(
        e.Handler(3, frame(20), "request"),
        e.Sample(0.0, loops=[[1, 2, 5]]),
        e.Sample(1.0, loops=[[1, 2, 5]]),
        e.Handled(3, 4, 4, 0, 0),
        e.Sample(2.0, loops=[[1, 3, 5]]),
        e.Sample(3.0),
    )
    assert counters.handlers[3].series == [0, 4, 4, 4]
    assert [counters.has_advanced(0, later) for later in (1, 2, 3)] == [False, True, False]
