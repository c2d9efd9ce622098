"""Whether a keeper will stop growing, which lines add to it, and whether any reads it."""

from __future__ import annotations

import math
import re
from collections import deque
from typing import Any, Iterator

from tfleak.agent.heap import classes as c
from tfleak.agent.heap import limits, parts, trims, uses
from tfleak.agent.heap.keepers import Found
from tfleak.agent.python import frames
from tfleak.recording.events import Container, Frame

_MOST_FILES, _MOST_STORES = 24, 4
_KEYS_LOOKED_AT = 8


class Bounds:
    def __init__(self, classes: c.Classes, scopes: list[parts.Scope]) -> None:
        self._classes = classes
        self._scopes = [scope for scope in scopes if scope.is_users]

    def stores(self, found: Found, nearby: list[str]) -> list[Frame]:
        word = found.named.word
        lines = [
            (file, line)
            for file in self._files(found, nearby)
            for line in uses.uses_of(word, file).stores
            if _in_scope(found, file, line)
        ]
        places = (frames.describe(file, line, "") for file, line in lines)
        # Of a dict's entry, only the lines that name its key.
        key = re.search(r'\["(\w+)"\]$', found.keeper.reference.expression)
        return [place for place in places if not key or key[1] in place.source][:_MOST_STORES]

    def container(self, found: Found, nearby: list[str]) -> Container | None:
        node, keeper = found.node, found.keeper
        items = parts.length(node.thing, node.cls)
        if not items:
            return None

        def bounded(kind: str, capacity: Any) -> Container | None:
            if type(capacity) is not int or not items <= capacity + 1 < 1 << 62:
                return None
            return Container(keeper.id, kind, items, max(capacity, items), keeper.bytes // items)

        if node.cls.shape == c.CACHE:
            return bounded("lru_cache", c.LRU_CACHE.cache_info(node.thing).maxsize)
        if node.cls.base is deque and deque.maxlen.__get__(node.thing) is not None:
            return bounded("deque", deque.maxlen.__get__(node.thing))
        filled = parts.filled_slots(node.thing, node.cls)
        if filled:
            return Container(keeper.id, "slots", len(filled), items, keeper.bytes // len(filled))
        owner = node.parent
        if owner and owner.parent and owner.cls.is_librarys:  # a queue.Queue, or a cachetools cache
            sizes = (owner.cls.attribute(owner.thing, n) for n in ("maxsize", "_Cache__maxsize"))
            return bounded("queue", next((n for n in sizes if type(n) is int), None))
        known = [each for file in self._files(found, nearby) for each in self._trims(found, file)]
        for capacity, at in sorted(known, key=lambda each: each[0] or math.inf)[:1]:
            return Container(keeper.id, "trimmed", items, capacity, keeper.bytes // items, at)
        return None

    def use(self, found: Found, nearby: list[str]) -> str | None:
        """Return what the source does with it, as in `Keeper.use`."""
        files, word = self._files(found, nearby), found.named.word
        if found.node.cls.shape in (c.ARRAY, c.TENSOR) and found.keeper.items is None:
            name = found.keeper.reference
            is_variable = name.expression == word and len(files) == 1
            if is_variable and uses.is_made_afresh(word, files[0], name.owner):
                return "afresh"
        if any(_in_scope(found, f, line) for f in files for line in uses.uses_of(word, f).joins):
            return "joined"
        if self._is_cache_by_index(found, files):
            return "cache"
        everywhere = [frames.absolute(scope.file) for scope in self._scopes] + nearby
        # A notebook's later cells are not there to be read.
        is_whole = len(set(everywhere)) <= _MOST_FILES and all(
            file.lower().endswith(".py") for file in everywhere
        )
        if not (found.keeper.stores and is_whole):
            return None
        reads = ((file, line) for file in everywhere for line in uses.uses_of(word, file).reads)
        return None if any(_in_scope(found, *read) for read in reads) else "unread"

    def _is_cache_by_index(self, found: Found, files: list[str]) -> bool:
        """Return whether it remembers results under keys that a later epoch could use again."""
        node, word = found.node, found.named.word
        if node.cls.shape == c.MAPPING:
            lookups = ((file, line) for file in files for line in uses.uses_of(word, file).lookups)
            if not any(_in_scope(found, *lookup) for lookup in lookups):
                return False
        elif node.cls.shape != c.CACHE:
            return False
        members, _ = parts.members(node.thing, node.cls, _KEYS_LOOKED_AT)
        keys = [thing for way, _, thing in members if way == parts.KEY]
        return bool(keys) and all(self._is_index(key, keys[0]) for key in keys)

    def _is_index(self, key: Any, first_key: Any) -> bool:
        """Return whether a key is made of integers and strings. A float seldom comes again."""
        if type(key) is tuple and type(first_key) is tuple:
            # A cached method has the same `self` in every key.
            pairs = zip(key, first_key)
            return all(part is same or self._is_index(part, None) for part, same in pairs)
        cls = self._classes.of(key)
        if cls.module == "numpy":
            return cls.name.startswith(("int", "uint", "str", "bytes"))
        return cls.cls in (int, str, bytes) or cls.module.startswith("pathlib")

    def _trims(self, found: Found, file: str) -> Iterator[tuple[int | None, Frame]]:
        """Each with the capacity that it allows, if that can be read."""
        source = trims.source_of(found.named.word, file)
        reader = limits.Limits(
            source,
            lambda owner, name: self._look_up(found, owner, name),
            lambda thing: parts.length(thing, self._classes.of(thing)),
        )
        items = parts.length(found.node.thing, found.node.cls) or 0
        for trim in (each for each in source.trims if _in_scope(found, file, each.line)):
            try:
                capacity = reader.capacity(trim, items)
            except limits.Unreadable:
                yield None, frames.describe(file, trim.line, "")
            else:
                yield from [(capacity, frames.describe(file, trim.line, ""))] if capacity else []

    def _files(self, found: Found, nearby: list[str]) -> list[str]:
        """Those that can have the container under this name, the likeliest first."""
        if not found.named.word or found.keeper.reference.scope == "library":
            return []
        instance = found.named.instance
        owners = (instance.cls.module if instance else None, found.keeper.reference.owner)
        own = [scope.file for scope in self._scopes if scope.owner in owners]
        files = [frames.absolute(file) for file in own if file] + nearby
        return list(dict.fromkeys(files))[:_MOST_FILES]

    def _look_up(self, found: Found, owner: Any, name: str) -> Any:
        if owner is not None:
            return self._classes.of(owner).attribute(owner, name)
        if name == "self":
            return found.named.instance.thing if found.named.instance else None
        # The variables beside the container's own, then those of any function, then globals.
        beside = [
            {key: value for _, key, value in parts.named(node.thing, node.cls)}
            for node in reversed(found.node.path())
            if type(node.thing) is parts.Scope or parts.code_of(node.thing, node.cls)
        ]
        spaces = [*beside, *(scope.variables for scope in reversed(self._scopes))]
        return next((space[name] for space in spaces if name in space), None)


def _in_scope(found: Found, file: str, line: int) -> bool:
    """Another function's variable may have the same name."""
    reference, word = found.keeper.reference, found.named.word
    if reference.scope != "local" or not re.match(rf"{re.escape(word)}\b", reference.expression):
        return True
    return uses.uses_of(word, file).can_mean_local_of(reference.owner or "", line)
