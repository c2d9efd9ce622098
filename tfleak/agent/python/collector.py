"""Keeps the agent from starting the job's garbage collector, or changing when it runs.

CPython counts the container objects that are allocated, and collects on whichever thread takes that
count past a threshold. While the agent works, the count is replaced by a very negative number, and
afterwards it is put back. Python has no function for that, so the count is written in memory.
`gc.isenabled()` and the thresholds are never changed, and stay the job's own.

The count is shared by all threads, so the job must not run during a pause. The ledger sees to that,
and whatever blocks must go through `wait`. Without the ledger, the job can take the GIL during a
long pause. Nothing breaks then, but its next collection comes late.

The counts are in `struct gc_generation`, and `_PyObject_GC_Link` tests them:
https://github.com/python/cpython/blob/v3.12.0/Include/internal/pycore_gc.h
https://github.com/python/cpython/blob/v3.12.0/Modules/gcmodule.c
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import sys
from itertools import chain, starmap
from operator import getitem, setitem
from types import FrameType, GeneratorType, TracebackType
from typing import Any, Callable, Iterator

from tfleak.agent.ledger.library import keep_gil, reserve_gil
from tfleak.agent.python import free_lists
from tfleak.agent.python.originals import get_ident, sleep

_PAUSED = -(1 << 30)
_MAX_FREE_OBJECTS_USED = 150  # of one type, by a sample
_SECONDS_BETWEEN_TRIES = 0.002

# Where each count is, in ints from the youngest generation's. In 3.12 alone, a collection that one
# thread has made due can start on another, and then goes by the older generations' counts too.
_GENERATIONS = (0, 6, 12) if sys.version_info[:2] == (3, 12) else (0,)
_MAKES_FRAMES_ON_DEMAND = sys.version_info >= (3, 11)


def _find_counts() -> Any:
    """Return the collector's counts as a writable view of ints.

    The youngest generation's count follows its threshold in memory. That is found by setting it to
    an unlikely number, and searching the interpreter's state for it.
    """
    if sys.version_info >= (3, 9):
        state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyInterpreterState_Get", ctypes.pythonapi))()
    else:
        state = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
    size = 16384 if sys.version_info >= (3, 12) else 1024
    mark = 0x7F1EA4C5
    threshold = gc.get_threshold()[0]
    try:
        gc.set_threshold(mark)
        memory = ctypes.string_at(state, size)
    finally:
        gc.set_threshold(threshold)
    offset = memory.find(mark.to_bytes(4, sys.byteorder))
    if offset < 0:
        raise RuntimeError("this Python's garbage collector is not laid out as expected")
    counts = (ctypes.c_int * (_GENERATIONS[-1] + 1)).from_address(state + offset + 4)
    return memoryview(counts).cast("B").cast("i")  # which is quicker to index


_counts = _find_counts()
_jobs_counts = [0] * len(_counts)
_pausing_thread: int | None = None
_TO_READ = [(_counts, generation) for generation in _GENERATIONS]
_TO_HIDE = [(_counts, generation, _PAUSED) for generation in _GENERATIONS]
_has_counted_frames = False  # in this pause
_agent_threads: set[int] = set()
_free_in_next_pause: list[object] = []


@contextlib.contextmanager
def paused(is_long: bool = False) -> Iterator[None]:
    """Pause the collector for a block. Pass `is_long` for work that makes thousands of objects.

    The `with` statement itself shifts the count by an object or two, so work that is repeated all
    through the run calls `pause` and `resume` instead.
    """
    was_paused = is_paused()
    try:
        pause()
        if is_long and is_paused_here():
            free_lists.set_aside(_counts, free_lists.LONGEST)
        yield
    finally:
        if not was_paused:
            resume()


def pause() -> None:
    """Pause the collector unless it is paused, and leave new objects out of its count."""
    is_outermost = not is_paused()
    if is_outermost:
        _hide_counts()
        _begin_pause()
    if _MAKES_FRAMES_ON_DEMAND and not _has_counted_frames and is_paused_here():
        _count_frames(with_callers=is_outermost)


def is_paused() -> bool:
    return bool(_counts[0] < 0)


def is_paused_here() -> bool:
    """Return whether the calling thread is the one that paused the collector."""
    return _pausing_thread == get_ident()


def resume() -> None:
    """End this thread's pause."""
    global _pausing_thread
    try:
        _hide_counts()  # again, if the job has called gc.collect() meanwhile
        keep_gil(False)
        free_lists.put_back(_counts)
    finally:
        _pausing_thread = None
        for generation in _GENERATIONS:
            _counts[generation] = _jobs_counts[generation]


def _hide_counts() -> None:
    """Save the job's counts, and replace them with a number too low to start a collection."""
    for generation in _GENERATIONS:
        if _counts[generation] >= 0:
            _jobs_counts[generation] = _counts[generation]
            _counts[generation] = _PAUSED


def _begin_pause() -> None:
    global _pausing_thread, _has_counted_frames
    _pausing_thread, _has_counted_frames = get_ident(), False
    free_lists.set_aside(_counts, _MAX_FREE_OBJECTS_USED)
    _free_in_next_pause.clear()
    hold_gil()


def hold_gil() -> bool:
    """Keep other threads from running, even during a short system call. It needs the ledger."""
    is_held = keep_gil(True)
    if is_held:
        reserve_gil()
    return is_held


def _count_frames(with_callers: bool) -> None:
    """Make the frame objects of the job's stacks now, and add them to the job's count.

    Python makes a frame object when the agent first looks at a frame. It is freed when the function
    returns, after the pause, and that takes one from the count.
    """
    global _has_counted_frames
    _has_counted_frames = True
    sys._getframe()  # this one is freed within the pause
    before = _counts[0]
    innermost = sys._current_frames()
    made = _counts[0] - before
    del innermost[get_ident()]  # this frame, which must not refer to itself
    for thread, frame in innermost.items():
        if thread not in _agent_threads:
            made += _make_frames(frame)
    if with_callers:
        before = _counts[0]
        caller = sys._getframe(2)  # of `pause`
        made += _counts[0] - before + _make_frames(caller)
    if is_paused():
        _jobs_counts[0] += made


def _make_frames(frame: FrameType | None) -> int:
    """Have Python make the objects for a frame's callers, and return how many it made."""
    before = _counts[0]
    while frame is not None:
        frame = frame.f_back
    return int(_counts[0] - before)


def wait(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a C function that gives up the GIL, and lift this thread's pause meanwhile.

    The function must allocate no container object. No bytecode runs from the end of the pause to
    the start of the next, because Python could start a collection at any instruction.
    """
    global _pausing_thread
    if not is_paused_here():
        return function(*arguments)
    _hide_counts()
    sys._getframe()  # made now, or another thread's `_count_frames` would take it for the job's
    # Each object has a name here, because to free one outside the pause would change the count.
    to_restore = [(_counts, generation, _jobs_counts[generation]) for generation in _GENERATIONS]
    to_call = [arguments]
    parts = (starmap(setitem, to_restore), starmap(function, to_call), *_calls_that_hide_counts())
    calls = chain(*parts)
    results: list[Any] = []
    keep_gil(False)
    free_lists.put_back(_counts)
    _pausing_thread = None
    try:
        results.extend(calls)
    finally:
        _continue_pause(results)
    return results[len(_GENERATIONS)]


def paused_from_start(run: Callable[[], None]) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """Return the arguments for `start_new_thread` with which a thread is paused all its life."""
    results: list[Any] = []
    used: list[object] = []  # what would otherwise be freed after the thread's pause has ended

    def run_paused() -> None:
        _continue_pause(results)
        _agent_threads.add(get_ident())
        try:
            run()
        finally:
            _agent_threads.discard(get_ident())
            _free_in_next_pause.append(used.pop())
            resume()

    to_run = [()]
    parts = (*_calls_that_hide_counts(), starmap(run_paused, to_run))
    entry = (results.extend, (chain(*parts),))
    used.append((to_run, parts, entry))
    return entry


def _calls_that_hide_counts() -> tuple[Iterator[Any], Iterator[Any]]:
    """Return iterators that do what `_hide_counts` does. They yield the counts, then Nones."""
    return starmap(getitem, _TO_READ), starmap(setitem, _TO_HIDE)


def _continue_pause(results: list[Any]) -> None:
    """Begin a pause, given results that end with those of `_calls_that_hide_counts`."""
    if not is_paused():  # a signal handler raised before those calls
        _hide_counts()
        _begin_pause()
        return
    first = -2 * len(_GENERATIONS)
    while results[first] < 0:  # another thread has lost the GIL in the middle of its pause
        nap = starmap(sleep, [(_SECONDS_BETWEEN_TRIES,)])
        results = list(chain(nap, *_calls_that_hide_counts()))
    for generation in _GENERATIONS:
        _jobs_counts[generation] = results[first]
        first += 1
    _begin_pause()


def counts_for_hooks() -> Any:
    """Return the writable view whose first item is the collector's count.

    A hook lowers that for as long as it runs, which is far cheaper than a pause, and suits code
    that frees what it allocates. It does so itself, to save two calls in each hook.
    """
    return _counts


def set_count(count: int) -> None:
    """Set the count back after work that could not be paused, as this module was not loaded."""
    _counts[0] = max(count, 0)


def hide_objects(known: list[object]) -> None:
    """Make every object but the `known` ones permanent, and unknown to the collector.

    A full collection is due when the old objects have grown by a quarter, so the objects of the
    agent's modules would make those collections rarer. No thread of the job's may have run since
    `known` was listed.
    """
    untrack = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyObject_GC_UnTrack", ctypes.pythonapi))
    keep = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("Py_IncRef", ctypes.pythonapi))
    objects = gc.get_objects()
    known_ids = {id(known), *map(id, known)}
    hidden = [
        item
        for item in objects
        if id(item) not in known_ids and type(item) not in (FrameType, GeneratorType, TracebackType)
    ]
    keep(id(hidden))  # some types cannot be freed once they are untracked
    untrack(id(hidden))
    for item in hidden:
        untrack(id(item))


def _resume_in_child() -> None:
    """End a pause in a forked child, if the thread that began it does not exist there."""
    _agent_threads.clear()
    if is_paused() and not is_paused_here():
        resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
