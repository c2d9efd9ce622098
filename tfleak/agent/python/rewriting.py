"""Compiles a function again, with one more call in it.

The function stays the same object, with its signature, source and lines, and no frame comes between
it and its caller. So `inspect`, `mock`, AutoGraph and tracebacks find what they always did.
"""

from __future__ import annotations
import __future__

import ast
import dis
import functools
from types import CodeType
from typing import Any, Sequence

from tfleak.agent.python import files

_PLACEHOLDER = "tfleak's listener"
_FUTURES = sum({getattr(__future__, name).compiler_flag for name in __future__.all_feature_names})
_NESTED = 0x10  # shared by a future that is long past, and by every inner function


_lines_of = functools.lru_cache(maxsize=1)(files.uncached_lines)


def insert_call(
    code: CodeType, owner: str, listener: Any, variables: Sequence[str], after: bool
) -> CodeType:
    """`listener.notify(self, *variables)` runs as the method begins or, if `after`, as it returns.

    `owner` is its class's name. Raises ValueError if the source is not what was compiled.
    """
    lines = _lines_of(code.co_filename)[code.co_firstlineno - 1 :]
    text = "\n" * (code.co_firstlineno - 2) + f"class {owner}:\n" + "".join(_own(code, lines))
    tree = ast.parse(text)
    function = vars(tree.body[0])["body"][0]
    call = f"{_PLACEHOLDER!r}.notify({', '.join((code.co_varnames[0], *variables))})"
    if after:
        for result in _returns(function):
            both = _parsed(f"(None, {call})[0]", result).value
            both.value.elts[0], result.value = result.value or both.value.elts[0], both
        function.body.append(_parsed(call, function.body[-1]))
    else:
        has_docstring = ast.get_docstring(function, clean=False) is not None
        first = int(has_docstring and len(function.body) > 1)
        function.body.insert(first, _parsed(call, function.body[first]))
    flags = code.co_flags & _FUTURES & ~_NESTED
    module = compile(tree, code.co_filename, "exec", flags, dont_inherit=True)
    new = _inner(_inner(module, owner), code.co_name)
    if _outline(new) != _outline(code):
        raise ValueError(f"the source of {owner}.{code.co_name} has changed")
    constants = (listener if type(c) is str and c == _PLACEHOLDER else c for c in new.co_consts)
    return _with_constants(new, tuple(constants))


def _own(code: CodeType, lines: list[str]) -> list[str]:
    """From the function's first line to its last."""
    if not lines:
        raise ValueError(f"{code.co_filename} cannot be read")
    margin = len(lines[0]) - len(lines[0].lstrip())
    last = max(line or 0 for _, line in dis.findlinestarts(code)) - code.co_firstlineno
    for at in range(last + 1, len(lines)):
        if lines[at][: margin + 1].strip(" \t\n#)") and not lines[at].lstrip().startswith("#"):
            return lines[:at]
    return lines


def _returns(node: ast.AST) -> list[ast.Return]:
    own = (n for n in ast.iter_child_nodes(node) if not isinstance(n, (ast.FunctionDef, ast.expr)))
    return [node] if isinstance(node, ast.Return) else [r for part in own for r in _returns(part)]


def _parsed(statement: str, beside: ast.AST) -> Any:
    """On a line that the function has anyway."""
    parsed = ast.parse(statement).body[0]
    for node in ast.walk(parsed):
        ast.copy_location(node, beside)
        if hasattr(node, "end_lineno"):
            vars(node).update(
                end_lineno=vars(node)["lineno"], end_col_offset=vars(node)["col_offset"]
            )
    return parsed


def _inner(code: CodeType, name: str) -> CodeType:
    return next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)


def _outline(code: CodeType) -> object:
    names = (code.co_names, code.co_varnames, code.co_cellvars)
    return [{"notify", *each} for each in names], code.co_freevars, code.co_firstlineno


def _with_constants(code: CodeType, constants: tuple[Any, ...]) -> CodeType:
    if hasattr(code, "replace"):
        return code.replace(co_consts=constants)
    fields = (  # of Python 3.7
        "argcount kwonlyargcount nlocals stacksize flags code consts names varnames filename name"
        " firstlineno lnotab freevars cellvars"
    )
    values = {name: getattr(code, f"co_{name}") for name in fields.split()}
    return CodeType(*{**values, "consts": constants}.values())
