"""What the user's source does with a container: where it adds to it, and whether it reads it."""

from __future__ import annotations

import ast
import functools
from typing import Iterator, NamedTuple

from tfleak.agent.python import files, source
from tfleak.agent.python.values import called_name, index_of, last_name

ADDING = ("append", "appendleft", "extend", "add", "insert", "put", "setdefault", "update")
_JOINING = (
    "stack", "vstack", "hstack", "concatenate", "concat", "concat_tables", "array", "asarray",
    "DataFrame", "convert_to_tensor", "constant", "from_tensor_slices",
)  # fmt: skip


class Uses(NamedTuple):
    functions: list[tuple[int, int, str, bool]]  # lines, name, and whether the word is a parameter
    stores: list[int]  # lines
    reads: list[int]  # of its items, or of the whole for anything but its length
    joins: list[int]  # that make one array or table of it
    lookups: list[int]  # that ask whether it has a key

    def can_mean_local_of(self, function: str, line: int) -> bool:
        return any(
            first <= line <= last and (name == function or is_given)
            for first, last, name, is_given in self.functions
        )


def mentioning(word: str, filename: str) -> ast.Module:
    """The file's syntax, or none if it does not have the word."""
    mentioned = any(word in line for line in files.source_lines(filename))
    return source.parse(filename) if mentioned else ast.parse("")


@functools.lru_cache(maxsize=64)
def uses_of(word: str, filename: str) -> Uses:
    uses = Uses([], [], [], [], [])
    tree = mentioning(word, filename)
    idle = set(_handed_on_in_vain(word, tree))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            is_given = any(argument.arg == word for argument in node.args.args)
            uses.functions.append((node.lineno, source.last_line(node), node.name, is_given))
        if isinstance(node, (ast.Call, ast.Assign, ast.AugAssign)) and adds(node, word):
            uses.stores.append(node.lineno)
        if isinstance(node, ast.Call) and node.args and is_part(node.args[0], word):
            uses.joins.extend([node.lineno] if called_name(node) in _JOINING else [])
        if _asks_for_a_key(node, word):
            uses.lookups.append(vars(node)["lineno"])
    uses.reads.extend(vars(node)["lineno"] for node in _reads(word, tree) if node not in idle)
    return uses


def _asks_for_a_key(node: ast.AST, word: str) -> bool:
    """Return whether this is `key in word`, `word.get(key)`, or `word[key]` guarded by a `try`."""
    if isinstance(node, ast.Compare):
        return isinstance(node.ops[0], (ast.In, ast.NotIn)) and is_part(node.comparators[0], word)
    if isinstance(node, ast.Try):
        items = (part for part in ast.walk(node.body[0]) if isinstance(part, ast.Subscript))
        return any(isinstance(item.ctx, ast.Load) and is_part(item, word) for item in items)
    return calls(node, word, ("get",))


@functools.lru_cache(maxsize=64)
def is_made_afresh(word: str, filename: str, function: str | None) -> bool:
    """Whether a variable's new value owes nothing to its last one, nor to anything that grows."""
    sources: dict[str, set[str]] = {}
    changing: set[str] = set()
    modules: set[str] = set()
    nodes: list[ast.AST] = [mentioning(word, filename)]
    for node in nodes:
        if isinstance(node, ast.FunctionDef) and node.name != function:
            sources.setdefault(node.name, set()).update(_names_in(node) - _own_names(node))
            continue
        nodes += ast.iter_child_nodes(node)
        if isinstance(node, (ast.Assign, ast.For)):
            given = node.value if isinstance(node, ast.Assign) else node.iter
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name in _names_in(target):
                    sources.setdefault(name, set()).update(_names_in(given))
        elif isinstance(node, ast.alias):
            modules.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, (ast.arg, ast.AugAssign)):
            changing |= {node.arg} if isinstance(node, ast.arg) else _names_in(node.target)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            changing |= _names_in(getattr(node.value.func, "value", ast.Pass()))
    reached = set(sources.get(word, ()))
    for _ in sources:
        reached = reached.union(*(sources.get(name, ()) for name in reached))
    return bool(reached) and word not in reached and not {word, *reached} & (changing - modules)


def _own_names(function: ast.FunctionDef) -> set[str]:
    nodes = list(ast.walk(function))
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    shared = {name for n in nodes if isinstance(n, (ast.Global, ast.Nonlocal)) for name in n.names}
    return (stored | {n.arg for n in nodes if isinstance(n, ast.arg)}) - shared


def _names_in(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _reads(word: str, tree: ast.AST) -> Iterator[ast.AST]:
    idle: set[ast.AST] = set()  # a node is met before its parts
    for node in ast.walk(tree):
        idle.update(map(whole_of, _not_read_by(node)))
        is_named = isinstance(node, (ast.Name, ast.Attribute)) and last_name(node) == word
        if is_named and isinstance(vars(node)["ctx"], ast.Load) and node not in idle:
            yield node


def _handed_on_in_vain(word: str, tree: ast.AST) -> Iterator[ast.AST]:
    """The `word` of `return word`, where each caller puts it in a variable that is not read."""
    nodes = list(ast.walk(tree))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    for function in functions:
        results = (node.value for node in ast.walk(function) if isinstance(node, ast.Return))
        returned = [result for result in results if result and last_name(result) == word]
        if not returned:
            continue
        mentions = sum(last_name(node) == function.name for node in nodes)
        takers = [
            (getattr(node.targets[0], "id", ""), scope)
            for scope in (tree, *functions)
            for node in source.own_statements(scope)
            if isinstance(node, ast.Assign) and called_name(node.value) == function.name
        ]
        is_read = any(not name or set(_reads(name, at)) - set(returned) for name, at in takers)
        if takers and len(takers) == mentions and not is_read:
            yield from returned


def whole_of(node: ast.AST) -> ast.AST:
    while isinstance(node, ast.Subscript):
        node = node.value
    return node


def is_part(node: ast.AST, word: str) -> bool:
    """Whether this is the container, or a part of it."""
    return last_name(whole_of(node)) == word


def calls(node: ast.AST, word: str, methods: tuple[str, ...]) -> bool:
    called = node.func if isinstance(node, ast.Call) else None
    is_method = isinstance(called, ast.Attribute) and called.attr in methods
    return is_method and is_part(vars(called)["value"], word)


def adds(node: ast.AST, word: str) -> bool:
    if isinstance(node, ast.AugAssign):
        return is_part(node.target, word)
    if not isinstance(node, ast.Assign) or not any(is_part(each, word) for each in node.targets):
        return calls(node, word, ADDING)
    by_key = any(isinstance(each, ast.Subscript) for each in node.targets)
    return by_key or any(is_part(part, word) for part in ast.walk(node.value))


def _not_read_by(node: ast.AST) -> list[ast.AST]:
    """What it only adds to, counts, or takes the newest item of."""
    if isinstance(node, ast.Expr) and called_name(node.value) in ADDING:
        return [getattr(vars(node.value)["func"], "value", node)]
    if called_name(node) == "len":
        return list(vars(node)["args"])
    if isinstance(node, ast.Subscript):
        is_newest = isinstance(index_of(node), ast.UnaryOp)
        return [node] if is_newest or not isinstance(node.ctx, ast.Load) else []
    return []
