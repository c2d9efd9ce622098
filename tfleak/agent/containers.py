"""Watches bounded deques and lru_caches, whose filling would otherwise pass for a leak.

Only the built-in types' own methods are called, so none of the job's code runs.
"""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections import deque
from itertools import chain, compress, islice, starmap
from types import FunctionType, MethodType, ModuleType
from typing import Any, Iterable

from tfleak.agent import datasets
from tfleak.agent.journal import Journal
from tfleak.recording.events import Container, Sample

_LRU_CACHE = type(functools.lru_cache()(id))
_TYPE_IDS = frozenset((id(deque), id(_LRU_CACHE)))
_NOT_DATA = (type, ModuleType, FunctionType, MethodType)
_FIRST_SEARCH_AFTER = 12 << 20
_WARM_UP_STEPS = 3
_SMALLEST_CEILING = 8 << 20
_ITEMS_SIZED, _OBJECTS_PER_ITEM, _MOST_WATCHED = 4, 200, 32


class Containers:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._watched: list[tuple[weakref.ref[Any], Container]] = []
        self._start: int | None = None
        self._search_after = _FIRST_SEARCH_AFTER

    def changes(self, sample: Sample) -> list[Container]:
        memory = sample.line_bytes if sample.line_bytes is not None else sample.anonymous or 0
        if self._start is None and max(sample.steps, sample.rounds) >= _WARM_UP_STEPS:
            self._start = memory
        # A search pauses the job, so only growth earns one, and ever more rarely.
        if self._start is not None and memory - self._start >= self._search_after:
            self._search_after = (memory - self._start) * 4
            self._search()
        changed = []
        for reference, container in self._watched:
            thing = reference()
            items = 0 if thing is None else _level(thing)[0]
            if items != container.items:
                container.items = items
                changed.append(container)
        return changed

    def _search(self) -> None:
        for thing in _all_bounded_types():
            items, capacity = _level(thing)
            known = any(reference() is thing for reference, _ in self._watched)
            if known or not items or not capacity or len(self._watched) >= _MOST_WATCHED:
                continue
            item_bytes = _item_bytes(thing, items)
            if item_bytes * capacity >= _SMALLEST_CEILING:
                kind = "deque" if type(thing) is deque else "lru_cache"
                container = Container(self._journal.new_id(), kind, 0, capacity, item_bytes)
                self._watched.append((weakref.ref(thing), container))


def _all_bounded_types() -> list[Any]:
    # One call into C from end to end. Were another thread to run while the list of all objects
    # exists, it could find a tuple that it is still building shared, and fail.
    # It ends by emptying the list, which has itself in it and would otherwise outlive the call.
    things: list[Any] = []
    fill: Iterable[Any] = filter(None, map(things.extend, starmap(gc.get_objects, [()])))
    chosen = compress(things, map(_TYPE_IDS.__contains__, map(id, map(type, things))))
    empty: Iterable[Any] = filter(None, starmap(things.clear, [()]))
    return list(chain(fill, chosen, empty))


def _level(thing: Any) -> tuple[int, int | None]:
    if type(thing) is deque:
        return len(thing), thing.maxlen
    info = _LRU_CACHE.cache_info(thing)
    return info.currsize, info.maxsize


def _item_bytes(thing: Any, items: int) -> int:
    if type(thing) is deque:
        chosen = list(islice(reversed(thing), _ITEMS_SIZED))
        return _size_of(chosen) // len(chosen)
    # A cache refers to the key and the result of each entry, and then to a few things of its own.
    held = [part for part in gc.get_referents(thing) if not issubclass(type(part), _NOT_DATA)]
    count = min(items, _ITEMS_SIZED)
    return _size_of(held[: 2 * count]) // count


def _size_of(things: list[Any]) -> int:
    """Roughly, and counting once what they share."""
    seen, total, queue = set(), 0, list(things)
    for thing in islice(queue, _OBJECTS_PER_ITEM * len(things)):
        kind = type(thing)
        if id(thing) in seen or issubclass(kind, _NOT_DATA):
            continue
        seen.add(id(thing))
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            total += thing.nbytes if thing.base is None else 0
            queue.append(thing.base)
        elif datasets.is_eager(thing):
            total += thing.shape.num_elements() * thing.dtype.size
        elif kind.__module__ == "builtins":
            total += sys.getsizeof(thing)
            parts = gc.get_referents(thing)
            if len(parts) > _OBJECTS_PER_ITEM:  # a long list of numbers, say
                total += len(parts) * _size_of(parts[:1])
            else:
                queue += parts
        else:
            queue += gc.get_referents(thing)[:_OBJECTS_PER_ITEM]
    return total
