"""Repeated ops lead to the loop around them, in their own function or in a caller."""

import pytest
from madeup import frame

from tfleak.recording import events as e
from tfleak.recording.streams import Stream
from tfleak.resolve.peaks.unrolled_loops import find_unrolled_loops
from tfleak.source.index import Sources

SOURCE = """\
for seed in seeds:
    def helper(x):
        return x + 1
def traced(x):
    while go_on():
        x = helper(x)
    rows = [helper(row) for row in x]
    return model(rows)
"""


@pytest.mark.parametrize(("lines", "loop"), [([3, 6], 5), ([3, 7], 7), ([3], None), ([8], None)])
def test_the_innermost_loop_that_runs_the_lines(lines, loop):
    repeated = e.RepeatedOps(1, 5000, 4000, 1000, [frame(line) for line in lines], [])
    stream = Stream(e.Opened(2, "agent", 2, 1, 0.0), [repeated])
    find_unrolled_loops(stream, Sources({"/project/train.py": SOURCE}))
    assert (repeated.loop and repeated.loop.line) == loop
