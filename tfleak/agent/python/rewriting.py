"""Hooks a method of TensorFlow's by compiling it again with one more call in it.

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

_PLACEHOLDER = "tfleak's listener"  # a string constant that is replaced after compiling
_FUTURE_FLAGS = sum(
    {getattr(__future__, name).compiler_flag for name in __future__.all_feature_names}
)
_CO_NESTED = 0x10  # the flag of the future `nested_scopes`, which every inner function has too
# The arguments of CodeType in Python 3.7, which has no `replace`.
_CODE_FIELDS_OF_3_7 = (
    "argcount kwonlyargcount nlocals stacksize flags code consts names varnames filename name"
    " firstlineno lnotab freevars cellvars"
)

_read_lines = functools.lru_cache(maxsize=1)(files.uncached_lines)


def insert_call(
    code: CodeType, owner: str, listener: Any, variables: Sequence[str], after: bool
) -> CodeType:
    """Return a method's code with a call of `listener.notify(self, *variables)` added.

    The call runs as the method begins or, if `after`, as it returns. `owner` is the name of its
    class. Raise ValueError if the source on disk is not what was compiled.
    """
    # The class keeps `super()` and private names working, and the blank lines keep line numbers.
    header = "\n" * (code.co_firstlineno - 2) + f"class {owner}:\n"
    tree = ast.parse(header + "".join(_source_lines(code)))
    function = vars(tree.body[0])["body"][0]
    arguments = ", ".join((code.co_varnames[0], *variables))
    call = f"{_PLACEHOLDER!r}.notify({arguments})"
    if after:
        _call_at_returns(function, call)
    else:
        _call_at_start(function, call)

    flags = code.co_flags & _FUTURE_FLAGS & ~_CO_NESTED
    module = compile(tree, code.co_filename, "exec", flags, dont_inherit=True)
    new = _inner_code(_inner_code(module, owner), code.co_name)
    if _fingerprint(new) != _fingerprint(code):
        raise ValueError(f"the source of {owner}.{code.co_name} has changed")
    constants = (listener if type(c) is str and c == _PLACEHOLDER else c for c in new.co_consts)
    return _replace_constants(new, tuple(constants))


def _source_lines(code: CodeType) -> list[str]:
    """Return a function's source, from its first line to its last."""
    lines = _read_lines(code.co_filename)[code.co_firstlineno - 1 :]
    if not lines:
        raise ValueError(f"{code.co_filename} cannot be read")
    indent = len(lines[0]) - len(lines[0].lstrip())
    last_with_code = max(line or 0 for _, line in dis.findlinestarts(code)) - code.co_firstlineno
    for index in range(last_with_code + 1, len(lines)):
        is_dedented = lines[index][: indent + 1].strip(" \t\n#)")
        if is_dedented and not lines[index].lstrip().startswith("#"):
            return lines[:index]
    return lines


def _call_at_start(function: Any, call: str) -> None:
    has_docstring = ast.get_docstring(function, clean=False) is not None
    first = 1 if has_docstring and len(function.body) > 1 else 0
    function.body.insert(first, _parse_at(call, function.body[first]))


def _call_at_returns(function: Any, call: str) -> None:
    """Turn each `return value` into `return (value, call)[0]`, and add the call at the end."""
    for statement in _return_statements(function):
        subscript = _parse_at(f"(None, {call})[0]", statement).value
        if statement.value:
            subscript.value.elts[0] = statement.value
        statement.value = subscript
    function.body.append(_parse_at(call, function.body[-1]))


def _return_statements(node: ast.AST) -> list[ast.Return]:
    """Return the `return` statements under a node, except those of inner functions."""
    if isinstance(node, ast.Return):
        return [node]
    found = []
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (ast.FunctionDef, ast.expr)):
            found += _return_statements(child)
    return found


def _parse_at(statement: str, neighbour: ast.AST) -> Any:
    """Parse a statement, and place it where `neighbour` begins, so that it adds no line."""
    parsed = ast.parse(statement).body[0]
    for node in ast.walk(parsed):
        ast.copy_location(node, neighbour)
        if hasattr(node, "end_lineno"):
            position = vars(node)
            position.update(end_lineno=position["lineno"], end_col_offset=position["col_offset"])
    return parsed


def _inner_code(code: CodeType, name: str) -> CodeType:
    return next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)


def _fingerprint(code: CodeType) -> object:
    """Return a function's names and first line, which adding the call does not change."""
    groups = (code.co_names, code.co_varnames, code.co_cellvars)
    return [{"notify", *names} for names in groups], code.co_freevars, code.co_firstlineno


def _replace_constants(code: CodeType, constants: tuple[Any, ...]) -> CodeType:
    if hasattr(code, "replace"):
        return code.replace(co_consts=constants)
    values = {name: getattr(code, f"co_{name}") for name in _CODE_FIELDS_OF_3_7.split()}
    values["consts"] = constants
    return CodeType(*values.values())
