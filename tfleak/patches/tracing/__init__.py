"""Patches for functions that are traced again, and graphs that grow.

The edits:

    numbers.py      passes a tensor for a Python number, with `number_uses.py`, `magnitudes.py`
    shapes.py       lets one trace serve many shapes
    functions.py    makes a `tf.function` once
    loads.py        loads a model once
    graphs.py       builds ops or a dataset once, with `graph_code.py`, `feeds.py`, `iterators.py`
    constants.py    feeds a TF1 dataset the arrays that were constants
    assignments.py  sets a TF1 variable without a new op

What they share:

    traced.py       matches a recorded function to its source
    reuse.py        whether one trace can stand in for many, with `hidden_effects.py`
    changes.py      whether a Python value can change at a time that matters
    loops.py        the loop that repeats a call
    editor.py       nested edits, and moves of statements
    long_lines.py   breaks the lines that became too long
    api.py          what TensorFlow's functions do, by their names

A function is reusable if it has no random op or Python side effect, and no Python value that it
reads changes between calls. When each patch is safe:

- A `tf.function` can be made once if it is reusable.
- It can take a tensor if it is reusable, and the number reaches only ops and arithmetic.
- Its shapes can vary if it is reusable, and reads no static shape that varies.
- A model can be loaded once if the job only calls it, and does not write its file again.
- A TF1 pipeline can be built once if its shuffles have their own seed, it has no cache or random
  map, and no random op is built after it.
- TF1 ops or a `Saver` can be built once if they are the same in each iteration, and no variable or
  random op is built after them.

These checks miss an array that a traced function changes through a view, as `reshape` returns.
"""

import contextlib
from collections.abc import Iterator

import libcst as cst

from tfleak.patches.candidate import Candidate, Problem, Proposal
from tfleak.patches.tracing import constants, feeds, functions, graphs, loads, numbers, shapes
from tfleak.patches.tracing.traced import find_traced, locate, process_of, wrapped_by
from tfleak.report.fixes import (
    AddSignature,
    FeedPlaceholder,
    Fix,
    Hoist,
    Hoisted,
    InsertCall,
    NewCall,
    Site,
    WrapExpression,
    Wrapper,
)
from tfleak.source.document import CannotEdit
from tfleak.source.uses import Use

_GRAPH_PARTS = (Hoisted.PIPELINE, Hoisted.ITERATOR, Hoisted.SAVER, Hoisted.ASSIGN_OP, Hoisted.OPS)


def propose(problem: Problem) -> Iterator[Proposal]:
    """Yield the edits for a finding, the best first. Yield nothing if it is of another subject."""
    fixes = problem.finding.fixes
    wraps = [fix for fix in fixes if isinstance(fix, WrapExpression)]
    wraps = [fix for fix in wraps if fix.wrapper is Wrapper.TO_TENSOR]
    signatures = [fix for fix in fixes if isinstance(fix, AddSignature)]
    if wraps:
        parameters = [fix.destination for fix in wraps if fix.destination]
        traced = find_traced(problem, wraps[0].site)
        patch = numbers.pass_tensors(traced, parameters)
        if signatures and signatures[0].relaxing_option:
            # If both the number and the shape differ in each call, neither edit helps alone.
            with contextlib.suppress(CannotEdit):
                yield shapes.relax_shapes_too(patch, traced, signatures[0].relaxing_option)
        yield patch
    if signatures:
        traced = find_traced(problem, signatures[0].site)
        yield shapes.relax_shapes(traced, signatures[0].relaxing_option)
    for fix in fixes:
        if _is_about_a_load(fix):
            yield loads.load_once(problem.program, _call_at(problem, fix.site))
        elif isinstance(fix, FeedPlaceholder):
            source = _call_at(problem, fix.site)
            graph = _describe_graph(problem, source)
            elements = graph.elements or {}
            yield constants.feed_arrays(problem.program, source, elements, graph.is_tensorflow_1)
        elif isinstance(fix, Hoist) and (candidate := _hoist(problem, fix)):
            yield candidate


def _is_about_a_load(fix: Fix) -> bool:
    """Return whether a fix is for a SavedModel or Keras model that is loaded again and again."""
    if isinstance(fix, Hoist):
        return fix.what is Hoisted.SAVED_MODEL
    clears_models = isinstance(fix, InsertCall) and fix.call is NewCall.CLEAR_SESSION
    return clears_models and fix.site is not None and fix.site.name == "load_model"


def _call_at(problem: Problem, site: Site | None) -> Use:
    return Use(*problem.program.call_at(site))


def _hoist(problem: Problem, fix: Hoist) -> Candidate | None:
    program = problem.program
    if fix.what is Hoisted.TF_FUNCTION:
        traced = find_traced(problem, fix.site)
        document, line = program.locate(fix.site)
        calls = [Use(document, node) for node in document.nodes_at(line, cst.Call)]
        return functions.hoist_function(traced, next(filter(wrapped_by, calls), None))
    if fix.what is Hoisted.DATASET:
        return graphs.hoist_ops(
            graphs.Rebuilt(program, graphs.statement_at(*program.locate(fix.site)))
        )
    if fix.what not in _GRAPH_PARTS:
        return None
    statement = graphs.statement_at(*program.locate(fix.site))
    return graphs.hoist_ops(_describe_graph(problem, statement))


def _describe_graph(problem: Problem, statement: Use) -> graphs.Rebuilt:
    """Collect the recorded lines that add ops, and the elements of the datasets made of arrays."""
    process = process_of(problem)
    lines = set()
    for repeated in process.repeated_calls:
        if repeated.kind == "graph-op":
            document, line = locate(problem, repeated.frame)
            if document is statement.document:
                lines.add(line)
    elements = {}
    for variants in process.topology.variants.values():
        call = process.call_of(variants[0])
        if call.name not in feeds.SOURCES or call.library or variants[0].data_origin != "array":
            continue
        document, line = locate(problem, call.frames[0])
        nodes = document.calls_at(line, call.name)
        kinds = {
            tuple((part.dtype, len(part.shape or ())) for part in one.element) for one in variants
        }
        if len(nodes) == 1 and len(kinds) == 1:
            elements[Use(document, nodes[0])] = variants[0].element
    is_tensorflow_1 = not process.api.is_at_least((2, 0))
    return graphs.Rebuilt(problem.program, statement, lines, elements, is_tensorflow_1)
