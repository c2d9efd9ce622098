"""Finds where the user's source uses a container: where it is added to, read and concatenated.

A container is known by its last name alone, so `memory`, `self.memory` and `agent.memory["loss"]`
all count as the container called "memory".
"""

import functools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import libcst as cst

from tfleak.source import index
from tfleak.source.index import SourceFile, called_name, find_all, last_name

_ADDING_METHODS = (
    "append", "appendleft", "extend", "add", "insert", "put", "setdefault", "update",
)  # fmt: skip
_CONCATENATING_FUNCTIONS = (
    "stack", "vstack", "hstack", "concatenate", "concat", "concat_tables", "array", "asarray",
    "DataFrame", "convert_to_tensor", "constant", "from_tensor_slices",
)  # fmt: skip


@dataclass
class Uses:
    """The lines of one file that use a container, by what they do with it."""

    stores: list[int] = field(default_factory=list)
    reads: list[int] = field(default_factory=list)  # of its items, or of anything but its length
    concatenations: list[int] = field(default_factory=list)  # into one array or table
    lookups: list[int] = field(default_factory=list)  # these ask whether it has a key


@functools.lru_cache(maxsize=256)
def find_uses(file: SourceFile, name: str) -> Uses:
    """Return the lines of a file that use the container with this name."""
    uses = Uses()
    statements = statements_mentioning(file, name)
    for node in walk_all(statements):
        if adds_to(node, name):
            uses.stores.append(file.first_line(node))
        if _concatenates(node, name):
            uses.concatenations.append(file.first_line(node))
        if _looks_up_key(file, node, name):
            uses.lookups.append(file.first_line(node))
    unread_results = _unread_results(file, name)
    for node in _reads(file, statements, name):
        if node not in unread_results:
            uses.reads.append(file.first_line(node))
    return uses


def lines_storing_under(file: SourceFile, name: str, key: str) -> list[int]:
    """Return the lines that add to one entry of a container, and name that entry's key."""
    lines = []
    for node in walk_all(statements_mentioning(file, name)):
        if adds_to(node, name) and key in _keys_stored_under(node, name):
            lines.append(file.first_line(node))
    return lines


def _keys_stored_under(store: cst.CSTNode, name: str) -> set[str]:
    """Return the literal keys of the entries that a store adds to.

    That is "a" for `x["a"].append(y["b"])`, `x.setdefault("a", [])` and `x.update(a=b)`.
    """
    subscripts: list[cst.CSTNode | None] = []
    for target in _targets_of_store(store):
        while isinstance(target, cst.Subscript) and refers_to(target, name):
            subscripts.append(index.subscript_index(target))
            target = target.value
    if isinstance(store, cst.Call) and called_name(store) == "setdefault":
        subscripts += index.positional_arguments(store)[:1]
    keys = _string_literals(subscripts)
    if not keys or called_name(store) == "update":
        # The keys are in what is stored, as in `x.append({"a": b})`.
        keys |= _string_literals(element.key for element in find_all(store, cst.DictElement))
        keys |= {arg.keyword.value for arg in find_all(store, cst.Arg) if arg.keyword}
    return keys


def _targets_of_store(store: cst.CSTNode) -> list[cst.CSTNode]:
    """Return the `x[k]` of `x[k] = a`, `x[k] += a` or `x[k].append(a)`."""
    if isinstance(store, cst.Assign):
        return [target.target for target in store.targets]
    if isinstance(store, cst.AugAssign):
        return [store.target]
    assert isinstance(store, cst.Call) and isinstance(store.func, cst.Attribute)
    return [store.func.value]


def _string_literals(nodes: Iterable[cst.CSTNode | None]) -> set[str]:
    return {node.raw_value for node in nodes if isinstance(node, cst.SimpleString)}


def can_see_local(file: SourceFile, line: int, name: str, function: str) -> bool:
    """Return whether `name` on this line can be the local variable of the named function.

    It can inside that function, and inside any function that has a parameter of the same name.
    """
    for enclosing in file.nodes_at(line, cst.FunctionDef):
        if enclosing.name.value == function or name in parameter_names(enclosing):
            return True
    return False


def statements_mentioning(file: SourceFile, *names: str) -> list[cst.BaseStatement]:
    """Return the top-level statements whose text has any of these names."""
    alternatives = "|".join(map(re.escape, names))
    return list(file.statements_matching(rf"\b(?:{alternatives})\b"))


def walk_all(nodes: Iterable[cst.CSTNode]) -> Iterator[cst.CSTNode]:
    for node in nodes:
        yield from index.walk(node)


def parameter_names(function: cst.FunctionDef) -> list[str]:
    return [parameter.name.value for parameter in function.params.params]


def without_subscripts(node: cst.CSTNode) -> cst.CSTNode:
    """Return `a.b` for `a.b[i][j]`."""
    while isinstance(node, cst.Subscript):
        node = node.value
    return node


def refers_to(node: cst.CSTNode, name: str) -> bool:
    """Return whether an expression is the container, or an item or slice of it."""
    return last_name(without_subscripts(node)) == name


def mentions(node: cst.CSTNode, name: str) -> bool:
    """Return whether the container appears anywhere in an expression."""
    keywords = {argument.keyword for argument in find_all(node, cst.Arg)}
    return any(part.value == name and part not in keywords for part in find_all(node, cst.Name))


def calls_method(node: cst.CSTNode, name: str, methods: Collection[str]) -> bool:
    """Return whether a node calls one of these methods on the container or on an item of it."""
    if not (isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute)):
        return False
    return node.func.attr.value in methods and refers_to(node.func.value, name)


def adds_to(node: cst.CSTNode, name: str) -> bool:
    """Return whether a node is like `x.append(a)`, `x += a`, `x[key] = a` or `x = join(x, a)`."""
    if isinstance(node, cst.AugAssign):
        return refers_to(node.target, name)
    if not isinstance(node, cst.Assign):
        return calls_method(node, name, _ADDING_METHODS)
    targets = [target.target for target in node.targets]
    if not any(refers_to(target, name) for target in targets):
        return False
    is_by_key = any(isinstance(target, cst.Subscript) for target in targets)
    return is_by_key or mentions(node.value, name)


def _concatenates(node: cst.CSTNode, name: str) -> bool:
    if not isinstance(node, cst.Call) or called_name(node) not in _CONCATENATING_FUNCTIONS:
        return False
    arguments = index.positional_arguments(node)
    return bool(arguments) and refers_to(arguments[0], name)


def _looks_up_key(file: SourceFile, node: cst.CSTNode, name: str) -> bool:
    """Return whether a node is `key in x`, `x.get(key)`, or a `try` that starts with `x[key]`."""
    if isinstance(node, cst.Comparison):
        first = node.comparisons[0]
        return isinstance(first.operator, cst.In | cst.NotIn) and refers_to(first.comparator, name)
    if isinstance(node, cst.Try):
        items = find_all(index.flatten(node.body)[0], cst.Subscript)
        return any(refers_to(item, name) and not _is_target(file, item) for item in items)
    return calls_method(node, name, ("get",))


def _reads(file: SourceFile, scopes: Iterable[cst.CSTNode], name: str) -> list[cst.CSTNode]:
    """Return the places in these statements where the container's contents may be read."""
    return [node for node in _references(file, scopes, name) if _is_read(file, node)]


def _references(file: SourceFile, scopes: Iterable[cst.CSTNode], name: str) -> list[cst.CSTNode]:
    """Return the variables and attributes of this name in these statements."""
    found = []
    for node in walk_all(scopes):
        if last_name(node) == name and not _is_label(file, node):
            found.append(node)
    return found


def _is_read(file: SourceFile, node: cst.CSTNode) -> bool:
    """Return False if a reference is only assigned, added to, counted, or asked for `[-1]`."""
    if _is_target(file, node):
        return False
    parent = file.parent(node)
    if isinstance(parent, cst.Subscript):
        is_from_end = isinstance(index.subscript_index(parent), cst.UnaryOperation)
        return not is_from_end and _is_read(file, parent)
    if isinstance(parent, cst.Arg):
        return called_name(file.parent(parent)) != "len"
    if isinstance(parent, cst.Attribute) and parent.attr.value in _ADDING_METHODS:
        # The result of `setdefault` is an item, unless the call is a statement of its own.
        call = file.parent(parent)
        return not (isinstance(call, cst.Call) and isinstance(file.parent(call), cst.Expr))
    return True


def _is_target(file: SourceFile, node: cst.CSTNode) -> bool:
    """Return whether an expression is assigned to or deleted."""
    parent = file.parent(node)
    if isinstance(parent, cst.Element | cst.StarredElement | cst.Tuple | cst.List):
        return _is_target(file, parent)
    return isinstance(parent, cst.AsName) or getattr(parent, "target", None) is node


def _is_label(file: SourceFile, node: cst.CSTNode) -> bool:
    """Return whether a name is no expression, as in `a.name`, `f(name=1)` or `def name()`."""
    parent = file.parent(node)
    if isinstance(parent, cst.Attribute):
        return parent.attr is node
    if isinstance(parent, cst.Arg):
        return parent.keyword is node
    if isinstance(parent, cst.Param | cst.FunctionDef | cst.ClassDef):
        return parent.name is node
    return isinstance(parent, cst.ImportAlias | cst.ImportFrom | cst.NameItem)


def _unread_results(file: SourceFile, name: str) -> set[cst.CSTNode]:
    """Return the `x` of each `return x` whose callers all put it in a variable that is not read."""
    unread: set[cst.CSTNode] = set()
    for function in walk_all(statements_mentioning(file, name)):
        if isinstance(function, cst.FunctionDef):
            results = [statement.value for statement in find_all(function, cst.Return)]
            returned: set[cst.CSTNode] = {r for r in results if r and last_name(r) == name}
            if returned and not _is_result_read(file, function.name.value, returned):
                unread |= returned
    return unread


def _is_result_read(file: SourceFile, function: str, returned: set[cst.CSTNode]) -> bool:
    """Return whether a function's result may be read, other than by these `return` expressions."""
    references = _references(file, statements_mentioning(file, function), function)
    if not references:
        return True  # another file may call it
    for reference in references:
        call = file.parent(reference)
        assignment = file.parent(call) if isinstance(call, cst.Call) else None
        if not isinstance(assignment, cst.Assign):
            return True
        variable = assignment.targets[0].target
        if not isinstance(variable, cst.Name):
            return True
        caller = file.function_at(file.first_line(assignment))
        scopes = [caller] if caller else statements_mentioning(file, variable.value)
        if not returned.issuperset(_reads(file, scopes, variable.value)):
            return True
    return False


@functools.lru_cache(maxsize=256)
def is_reassigned_independently(file: SourceFile, name: str, function: str | None) -> bool:
    """Return whether a variable's new value owes nothing to its last, nor to anything that grows.

    `function` is the name of the function that has the variable.
    """
    flow = _DataFlow(file, function)
    inputs = flow.all_inputs(name)
    if not inputs or name in inputs:
        return False
    return flow.mutable.isdisjoint({name, *inputs} - flow.imported)


class _DataFlow:
    """Works out which names the variables of one function, and of its module, are computed from."""

    def __init__(self, file: SourceFile, function: str | None) -> None:
        self._file = file
        self._function = function
        self._scanned: set[cst.CSTNode] = set()
        self._inputs: dict[str, set[str]] = {}
        self.mutable: set[str] = set()  # parameters, and names that are changed in place
        self.imported: set[str] = set()
        self._scan_matching(r"\bimport\b")

    def all_inputs(self, name: str) -> set[str]:
        """Return the names that this one depends on, directly or through others."""
        found: set[str] = set()
        pending = [name]
        while pending:
            current = pending.pop()
            if current not in self.imported:
                # A mere call says nothing about a name, and `len(` would match most of the file.
                self._scan_matching(rf"\b{re.escape(current)}\b(?!\()|def\s+{re.escape(current)}\b")
            new = self._inputs.get(current, set()) - found
            found |= new
            pending += new
        return found

    def _scan_matching(self, pattern: str) -> None:
        for statement in self._file.statements_matching(pattern):
            if statement not in self._scanned:
                self._scanned.add(statement)
                self._scan(statement)

    def _scan(self, node: cst.CSTNode) -> None:
        """Note what each assignment under a node depends on, and which names may be mutated."""
        if isinstance(node, cst.FunctionDef) and node.name.value != self._function:
            self._inputs.setdefault(node.name.value, set()).update(self._free_variables(node))
            return
        if isinstance(node, cst.Assign):
            for target in node.targets:
                self._add_inputs(target.target, node.value)
        elif isinstance(node, cst.For):
            self._add_inputs(node.target, node.iter)
        elif isinstance(node, cst.ImportAlias):
            self.imported.add((node.evaluated_alias or node.evaluated_name).partition(".")[0])
        elif isinstance(node, cst.Param):
            self.mutable.add(node.name.value)
        elif isinstance(node, cst.AugAssign):
            self.mutable |= self._variables(node.target)
        elif isinstance(node, cst.Expr) and isinstance(node.value, cst.Call):
            called = node.value.func
            if isinstance(called, cst.Attribute | cst.Subscript):
                self.mutable |= self._variables(called.value)
        for child in index.children(node):
            self._scan(child)

    def _add_inputs(self, target: cst.CSTNode, value: cst.CSTNode) -> None:
        for name in self._variables(target):
            self._inputs.setdefault(name, set()).update(self._variables(value))

    def _variables(self, node: cst.CSTNode) -> set[str]:
        names = {name.value for name in find_all(node, cst.Name) if not _is_label(self._file, name)}
        return names - {"None", "True", "False"}

    def _free_variables(self, function: cst.FunctionDef) -> set[str]:
        """Return the globals and closure variables that a function mentions."""
        own = {name.value for name in find_all(function, cst.Name) if _is_target(self._file, name)}
        own |= {parameter.name.value for parameter in find_all(function, cst.Param)}
        # These are the names of `global` and `nonlocal` statements.
        own -= {declared.name.value for declared in find_all(function, cst.NameItem)}
        return self._variables(function) - own
