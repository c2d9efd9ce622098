"""Keeps the agent's use of Python's free lists apart from the job's.

Python reuses dead lists, dicts, tuples and methods, and the garbage collector does not count an
object that is reused. If the agent left its dead objects there, the job's next ones would go
uncounted, and a job whose garbage is made of dicts might never be collected. So the job's free
objects are set aside while the agent works, and the free lists are left as long as they were.

The code here creates no temporary object of those types, since that would change a free list.

The free lists and their lengths are listed in
https://github.com/python/cpython/blob/v3.14.0/Include/internal/pycore_freelist_state.h
"""

from __future__ import annotations

import ctypes
from typing import Any, Callable

LONGEST = 2000  # of any free list in CPython
_LONGEST_TUPLE = 8
_MAX_SPARE_TUPLES = 100
# Finding the end of a free list allocates one object, and that is done twice in each pause.
_ADDED_IN_A_PAUSE = 2

_new_tuple = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_ssize_t)(("PyTuple_New", ctypes.pythonapi))
_deallocate = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyObject_GC_Del", ctypes.pythonapi))


class _FreeList:
    """The free list from which `make` takes an object."""

    def __init__(self, make: Callable[[], object], tuple_size: int = 0) -> None:
        self._make = make
        self._tuple_size = tuple_size
        self._jobs: list[object] = []
        self._agents: list[object] = []
        self._spare = 0  # how many of the agent's were last put on the free list
        self._is_set_aside = False

    def set_aside(self, counts: Any, limit: int) -> None:
        """Replace the job's free objects with the agent's, unless there are over `limit`."""
        if self._is_set_aside:
            return
        if self._take(counts, self._jobs, limit):
            self._is_set_aside = True
            self._spare = len(self._agents)
            self._agents.clear()
        else:  # the agent will not use them all, so it will not add to them
            self._jobs.clear()

    def put_back(self, counts: Any) -> None:
        if self._is_set_aside:
            self._take(counts, self._agents, LONGEST)
            self._jobs.clear()
            self._is_set_aside = False

    def trim(self) -> None:
        """Deallocate the tuples that the agent has no use for.

        The other free lists are short, and overflow. These would grow to `LONGEST`.
        """
        if self._is_set_aside and self._tuple_size:
            excess = max(self._spare - _MAX_SPARE_TUPLES, _ADDED_IN_A_PAUSE + 1)
            for _ in range(excess):
                _deallocate(_new_tuple(self._tuple_size))

    def _take(self, counts: Any, taken: list[object], limit: int) -> bool:
        """Move the free objects into `taken`, and return whether the free list is now empty."""
        make, count = self._make, counts[0]
        for _ in range(limit + 1):
            made = make()
            if counts[0] != count:  # the collector counted it, so it is new
                self._agents.append(made)
                return True
            taken.append(made)
        return False


def _tuples(size: int) -> _FreeList:
    longer, part = (None,) * (size + 1), slice(size)
    return _FreeList(lambda: longer[part], size)


class _Owner:
    def method(self) -> None:
        """Reading this attribute makes a bound method."""


_owner = _Owner()
_free_lists = [
    _FreeList(lambda: []),
    _FreeList(lambda: {}),
    _FreeList(lambda: _owner.method),
    *map(_tuples, range(1, _LONGEST_TUPLE + 1)),
]


def set_aside(counts: Any, limit: int) -> None:
    """Set aside each free list of up to `limit` objects. `counts[0]` is the collector's count."""
    for free_list in _free_lists:
        free_list.set_aside(counts, limit)


def put_back(counts: Any) -> None:
    """Take the agent's free objects off the free lists, and put the job's back."""
    for free_list in _free_lists:
        free_list.trim()
    for free_list in _free_lists:
        free_list.put_back(counts)
