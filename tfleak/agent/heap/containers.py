"""Records a keeper's built-in limit, and the raw facts with which `resolve` reads its source."""

from __future__ import annotations

from collections import deque
from types import BuiltinFunctionType, CodeType
from typing import Any, Iterator

from tfleak.agent.heap import classes, edges
from tfleak.agent.heap.classes import Class, Classes
from tfleak.agent.heap.edges import Scope
from tfleak.agent.heap.keepers import Found
from tfleak.agent.heap.tree import Node
from tfleak.agent.python import frames, value_table
from tfleak.recording.events import Container, Event
from tfleak.recording.events.kinds import ContainerKind
from tfleak.recording.events.raw import KeeperFacts, Values

_MAX_FILES = 24
_MAX_TABLES = 16  # of values, in one survey. The largest keepers get them
_MAX_MENTIONS = 2000
_MAX_DECORATORS = 5  # on one function
_LONGEST_KEY = 60
_KEYS_SAMPLED = 8
_LARGEST_CAPACITY = 1 << 62  # from here on, a limit only stands for "none"
_CODE_KINDS = (classes.FUNCTION, classes.METHOD, classes.FRAME, classes.GENERATOR)


class FactRecorder:
    """Describes the keepers of one survey. It refers to the job's objects, so do not keep it.

    `mentions_by_name` outlives it, since a module's own code is gone by the survey at exit.
    """

    def __init__(
        self, known_classes: Classes, scopes: list[Scope], mentions_by_name: dict[str, list[str]]
    ) -> None:
        self._classes = known_classes
        self._scopes = [scope for scope in scopes if scope.is_users]
        self._mentions_by_name = mentions_by_name
        self._user_code: list[CodeType] | None = None
        self._tables = 0

    def events(self, found: Found, allocating_files: list[str]) -> list[Event]:
        """Return the events that follow a Keeper, given the files on its lines' call paths."""
        node, keeper = found.node, found.keeper
        items = edges.length(node.obj, node.cls) or 0
        facts = KeeperFacts(
            keeper=keeper.id,
            name=found.name.last_name,
            files=self._files_with_name(found, allocating_files),
            all_files=self._all_files(allocating_files),
            items=items,
            item_bytes=keeper.bytes // max(items, 1),
            is_inside=keeper.inside,
            is_array=node.cls.kind in (classes.ARRAY, classes.TENSOR) and keeper.items is None,
            is_lru_cache=node.cls.kind == classes.CACHE,
            has_reusable_keys=self._has_reusable_keys(node),
        )
        if not items:
            return [facts]
        kind, filled, capacity = _built_in_limit(node, items)
        if kind is None:
            if facts.files and self._tables < _MAX_TABLES:
                self._tables += 1
                facts.values = self._values(found, facts.files)
        elif type(capacity) is int and filled <= capacity + 1 < _LARGEST_CAPACITY:
            item_bytes = keeper.bytes // filled
            return [facts, Container(keeper.id, kind, filled, max(capacity, filled), item_bytes)]
        return [facts]

    def _files_with_name(self, found: Found, allocating_files: list[str]) -> list[str]:
        """Return the files that can refer to a keeper by its name, the likeliest first."""
        reference, instance = found.keeper.reference, found.name.instance
        if not found.name.last_name or reference.scope == "library":
            return []
        owners = (instance.cls.module if instance else None, reference.owner)
        own = [scope.file for scope in self._scopes if scope.file and scope.owner in owners]
        files = list(dict.fromkeys(map(frames.absolute, own + allocating_files)))
        return [frames.refer_to(file) for file in files[:_MAX_FILES]]

    def _all_files(self, allocating_files: list[str]) -> list[str] | None:
        """Return all the user's source files, or None if they are too many or some are missing."""
        files = {frames.absolute(scope.file) for scope in self._scopes}.union(allocating_files)
        # A notebook's later cells are not there to be read.
        if len(files) > _MAX_FILES or not all(file.lower().endswith(".py") for file in files):
            return None
        return [frames.refer_to(file) for file in sorted(files)]

    def _has_reusable_keys(self, node: Node) -> bool:
        """Return whether a node is a dict or a cache with keys that a later epoch can use again."""
        if node.cls.kind not in (classes.MAPPING, classes.CACHE):
            return False
        members, _ = edges.sample_members(node.obj, node.cls, _KEYS_SAMPLED)
        keys = [obj for access, _, obj in members if access == edges.KEY]
        return bool(keys) and all(self._is_reusable(key, keys[0]) for key in keys)

    def _is_reusable(self, key: Any, first_key: Any) -> bool:
        """Return whether a key is made of integers and strings. A float seldom comes again."""
        if type(key) is tuple and type(first_key) is tuple:
            # A cached method has the same `self` in every key.
            pairs = zip(key, first_key)
            return all(part is same or self._is_reusable(part, None) for part, same in pairs)
        cls = self._classes.of(key)
        if cls.module == "numpy":
            return cls.name.startswith(("int", "uint", "str", "bytes"))
        is_plain = any(cls.cls is plain for plain in (int, str, bytes))
        return is_plain or cls.module.startswith("pathlib")

    def _values(self, found: Found, files: list[str]) -> Values:
        """Return the values that the code around a keeper could compare its length with."""
        name = found.name.last_name
        mentions = [name, *self._mentions(name, files), *self._mentions_by_name.get(name, ())]
        mentions = self._mentions_by_name[name] = list(dict.fromkeys(mentions))[:_MAX_MENTIONS]

        visible: dict[str, Any] = {}
        if found.name.instance:
            visible["self"] = found.name.instance.obj
        for namespace in self._namespaces(found.node):
            for mention in filter(namespace.__contains__, mentions):
                if mention != "self":  # another object's
                    visible.setdefault(mention, namespace[mention])
        return value_table.read_objects(visible, mentions, self._is_data)

    def _namespaces(self, node: Node) -> Iterator[dict[str, Any]]:
        """Yield the variables beside a node's own, then those of any function, then the globals."""
        for above in reversed(node.path()):
            if type(above.obj) is Scope or edges.code_of(above.obj, above.cls):
                yield {name: obj for _, name, obj in edges.fields(above.obj, above.cls)}
        for scope in reversed(self._scopes):
            yield scope.variables

    def _is_data(self, obj: Any) -> bool:
        """Return False for code, and for the parts of libraries that would only fill the table."""
        cls = self._classes.of(obj)
        if cls.kind == classes.MODULE:
            name = classes.module_globals(obj).get("__name__")
            return type(name) is str and classes.is_users_module(name)
        if cls.kind == classes.CLASS:
            return self._classes.describe(obj).is_users
        return cls.kind not in _CODE_KINDS and cls.cls is not BuiltinFunctionType

    def _mentions(self, name: str, files: list[str]) -> list[str]:
        """Return the names and keys in these files' code, first those of code that has `name`."""
        if self._user_code is None:
            self._user_code = self._find_user_code()
        near: list[str] = []
        others: set[str] = set()
        is_wanted: dict[str, bool] = {}
        for code in self._user_code:
            if code.co_filename not in is_wanted:
                is_wanted[code.co_filename] = frames.absolute(code.co_filename) in files
            if is_wanted[code.co_filename]:
                names = code.co_varnames + code.co_cellvars + code.co_freevars + code.co_names
                if name in names:
                    near += [*names, *_string_keys(code)]
                elif len(others) < _MAX_MENTIONS:
                    others.update(names, _string_keys(code))
        return near + sorted(others)

    def _find_user_code(self) -> list[CodeType]:
        """Return the code of the user's functions, methods and frames, nested code first."""
        found = [frame.f_code for frame in edges.running_frames()]
        for scope in self._scopes:
            for obj in list(scope.variables.values()):
                found += self._code_in(obj)
        found = [code for code in found if frames.is_users(code.co_filename)]
        unique: dict[int, CodeType] = {}
        for code in found:  # the list grows meanwhile
            if id(code) not in unique:
                unique[id(code)] = code
                found += [constant for constant in code.co_consts if type(constant) is CodeType]
        return list(unique.values())[::-1]

    def _code_in(self, obj: Any) -> list[CodeType]:
        """Return the code of a function, or of the methods and properties of a user's class."""
        members = [obj]
        if self._classes.of(obj).kind == classes.CLASS and self._classes.describe(obj).is_users:
            members = list(classes.class_attributes(obj).values())
        found = []
        for member in members:
            for _ in range(_MAX_DECORATORS):
                cls = self._classes.of(member)
                if cls.kind == classes.FUNCTION:
                    found.append(member.__code__)
                member = _decorated(member, cls)
                if member is None:
                    break
        return found


def _decorated(obj: Any, cls: Class) -> Any:
    """Return the function inside a decorator's result, or None if the object is no such thing."""
    if cls.cls is property:
        return obj.fget
    if cls.cls is staticmethod or cls.cls is classmethod:
        return obj.__func__
    return cls.attributes(obj).get("__wrapped__")


def _string_keys(code: CodeType) -> list[str]:
    """Return the string constants of some code that are short enough to be a dict's keys."""
    return [text for text in code.co_consts if type(text) is str and len(text) <= _LONGEST_KEY]


def _built_in_limit(node: Node, items: int) -> tuple[ContainerKind | None, int, Any]:
    """Return a container's `Container.kind`, how many items are filled in, and its capacity.

    The kind is None if only the user's own code could limit the container. A capacity that is not
    a positive integer means that there is no limit.
    """
    obj, owner = node.obj, node.parent
    if node.cls.kind == classes.CACHE:
        return "lru_cache", items, classes.LRU_CACHE.cache_info(obj).maxsize
    if node.cls.base is deque and deque.maxlen.__get__(obj) is not None:
        return "deque", items, deque.maxlen.__get__(obj)
    filled = edges.filled_slots(obj, node.cls)
    if filled:
        return "slots", len(filled), items
    if owner and owner.parent and owner.cls.is_librarys:
        for name in ("maxsize", "_Cache__maxsize"):  # of a queue.Queue, and of a cachetools cache
            capacity = owner.cls.attribute(owner.obj, name)
            if type(capacity) is int:
                return "queue", items, capacity
        return "queue", items, None
    return None, items, None
