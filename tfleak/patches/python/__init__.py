"""Patches for Python containers, caches and other objects.

slices.py       copies a slice that is stored
exceptions.py   drops the traceback of an exception that is stored
futures.py      does the same for an exception that a future gives
caches.py       bounds the cache of a pure function
dict_caches.py  does the same for a cache that is written by hand
histories.py    trims a list of which only the end is read, or stops filling one that is unread
windows.py      works out how much of a list's end is read
owners.py       checks that the object which has such a list is not printed or saved whole
libraries.py    finds the keys and arrays that a library may change by itself
figures.py      closes pyplot's figures
cleanup.py      adds `gc.collect()`, `clear_session()` or `del`
keepers.py      finds a finding's container in the source, for all of those

When each patch is safe:

- A slice can be copied if nothing later writes to it or its array, or reads it in memory order. The
  array must not be a memory map or a library's buffer.
- A traceback can be dropped if the exception is not raised again, and nothing reads its frames.
- A figure can be closed if nothing shows it or draws on it later, and the job is not a notebook.
- A cache can be bounded if its function is pure, its keys are not a library's mutable objects, and
  its results are neither changed nor compared by identity.
- A list can be trimmed if only a fixed number of its last items is read. In a notebook, a later
  cell may read more.
- `gc.collect()` and `del` are safe if the program has no finalizer or weak reference.
- `clear_session()` is never safe.

These checks miss an object that is reached only through a frame, `gc`, or a notebook's `_` or
`Out`. They also miss a mutable key that a library passes in, or that an unknown method returns.
"""

from collections.abc import Iterator

from tfleak.patches.candidate import NoCandidate, Problem, Proposal
from tfleak.patches.python import (
    caches,
    cleanup,
    dict_caches,
    exceptions,
    figures,
    futures,
    histories,
    slices,
)
from tfleak.report.fixes import (
    BoundCache,
    DeleteReferrers,
    Fix,
    InsertCall,
    KeepFewerItems,
    NewCall,
    WrapExpression,
    Wrapper,
)
from tfleak.source.document import CannotEdit


def propose(problem: Problem) -> Iterator[Proposal]:
    """Yield the edits for a finding, the best first. Yield nothing if it is of another subject."""
    for fix in problem.finding.fixes:
        try:
            yield from _propose_for(problem, fix)
        except CannotEdit as error:
            yield NoCandidate(str(error))


def _propose_for(problem: Problem, fix: Fix) -> Iterator[Proposal]:
    match fix:
        case WrapExpression(wrapper=Wrapper.COPY_ARRAY | Wrapper.COPY_TENSOR):
            yield slices.copy_slices(problem, fix)
        case WrapExpression(wrapper=Wrapper.DROP_TRACEBACK):
            if from_future := futures.drop_traceback(problem.program, fix):
                yield from_future
            else:
                yield from exceptions.drop_tracebacks(problem.program, fix)
        case BoundCache():
            yield caches.bound_decorator(problem, fix)
        case KeepFewerItems():
            bounded = dict_caches.bound_dict(problem.program, fix)
            yield bounded or histories.keep_what_is_read(problem.program, fix)
        case InsertCall(call=NewCall.CLOSE_FIGURE):
            yield figures.close_figures(problem)
        case InsertCall(call=NewCall.COLLECT):
            yield cleanup.collect_garbage(problem, fix)
        case InsertCall(call=NewCall.CLEAR_SESSION):
            yield cleanup.clear_session(problem, fix)
        case DeleteReferrers():
            yield cleanup.delete_referrers(problem.program, fix)
