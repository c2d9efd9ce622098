"""What the user's source does with a container: where it adds to it, and whether it reads it."""

from __future__ import annotations

import ast
import functools
import linecache
from typing import Any, NamedTuple

from tfleak.agent import source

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

    def can_mean_local_of(self, function: str, line: int) -> bool:
        return any(
            first <= line <= last and (name == function or is_given)
            for first, last, name, is_given in self.functions
        )


def mentioning(word: str, filename: str) -> ast.Module:
    """The file's syntax, or none if it does not have the word."""
    mentioned = any(word in line for line in linecache.getlines(filename))
    return source.parse(filename) if mentioned else ast.parse("")


@functools.lru_cache(maxsize=64)
def uses_of(word: str, filename: str) -> Uses:
    uses = Uses([], [], [], [])
    idle: set[ast.AST] = set()  # a node is met before its parts
    for node in ast.walk(mentioning(word, filename)):
        if isinstance(node, ast.FunctionDef):
            is_given = any(argument.arg == word for argument in node.args.args)
            uses.functions.append((node.lineno, source.last_line(node), node.name, is_given))
        if isinstance(node, (ast.Call, ast.Assign, ast.AugAssign)) and adds(node, word):
            uses.stores.append(node.lineno)
        if isinstance(node, ast.Call) and node.args and is_part(node.args[0], word):
            uses.joins.extend([node.lineno] if called_name(node) in _JOINING else [])
        idle.update(map(whole_of, _not_read_by(node)))
        is_named = isinstance(node, (ast.Name, ast.Attribute)) and last_name(node) == word
        if is_named and isinstance(vars(node)["ctx"], ast.Load) and node not in idle:
            uses.reads.append(vars(node)["lineno"])
    return uses


def last_name(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def called_name(node: ast.AST) -> str | None:
    return last_name(node.func) if isinstance(node, ast.Call) else None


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


def index_of(subscript: ast.Subscript) -> Any:
    """Before Python 3.9, an index is wrapped."""
    index: Any = subscript.slice
    return index.value if type(index).__name__ == "Index" else index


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
