"""Tells the statements that may take much memory from those that only print, log or count.

A call that is not known to be cheap is taken to be costly.
"""

from __future__ import annotations

import ast
import builtins
import re
from types import FrameType

from tfleak.agent.ahead.statements import Statement
from tfleak.agent.python import values
from tfleak.agent.python.plans import KERAS_RUNS
from tfleak.agent.python.values import called_name, last_name

_LOGGING = re.compile(
    r"p?print(_\w+)?|log(_(metric|param|scalar|step|loss|message|text|dict)s?)?|echo|report"
    r"|debug|info|warn|warning|error|exception|critical"
    r"|write|writelines|writerows?|scalar|histogram|text|add_(scalars?|summary|text)|set_\w+"
)
_CHEAP = re.compile(
    # Numbers and metrics
    r"(reduce_|nan)?(mean|sum|min|max|std|any|all)|average|median|percentile|norm|sqrt|exp|cos|pow"
    r"|ceil|floor|round|abs|arg(min|max)|is_?(nan|inf|finite|close)|numpy|item|result|update_state"
    r"|reset(_states?)?|assign(_add|_sub)?|get_value|seed"
    # Text, containers and files
    r"|join|split|[lr]?strip|[lr]just|center|replace|lower|upper|title|(starts|ends)with|dumps"
    r"|get|items|keys|values|update|clear|pop(left)?|remove|append|add|extend|setdefault"
    r"|flush|close|exists|is(file|dir)|makedirs|mkdir|Path|touch|unlink|rename|write_text"
    # Plots of the results
    r"|plot|scatter|imshow|subplots?|figure|legend|grid|show|savefig|summary|DataFrame|to_csv"
    # Time, the process, and its surroundings
    r"|time|monotonic|perf_counter|default_timer|sleep|(utc)?now|strftime|isoformat|timedelta"
    r"|total_seconds|collect|clear_session|getpid|getenv|getrusage|Process|(get_)?memory_info"
    r"|virtual_memory|getLogger|as_default|refresh|t?qdm|trange|count|exit|_exit|shutdown|finish"
)
_CHEAP_MODULES = ("json", "logging", "math", "os", "path", "plt", "summary", "sys")
_COSTLY_BUILTINS = ("bytearray", "bytes", "list", "tuple", "eval", "exec")
_JOINS = ("array", "asarray", "concat", "concatenate", "hstack", "stack", "vstack")
_CHECKPOINT = re.compile(r"(?i)save|dump|export|checkpoint|ckpt")
_KEEPS = ("append", "add", "extend")
_LARGE_ARRAY, _LONG_SEQUENCE = 1000, 100_000  # elements


def kind_of_work(statement: Statement, frame: FrameType, is_after_loop: bool = False) -> str | None:
    """Return the `kind` of a Work event for a costly statement, and None for a cheap one."""
    node = statement.node
    if isinstance(node, (ast.Raise, ast.Assert)):
        return None
    is_logging = isinstance(node, ast.Expr) and _LOGGING.fullmatch(called_name(node.value) or "")
    kinds = []
    for call in statement.opaque_calls:
        if called_name(call) in _JOINS and call.args:
            # The forecast has a term of its own for a list that is joined after the loop.
            is_list = type(values.value(call.args[0], frame)) is list
            if is_logging or (is_after_loop and is_list):
                continue
        if not _is_cheap(call):
            kinds.append(_kind_of_call(call))
    if kinds:
        return next((kind for kind in kinds if kind != "call"), "call")
    parts = [part for expression in statement.expressions for part in ast.walk(expression)]
    if any(_is_long_sequence(part, frame) for part in parts):
        return "call"
    if not is_logging and any(_makes_or_keeps_array(part, frame) for part in parts):
        return "call"
    return None


def _is_cheap(call: ast.Call) -> bool:
    name = called_name(call) or ""
    receiver = last_name(call.func.value) if type(call.func) is ast.Attribute else None
    if receiver in _CHEAP_MODULES:
        return True
    if name == "write" and _CHECKPOINT.search(receiver or ""):
        return False
    if name in ("random", "randint"):  # NumPy's also take a shape
        return not call.keywords and len(call.args) <= (2 if name == "randint" else 0)
    if name in vars(builtins) and (type(call.func) is not ast.Attribute or name == "format"):
        return name not in _COSTLY_BUILTINS
    return bool(_LOGGING.fullmatch(name) or _CHEAP.fullmatch(name))


def _kind_of_call(call: ast.Call) -> str:
    name = called_name(call) or ""
    if name in KERAS_RUNS:
        return KERAS_RUNS[name]
    if name in ("validation", "callback"):  # as `keras_fit` writes them
        return name
    if name == "write" or _CHECKPOINT.search(name):
        return "checkpoint"
    return "call"


def _is_long_sequence(node: ast.AST, frame: FrameType) -> bool:
    """Return whether an expression is like `[0] * n` or `range(n)`, with a large `n`."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        for sequence, count in ((node.left, node.right), (node.right, node.left)):
            kind = type(values.value(sequence, frame))  # a list display gives a tuple
            times = values.whole(count, frame)
            if kind in (tuple, bytes) and times is None:
                return True
            if kind in (tuple, bytes, str):
                return (times or 0) >= _LONG_SEQUENCE
    if isinstance(node, ast.comprehension):
        node = node.iter
    elif called_name(node) != "range":
        return False
    sequence = values.value(node, frame)
    if type(sequence) is range:
        return bool(sequence[_LONG_SEQUENCE:])  # `len` fails beyond a machine word
    return (values.length(sequence) or 0) >= _LONG_SEQUENCE


def _makes_or_keeps_array(node: ast.AST, frame: FrameType) -> bool:
    if isinstance(node, ast.BinOp):
        if isinstance(node.op, ast.MatMult):
            return True
        return _is_large_array(node.left, frame) or _is_large_array(node.right, frame)
    if isinstance(node, ast.Call) and called_name(node) in _KEEPS:
        return any(_is_large_array(argument, frame) for argument in node.args)
    return False


def _is_large_array(node: ast.expr, frame: FrameType) -> bool:
    """A slice is judged by the whole array, since broadcasting can make much of a little."""
    while isinstance(node, ast.Subscript):
        node = node.value
    shape = values.attribute(values.value(node, frame), "shape")
    if type(shape) is not tuple:
        return False
    elements = 1
    for length in shape:
        elements *= length if type(length) is int else 1
    return elements >= _LARGE_ARRAY
