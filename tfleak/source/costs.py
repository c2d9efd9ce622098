"""Tells the statements that may take much memory from those that only print, log or count.

A call that is not known to be cheap is taken to be costly.
"""

import builtins
import math
import re

import libcst as cst

from tfleak.recording.events.kinds import WorkKind
from tfleak.recording.events.progress import KERAS_RUNS
from tfleak.source import evaluate, index
from tfleak.source.bindings import Expression
from tfleak.source.evaluate import JobObject, Text, ValueTable
from tfleak.source.reachable import Statement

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
_JOINING_FUNCTIONS = ("array", "asarray", "concat", "concatenate", "hstack", "stack", "vstack")
_CHECKPOINT = re.compile(r"(?i)save|dump|export|checkpoint|ckpt")
_KEEPING_METHODS = ("append", "add", "extend")
# Broadcasting can make much of a small array, so it takes fewer elements than a plain sequence.
_LARGE_ARRAY_ELEMENTS = 1000
_LONG_SEQUENCE_ITEMS = 100_000


def kind_of_work(
    statement: Statement, table: ValueTable, is_after_loop: bool = False
) -> WorkKind | None:
    """Return the `kind` of a Work event for a costly statement, and None for a cheap one."""
    if isinstance(statement.node, cst.Raise | cst.Assert):
        return None
    is_logging = _is_logging(statement)
    kinds: list[WorkKind] = []
    for call in statement.opaque_calls:
        is_join = call.called_name in _JOINING_FUNCTIONS and bool(call.arguments)
        if is_join and is_logging:
            continue
        if is_join and is_after_loop and _is_list(call.arguments[0], table):
            continue  # the forecast has a term of its own for a list that is joined after the loop
        if not _is_cheap(call):
            kinds.append(_kind_of_call(call))
    if kinds:
        return next((kind for kind in kinds if kind != "call"), "call")
    for expression in statement.expressions:
        for part in expression.walk():
            if _is_long_sequence(part, table):
                return "call"
            if not is_logging and _makes_or_keeps_array(part, table):
                return "call"
    return None


def _is_logging(statement: Statement) -> bool:
    if not isinstance(statement.node, cst.Expr) or statement.value is None:
        return False
    return bool(_LOGGING.fullmatch(statement.value.called_name or ""))


def _is_list(expression: Expression, table: ValueTable) -> bool:
    value = expression.value(table)
    return isinstance(value, JobObject) and value.kind == "list"


def _is_cheap(call: Expression) -> bool:
    """Return whether a call is known, by its name and its receiver's, to take little memory."""
    assert isinstance(call.node, cst.Call)
    name = call.called_name or ""
    receiver = index.last_name(call.receiver.node) if call.receiver else None
    if receiver in _CHEAP_MODULES:
        return True
    if name == "write" and _CHECKPOINT.search(receiver or ""):
        return False
    if name in ("random", "randint"):
        # NumPy's functions of these names also take a shape, as a keyword or a further argument.
        has_keyword = any(argument.keyword for argument in call.node.args)
        most_arguments = 2 if name == "randint" else 0
        return not has_keyword and len(call.arguments) <= most_arguments
    if name in vars(builtins) and (call.receiver is None or name == "format"):
        return name not in _COSTLY_BUILTINS
    return bool(_LOGGING.fullmatch(name) or _CHEAP.fullmatch(name))


def _kind_of_call(call: Expression) -> WorkKind:
    name = call.called_name or ""
    if name in KERAS_RUNS:
        return KERAS_RUNS[name]
    # `keras_fit.write_out` writes these two calls in place of Keras's own work.
    if name == "validation":
        return "validation"
    if name == "callback":
        return "callback"
    if name == "write" or _CHECKPOINT.search(name):
        return "checkpoint"
    return "call"


def _is_long_sequence(expression: Expression, table: ValueTable) -> bool:
    """Return whether an expression is like `[0] * n` or `range(n)`, with a large `n`.

    The `for` clause of a comprehension over something long counts too.
    """
    node = expression.node
    if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Multiply):
        left, right = expression.part(node.left), expression.part(node.right)
        return _is_long_repetition(left, right, table) or _is_long_repetition(right, left, table)
    if isinstance(node, cst.CompFor):
        sequence = expression.part(node.iter)
    elif expression.called_name == "range":
        sequence = expression
    else:
        return False
    return (evaluate.length(sequence.value(table)) or 0) >= _LONG_SEQUENCE_ITEMS


def _is_long_repetition(sequence: Expression, count: Expression, table: ValueTable) -> bool:
    """Return whether `sequence * count` may be long."""
    value, times = sequence.value(table), count.number(table)
    if isinstance(value, Text):  # with an unknown count, this is most likely a progress bar
        return times is not None and times >= _LONG_SEQUENCE_ITEMS
    node = sequence.node
    is_bytes = isinstance(node, cst.SimpleString) and "b" in node.prefix
    is_sequence = is_bytes or isinstance(node, cst.List | cst.Tuple)
    if isinstance(value, JobObject):
        is_sequence = value.kind == "tuple" or value.value.name == "bytes"
    return is_sequence and (times is None or times >= _LONG_SEQUENCE_ITEMS)


def _makes_or_keeps_array(expression: Expression, table: ValueTable) -> bool:
    node = expression.node
    if isinstance(node, cst.BinaryOperation):
        if isinstance(node.operator, cst.MatrixMultiply):
            return True
        operands = [expression.part(node.left), expression.part(node.right)]
    elif expression.called_name in _KEEPING_METHODS:
        operands = expression.arguments
    else:
        return False
    return any(_is_large_array(operand, table) for operand in operands)


def _is_large_array(expression: Expression, table: ValueTable) -> bool:
    """Return whether an expression is a large array, or a slice of one."""
    while isinstance(expression.node, cst.Subscript):
        expression = expression.part(expression.node.value)
    value = expression.value(table)
    if not isinstance(value, JobObject) or value.value.shape is None:
        return False
    return math.prod(value.value.shape) >= _LARGE_ARRAY_ELEMENTS
