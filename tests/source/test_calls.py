import linecache
import sys

import pytest

from tfleak.agent.journal import Journal
from tfleak.agent.python import calls as agent_calls
from tfleak.agent.python import cleanups, frames
from tfleak.agent.trials import apply, changes
from tfleak.recording.events import Remedy
from tfleak.recording.reader import read_recording
from tfleak.resolve.pipeline import resolve
from tfleak.session.changes import call_positions
from tfleak.source import calls
from tfleak.source.index import SourceFile

CHAIN = """\
data.map()
result = (
    data
    .map(lambda inner: inner.map())
    # .map(commented_out)
    .batch()
    .map(
        1,
    )
)
"""


def run_chain(path, observe):
    """Run CHAIN, and return what `observe` says of the calling frame at each call of `map`."""
    seen = []

    class Data:
        def map(self, function=None):
            seen.append(observe(sys._getframe(1)))
            if callable(function):
                function(self)
            return self

        def batch(self):
            return self

    exec(compile(CHAIN, str(path), "exec"), {"data": Data()})
    return seen


@pytest.mark.parametrize("pythons_line", [None, 2, 9], ids=["own", "first", "last"])
def test_each_call_of_a_chain_gets_the_line_of_its_name(pythons_line):
    file = SourceFile("job.py", CHAIN)

    def place(frame):
        is_in_lambda = frame.f_code.co_name == "<lambda>"
        line = frame.f_lineno
        if pythons_line and line > 1 and not is_in_lambda:  # as older Pythons number a chain
            line = pythons_line
        lookups = agent_calls.lookup_lines(frame, "map")
        return calls.line_of_call(file, line, "map", is_in_lambda, lookups)

    assert run_chain("job.py", place) == [1, 4, 4, 7]


def test_a_change_applies_only_to_the_call_on_its_line(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(CHAIN)
    [position] = call_positions([changes.parse("map@job.py:7=1")], ["python", str(script)], None)
    chosen = run_chain(script, lambda frame: apply._is_at(frame, "map", position))
    assert chosen == [False, False, False, True]


def test_only_variables_that_had_a_value_count_as_cleared():
    text = """\
best = None
data = load()
model = other = build()
try:
    pass
except OSError as error:
    pass
del data
model = other = None
"""
    found = cleanups._find_clearings(compile(text, "job.py", "exec"))
    assert found == [(8, "data"), (9, "model"), (9, "other")]
    assert calls.lines_assigning(SourceFile("job.py", text), "data", before=8) == [2]


def test_a_call_in_a_function_that_nothing_calls_is_not_reachable():
    text = "def unused():\n    gc.collect()\ndef used():\n    gc.collect()\nused()\n"
    file = SourceFile("job.py", text)
    assert calls.reachable_lines_calling(file, "collect", running=set()) == [4]
    assert calls.reachable_lines_calling(file, "collect", running={1}) == [2, 4]


def test_an_annotated_assignment_gives_a_variable_a_value():
    text = "ds: Dataset\nds: Dataset = None\nds: Dataset = load()\nother: ds = 1\ndel ds\n"
    assert calls.lines_assigning(SourceFile("job.py", text), "ds", before=5) == [3]


def test_a_part_of_a_longer_name_is_not_that_name():
    file = SourceFile("job.py", "draw(heatmap, map_size)\ndata = (data\n    .map(parse))\n")
    assert not calls.has_name_near(file, 1, "map")
    assert calls.has_name_near(file, 2, "map")


def test_a_cell_whose_text_changes_is_copied_again(tmp_path, monkeypatch):
    cell = str(tmp_path / "train.ipynb, cell 2")
    journal = Journal(str(tmp_path))
    for lines in (["run_cell_magic()\n"], ["\n", "kept.append(x)\n"]):
        monkeypatch.setitem(linecache.cache, cell, (0, None, lines, cell))
        journal.write(Remedy("gc.collect", frames.describe(cell, len(lines), "")))
    journal.close()
    earlier, later = (event.frame for event in resolve(read_recording(str(tmp_path))).all(Remedy))
    assert (earlier.source, earlier.in_string) == ("run_cell_magic()", True)
    assert (later.source, later.in_string) == ("kept.append(x)", None)
