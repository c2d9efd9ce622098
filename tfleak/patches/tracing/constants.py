"""Feeds a TF1 dataset its arrays, where the graph held them as constants."""

from functools import partial

import libcst as cst

from tfleak.patches.candidate import Candidate
from tfleak.patches.program import Program
from tfleak.patches.tracing import changes, feeds
from tfleak.patches.tracing.editor import Editor, assignment, line_around
from tfleak.patches.tracing.graph_code import INITIALIZABLE, STAGES
from tfleak.patches.tracing.loops import loops_around, means_the_same
from tfleak.source import index
from tfleak.source.document import CannotEdit
from tfleak.source.flow import call_that_takes, method_called_on
from tfleak.source.uses import Use, is_binding, uses_of, where


def feed_arrays(
    program: Program, source: Use, elements: feeds.Elements, is_tensorflow_1: bool
) -> Candidate:
    """Return the patch that builds `source` from placeholders, and feeds each of its iterators."""
    assert isinstance(source.node, cst.Call)
    arrays = feeds.parts_of(source.at(source.node.args[0].value))
    are_named = all(isinstance(array.node, cst.Name) for array in arrays)
    if not are_named or len(arrays) != len(elements.get(source, ())) or loops_around(source):
        raise CannotEdit("the dataset is not built once from arrays that each have a variable")
    runs = _runs_of_initializers(program, source)
    if not all(means_the_same(array, run) for array in arrays for run in runs):
        raise CannotEdit("the arrays are out of reach where the iterator is initialized")

    editor = Editor(source.document)
    line = line_around(source.document, source.node)
    function = feeds.placeholder_function(editor, source.node, is_tensorflow_1)
    period = changes.Period(program, [source])
    entries, risk = [], None
    for array in arrays:
        if any(is_binding(use) and use.line > array.line for use in uses_of(program, array)):
            raise CannotEdit(f"`{array.code}` is set again or deleted before it could be fed")
        name = editor.new_name(f"{array.code}_placeholder")
        placeholder = f"{function}({array.code}.dtype, {array.code}.shape)"
        editor.insert_before(line, assignment(name, placeholder))
        editor.replace(array.node, name)
        entries.append((name, array.code))
        if change := changes.find_change(program, array, period.has_begun):
            risk = f"{where(program, change)} may change `{array.code}`, and so the dataset."
    for run in runs:
        editor.change(run.node, partial(feeds.with_feeds, entries=entries))
    return Candidate(
        summary=f"Feed the dataset at {where(program, source)} through placeholders.",
        texts=editor.texts(),
        argument=None if risk else "Each iterator is fed the same arrays, which nothing changes.",
        risk=risk,
    )


def _runs_of_initializers(program: Program, source: Use) -> list[Use]:
    """Return each `session.run` that starts an iterator over a source.

    Raise CannotEdit if anything else is done with the dataset or the iterator.
    """
    runs = []
    pending = [source]
    for use in pending:  # It grows while it is read.
        method, taker = method_called_on(use), call_that_takes(use)
        fetch = feeds.find_fetch(use)
        following = []
        if target := changes.target_of(use):
            following = [other for other in uses_of(program, target) if not is_binding(other)]
        elif method and index.called_name(method) in (*STAGES, INITIALIZABLE):
            following = [use.at(method)]
        elif taker and index.called_name(taker.node) == INITIALIZABLE:
            following = [taker]
        elif fetch and index.last_name(use.parent) == "initializer":
            runs.append(fetch[1])
        elif index.called_name(method) != "get_next":
            raise CannotEdit(f"{where(program, use)} uses the dataset in a way that cannot be fed")
        pending += [other for other in following if other not in pending]
    if not runs or any(run.document is not source.document for run in runs):
        raise CannotEdit("the call that initializes the dataset's iterator was not found")
    return list(dict.fromkeys(runs))
