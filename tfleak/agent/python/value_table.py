"""Records the values that a frame's variables lead to, for `tfleak.source.evaluate` to use.

The table follows only the names and keys that the code mentions, and those of the user's functions
that it meets on the way. Objects are read through their built-in types, so none of the job's code
runs. Call this only while the job's other threads are paused.
"""

from __future__ import annotations

import collections
import ctypes
import itertools
import math
import sys
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, Callable, Container, Iterable, Iterator

from tfleak.agent.python import bytecode, frames, variables
from tfleak.recording.events import raw
from tfleak.recording.events.kinds import ValueKind
from tfleak.recording.events.raw import ChangedValue, Entry, Value, Values

_MAX_ENTRIES = 1500
# The job stands still while its code is read. Each of these is about a thousand lines of it.
_MAX_MENTIONS, _MAX_BYTECODE = 5000, 60_000
_MAX_WATCHED = 200  # entries that each sample reads again
_LONGEST_KEY = 60
_MAX_KEYS_SCANNED = 200  # in a larger dict, each mention is looked up instead
_LONGEST_SCANNED, _MAX_INTEGERS = 2000, 16  # for `Entry.smallest_integers`
_LARGEST_NUMBER = 1e29
MISSING = object()

_CONTAINERS: tuple[tuple[Any, ValueKind], ...] = (
    (list, "list"), (tuple, "tuple"), (dict, "dict"), (set, "set"), (frozenset, "set"),
    (collections.deque, "deque"),
)  # fmt: skip
_PLAIN_KINDS = ("missing", "none", "bool", "int", "float", "str", "range", "clock", "array")
_CODE_KINDS = ("function", "class", "module")
_CLOCKS = ("time", "monotonic", "perf_counter")
# The built-in wrappers of a function, and the attributes that they have it and its instance in.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"), staticmethod: ("__func__",), classmethod: ("__func__",),
    property: ("fget",),
}  # fmt: skip

# These read a class past its metaclass, and an instance's dict past its `__getattribute__`.
_class_name = vars(type)["__name__"].__get__
_class_bases = vars(type)["__mro__"].__get__
_class_dict = vars(type)["__dict__"].__get__
_class_module = vars(type)["__module__"].__get__
_dict_offset = vars(type)["__dictoffset__"].__get__
_generic_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def mentions_in(code: CodeType, start: int = 0, stop: int | None = None) -> list[str | int]:
    """Return the names and the constant keys that a range of bytecode mentions, in order.

    Those of the functions and comprehensions that it defines are included.
    """
    return list(dict.fromkeys(itertools.islice(_mentions(code, start, stop), _MAX_MENTIONS)))


def _mentions(code: CodeType, start: int = 0, stop: int | None = None) -> Iterator[str | int]:
    """Yield the names and constant keys in a range of bytecode, with repeats."""
    if stop is None or stop > start + _MAX_BYTECODE:
        stop = start + _MAX_BYTECODE
    opnames = (*bytecode.NAME_OPNAMES, "LOAD_CONST", "LOAD_SMALL_INT")
    for instruction in bytecode.find(code, opnames, start, stop):
        if instruction.opname == "LOAD_SMALL_INT":  # Python 3.14
            yield instruction.argument
        elif instruction.opname == "LOAD_CONST":
            constant = code.co_consts[instruction.argument]
            if type(constant) is CodeType:
                yield from _mentions(constant)
            elif type(constant) is tuple:  # as in `for split in ("train", "test"): sizes[split]`
                yield from filter(_is_short_string, constant[: raw.MAX_ITEMS])
            elif type(constant) is int or _is_short_string(constant):
                yield constant
        else:
            yield bytecode.name_of(code, instruction)


def _is_short_string(constant: Any) -> bool:
    return type(constant) is str and len(constant) <= _LONGEST_KEY


def read(
    frame: FrameType, mentions: Iterable[str | int], repeated: tuple[int, int] = (0, 0)
) -> Values:
    """Return a table of a function's own variables, and of the globals among `mentions`.

    `repeated` has the offsets of the code that will run between later readings of the table.
    """
    mentions = list(mentions)
    code = frame.f_code
    own = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    rebound = bytecode.assigned_variables(code, *repeated)
    builder = _Builder(mentions, rebound=rebound)
    for variable, assigned in bytecode.assigned_attributes(code, *repeated):
        builder.expect_attribute(_class_name(type(frame_variable(frame, variable))), assigned)
    for name in dict.fromkeys((*own, *mentions)):
        if type(name) is str:
            found = frame_variable(frame, name)
            # A variable that has no value yet is recorded too, so that a later sample can have it.
            may_be_assigned = name in own or (
                not variables.is_function(frame) and _may_become_global(name)
            )
            if found is not MISSING or may_be_assigned:
                builder.add(raw.ROOT, "variable", name, found)
    return builder.finish()


def read_objects(
    objects: dict[str, Any],
    mentions: Iterable[str | int],
    is_wanted: Callable[[Any], bool] | None = None,
) -> Values:
    """Return a table whose variables are these objects, without any that `is_wanted` rejects."""
    builder = _Builder(mentions, is_wanted)
    for name, found in objects.items():
        builder.add(raw.ROOT, "variable", name, found)
    return builder.finish()


def object_at(frame: FrameType, table: Values, position: int) -> Any:
    """Return the object that an entry of a frame's table leads to now. Do not keep it."""
    entry = table.entries[position]
    if entry.parent == raw.ROOT:
        return frame_variable(frame, entry.name)
    return _follow(object_at(frame, table, entry.parent), entry.access, entry.name)


def _may_become_global(name: str) -> bool:
    """Return whether a name could become a global, as it is valid and is no built-in."""
    return name.isidentifier() and name not in vars(sys.modules["builtins"])


class _Builder:
    """Adds entries breadth first, until no mentioned name leads to a new one.

    An object's children are recorded once, under its first entry. But a `rebound` variable will
    lead to other objects later, as in `for data in (train, test)`, so it shares no data's entries.
    """

    def __init__(
        self,
        mentions: Iterable[str | int],
        is_wanted: Callable[[Any], bool] | None = None,
        rebound: Container[str] = (),
    ) -> None:
        self._is_wanted = is_wanted
        self._rebound = rebound
        self._mentions: dict[str | int, int] = {}  # each with its number, in the order of mention
        self._mention([*mentions, "__call__"])  # a call of an object does not mention that
        self._entries: list[Entry] = []
        self._is_complete = True
        self._rebound_roots: list[str | None] = []  # the one that each entry is under, if any
        self._first_entries: dict[tuple[str | None, int], int] = {}  # by that, and the object's id
        self._parents: list[tuple[int, Any]] = []  # the entries that may have children
        self._mentions_tried: dict[int, int] = {}  # how many, for each of those entries
        self._class_names: dict[int, set[str | int]] = {}  # by the id of the class
        self._expected: dict[str, dict[str, None]] = {}  # attributes, by the name of their class

    def add(self, parent: int, access: str, name: str, found: Any) -> None:
        """Add an entry for an object, and queue it to be expanded unless it has been met before."""
        if self._is_wanted and not self._is_wanted(found):
            return
        if len(self._entries) >= _MAX_ENTRIES:
            self._is_complete = False
            return
        entry = Entry(parent, access, name, describe(found))
        rebound_root = self._rebound_root_of(entry)
        if entry.value.kind not in _PLAIN_KINDS:
            entry.same_as = self._first_entries.get((rebound_root, id(found)))
            if entry.same_as is None:
                self._first_entries[rebound_root, id(found)] = len(self._entries)
                self._parents.append((len(self._entries), found))
                entry.smallest_integers = _smallest_integers(found)
        self._entries.append(entry)
        self._rebound_roots.append(rebound_root)

    def expect_attribute(self, class_name: str, name: str) -> None:
        """Give the class's instances an entry for an attribute that the code has yet to assign."""
        self._expected.setdefault(class_name, {})[name] = None

    def finish(self) -> Values:
        # A function that is met late adds mentions, which the earlier objects may also have.
        tried = -1
        while tried < len(self._mentions) and self._is_complete:
            tried = len(self._mentions)
            for position, owner in self._parents:  # the list grows meanwhile
                if self._is_complete:
                    self._expand(position, owner)
        for position, owner in self._parents:
            if self._entries[position].value.kind == "object":
                self._add_expected_attributes(position, owner)
        return Values(self._entries, self._is_complete)

    def _rebound_root_of(self, entry: Entry) -> str | None:
        if entry.value.kind in _CODE_KINDS:
            return None
        if entry.parent != raw.ROOT:
            return self._rebound_roots[entry.parent]
        return entry.name if entry.name in self._rebound else None

    def _mention(self, mentions: Iterable[str | int]) -> None:
        for mention in mentions:
            self._mentions.setdefault(mention, len(self._mentions))

    def _expand(self, position: int, owner: Any) -> None:
        value = self._entries[position].value
        if position not in self._mentions_tried:
            for access, name in self._fixed_accesses(owner, value):
                self._add_if_present(position, owner, access, name)
        tried = self._mentions_tried.get(position, 0)
        self._mentions_tried[position] = len(self._mentions)
        if value.kind == "dict":
            for key in self._mentioned_since(tried, self._keys_of(owner)):
                access = "key" if type(key) is str else "index"
                self._add_if_present(position, owner, access, str(key))
        for attribute_name in self._mentioned_since(tried, self._attribute_names(owner, value)):
            if type(attribute_name) is str:
                self._add_if_present(position, owner, "attribute", attribute_name)

    def _mentioned_since(self, tried: int, names: set[str | int]) -> list[str | int]:
        """Return those of these names that are not among the first `tried` mentions, in order."""
        mentioned = filter(self._mentions.__contains__, names)
        new = [name for name in mentioned if self._mentions[name] >= tried]
        return sorted(new, key=self._mentions.__getitem__)

    def _keys_of(self, mapping: dict[Any, Any]) -> set[str | int]:
        """Return a dict's string and integer keys. For a large one, return only those mentioned.

        To look up a mention would call the `__eq__` of any key of the job's with the same hash.
        """
        first = itertools.islice(dict.keys(mapping), _MAX_KEYS_SCANNED)
        plain = {key for key in first if type(key) is str or type(key) is int}
        if len(plain) < _MAX_KEYS_SCANNED:
            return plain
        return {mention for mention in self._mentions if dict.__contains__(mapping, mention)}

    def _attribute_names(self, owner: Any, value: Value) -> set[str | int]:
        if value.kind == "function" or value.package is None or _wrapper_attributes(owner):
            return set()
        if value.kind == "class":
            return self._names_in_class(owner)
        own = self._keys_of(_instance_dict(owner))
        if value.kind == "module":
            return own
        # The class has the names of the instance's slots.
        return own | self._names_in_class(type(owner)) | self._keys_of(_absl_flags(owner))

    def _names_in_class(self, cls: type) -> set[str | int]:
        if id(cls) not in self._class_names:
            names = self._class_names[id(cls)] = set()
            for base in _class_bases(cls) or ():
                names.update(_class_dict(base))
        return self._class_names[id(cls)]

    def _add_expected_attributes(self, position: int, instance: Any) -> None:
        names: dict[str, None] = {}
        for base in _class_bases(type(instance)) or ():
            names.update(self._expected.get(_class_name(base), {}))
        for name in names:
            if attribute(instance, name) is MISSING and not _has_default_in_class(instance, name):
                self.add(position, "attribute", name, MISSING)

    def _expect_attributes_of_method(self, function: FunctionType) -> None:
        *outer_names, _ = function.__qualname__.split(".")
        if outer_names:
            pairs = bytecode.assigned_attributes(function.__code__, 0, _MAX_BYTECODE)
            for variable, name in pairs:
                if variable == "self":
                    self.expect_attribute(outer_names[-1], name)

    def _add_if_present(self, position: int, owner: Any, access: str, name: str) -> None:
        found = _follow(owner, access, name)
        # `self.done += 1` gives an instance its own attribute in place of its class's default.
        may_appear = access == "attribute" and _has_default_in_class(owner, name)
        if found is not MISSING or may_appear:
            self.add(position, access, name, found)

    def _fixed_accesses(self, owner: Any, value: Value) -> list[tuple[str, str]]:
        """Return the accesses of an object that are recorded whatever the code mentions."""
        if value.file is not None:
            mentions = mentions_in(owner.__code__)
            self._mention(mentions)
            self._expect_attributes_of_method(owner)
            names = [name for name in mentions if type(name) is str]
            names += [*owner.__code__.co_freevars, *_defaults(owner)]
            return [("variable", name) for name in dict.fromkeys(names)]
        if _wrapper_attributes(owner):
            return [("attribute", name) for name in _wrapper_attributes(owner)]
        accesses = []
        if value.kind not in _CODE_KINDS and value.package is not None:
            accesses.append(("class", ""))
        if value.kind in ("list", "tuple") and (value.length or 0) <= raw.MAX_ITEMS:
            accesses += [("index", str(position)) for position in range(value.length or 0)]
        return accesses


class ChangeReader:
    """Reads a table's numbers and lengths again. It refers to none of the job's objects."""

    def __init__(self, table: Values, preferred: Iterable[str | int] = ()) -> None:
        """If there are too many to read, those with `preferred` names go before similar ones."""
        entries, names = table.entries, set(preferred)
        watched = [position for position in range(len(entries)) if _may_change(entries, position)]
        watched.sort(key=lambda position: entries[position].name not in names)
        watched.sort(key=lambda position: _watch_priority(entries[position]))
        needed = set()
        for position in watched[:_MAX_WATCHED]:
            while position != raw.ROOT and position not in needed:
                needed.add(position)
                position = entries[position].parent
        self._watched = set(watched[:_MAX_WATCHED])
        self._entries = [(position, entries[position]) for position in sorted(needed)]

    def changes(self, frame: FrameType) -> list[ChangedValue]:
        """Return the entries that differ from the table, in a frame that runs the same code."""
        changes = []
        objects: dict[int, Any] = {}
        for position, entry in self._entries:
            if entry.parent == raw.ROOT:
                found = frame_variable(frame, entry.name)
            else:
                found = _follow(objects[entry.parent], entry.access, entry.name)
            objects[position] = found
            if position in self._watched and not _is_plainly_unchanged(found, entry.value):
                value = describe(found)
                if value != entry.value:
                    changes.append(ChangedValue(position, value))
        return changes


def _may_change(entries: list[Entry], position: int) -> bool:
    """Return whether an entry is worth reading again at each sample."""
    entry = entries[position]
    if entry.value.kind in _CODE_KINDS or entry.value.kind == "object":
        return False
    if entry.value.kind == "str":
        return entry.parent == raw.ROOT  # it may be a loop's variable, and the key of a dict
    if entry.parent == raw.ROOT or entry.value.kind == "clock":
        return True
    return entries[entry.parent].value.package not in ("tensorflow", "numpy", "builtins")


def _watch_priority(entry: Entry) -> int:
    """Rank an entry by how likely it is to measure a loop's progress. The lowest comes first."""
    kind = entry.value.kind
    if kind == "clock":
        return 0
    if entry.access == "index":  # an item of a short list is mostly data
        return 3
    if kind == "missing":
        # At module level, every attribute name that the code mentions is a missing variable.
        return 4 if entry.parent == raw.ROOT else 1
    return 1 if kind == "int" else 2


def _is_plainly_unchanged(found: Any, value: Value) -> bool:
    """Answer quickly for the commonest cases, which saves making a Value."""
    if type(found) is int:
        return value.kind == "int" and found == value.number
    return found is MISSING and value.kind == "missing"


def frame_variable(frame: FrameType, name: str) -> Any:
    """Return a function's variable, or else the global of that name, or else MISSING."""
    code = frame.f_code
    is_own = name in code.co_varnames or name in code.co_cellvars or name in code.co_freevars
    if is_own and variables.is_function(frame):
        return variables.read(frame, name, MISSING)
    return dict.get(frame.f_globals, name, MISSING)


def _follow(owner: Any, access: str, name: str) -> Any:
    """Return what one access of an object gives, or MISSING."""
    if owner is MISSING:
        return MISSING
    if access == "attribute":
        return attribute(owner, name)
    if access == "class":
        return type(owner)
    if access == "variable":
        return _function_variable(owner, name)
    key = name if access == "key" else int(name)
    if issubclass(type(owner), dict):
        return dict.get(owner, key, MISSING)
    base: Any
    for base in (list, tuple):
        if issubclass(type(owner), base) and type(key) is int and key < base.__len__(owner):
            return base.__getitem__(owner, key)
    return MISSING


def attribute(owner: Any, name: str) -> Any:
    """Return an attribute of a class, or one that an instance has in its own dict or slots."""
    if issubclass(type(owner), type):
        return _class_attribute(owner, name)
    if name in _wrapper_attributes(owner):
        return getattr(owner, name)
    found = dict.get(_instance_dict(owner), name, MISSING)
    if found is not MISSING:
        return found
    flag = _absl_flags(owner).get(name)
    if flag is not None:
        return attribute(flag, "_value")
    slot = _class_attribute(type(owner), name)
    if type(slot) is MemberDescriptorType or _class_name(type(slot)) == "_tuplegetter":
        try:
            return slot.__get__(owner)
        except (AttributeError, TypeError):
            return MISSING
    return MISSING


def setting(owner: Any, name: str) -> Any:
    """Return an attribute or a dict's item, as a class of settings may have either, or MISSING."""
    if owner is MISSING:
        return MISSING
    found = attribute(owner, name)
    if found is not MISSING:
        return found
    if _class_name(type(owner)) == "ConfigDict":  # of ml_collections
        owner = attribute(owner, "_fields")
    if not issubclass(type(owner), dict):
        return MISSING
    # A lookup could call the `__eq__` of one of the job's keys.
    for key, item in list(itertools.islice(dict.items(owner), _MAX_KEYS_SCANNED)):
        if type(key) is str and key == name:
            return item
    return MISSING


def _wrapper_attributes(owner: Any) -> tuple[str, ...]:
    cls = type(owner)
    if type(cls) is not type:  # a lookup would run its metaclass's `__hash__`
        return ()
    return _WRAPPERS.get(cls, ())


def _class_attribute(cls: type, name: str) -> Any:
    for base in _class_bases(cls) or ():  # None for a C type that was never made ready
        if name in _class_dict(base):
            return _class_dict(base)[name]
    return MISSING


def _has_default_in_class(instance: Any, name: str) -> bool:
    default = _class_attribute(type(instance), name)
    return default is None or type(default) is int or type(default) is float


def _instance_dict(owner: Any) -> dict[str, Any]:
    if not _dict_offset(type(owner)):
        return {}
    found = _generic_dict(id(owner), None)
    return found if type(found) is dict else {}


def _absl_flags(owner: Any) -> dict[str, Any]:
    """Return the Flag objects behind absl's FLAGS, whose `__getattr__` gives their values."""
    if _class_name(type(owner)) != "FlagValues":
        return {}
    flags = _instance_dict(owner).get("__flags")
    return flags if type(flags) is dict else {}


def _function_variable(function: Any, name: str) -> Any:
    """Return what a name means in a function: a default, a closure variable or a global."""
    if type(function) is not FunctionType:
        return MISSING
    code = function.__code__
    if name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        return _defaults(function).get(name, MISSING)
    free = code.co_freevars
    if name not in free or function.__closure__ is None:
        return dict.get(function.__globals__, name, MISSING)
    try:
        return function.__closure__[free.index(name)].cell_contents
    except ValueError:  # the cell is empty
        return MISSING


def _defaults(function: FunctionType) -> dict[str, Any]:
    """Map each of a function's parameters that has a default to that default."""
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ())))
    defaults.update(function.__kwdefaults__ or {})
    return defaults


def _smallest_integers(found: Any) -> list[int] | None:
    """Return the smallest members of a container of integers whose items are not recorded."""
    cls = type(found)
    if cls is list or cls is tuple:
        if len(found) <= raw.MAX_ITEMS:
            return None
    elif cls is not set and cls is not frozenset and cls is not dict:
        return None
    if len(found) > _LONGEST_SCANNED or not all(type(member) is int for member in found):
        return None
    return sorted(found)[:_MAX_INTEGERS] or None


def describe(found: Any) -> Value:
    """Return what an object is. `isinstance` is avoided, since a proxy answers it with code."""
    cls = type(found)
    if found is MISSING:
        return Value("missing")
    if found is None:
        return Value("none")
    if cls is bool:
        return Value("bool", int(found))
    if cls is int or cls is float:
        return _describe_number(found)
    if cls is str:
        return Value("str", length=len(found), digest=raw.digest(found))
    if cls is range:
        return _describe_range(found)
    if cls is FunctionType or cls is BuiltinFunctionType:
        return _describe_function(found)
    if issubclass(cls, type):
        bases = [_class_name(base) for base in _class_bases(found) or ()]
        return Value("class", package=_package_of(found), name=_class_name(found), bases=bases)
    if issubclass(cls, ModuleType):
        name = _instance_dict(found).get("__name__")
        name = name if type(name) is str else ""
        return Value("module", package=name.partition(".")[0], name=name)
    for base, kind in _CONTAINERS:
        if cls is base:
            return Value(kind, length=len(found))
        if issubclass(cls, base):
            size = base.__len__(found)
            return Value(kind, length=size, package=_package_of(cls), name=_class_name(cls))
    return _describe_instance(found)


def _describe_number(number: float) -> Value:
    is_plain = abs(number) < _LARGEST_NUMBER and not math.isnan(number)
    return Value("int" if type(number) is int else "float", number if is_plain else None)


def _describe_range(numbers: range) -> Value:
    size = max(-((numbers.start - numbers.stop) // numbers.step), 0)
    return Value("range", length=size, bounds=[numbers.start, numbers.stop, numbers.step])


def _describe_function(function: Any) -> Value:
    module = function.__module__ if type(function.__module__) is str else ""
    if type(function) is BuiltinFunctionType:
        if module == "time" and function.__name__ in _CLOCKS:
            return Value("clock", function())
        return Value("function", package=module.partition(".")[0], name=function.__name__)
    value = Value("function", package=module.partition(".")[0], name=function.__qualname__)
    code = function.__code__
    if frames.is_users(code.co_filename):
        value.file, value.line = frames.refer_to(code.co_filename), code.co_firstlineno
    return value


def _describe_instance(instance: Any) -> Value:
    """Describe any other object. Only NumPy's, pandas' and TensorFlow's own code is called."""
    package, name = _package_of(type(instance)), _class_name(type(instance))
    shape = None
    if package == "numpy" and name.startswith(("int", "uint", "float", "bool")):
        number = instance.item()
        if type(number) in (bool, int, float):
            return describe(number)
    elif package == "numpy" and name in ("ndarray", "memmap", "matrix", "recarray"):
        shape = instance.shape
    elif package == "pandas" and name in ("DataFrame", "Series"):
        shape = getattr(instance, "shape", None)
    elif package.startswith("tensorflow") and name == "EagerTensor":
        shape = instance._shape_tuple()
    if type(shape) is not tuple:
        return Value("object", package=package, name=name)
    size = shape[0] if shape else None
    return Value("array", length=size, shape=list(shape), package=package, name=name)


def _package_of(cls: type) -> str:
    try:
        module = _class_module(cls)
    except AttributeError:
        return ""
    return module.partition(".")[0] if type(module) is str else ""
