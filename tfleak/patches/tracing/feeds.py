"""Finds the values in a TF1 expression that a placeholder can stand for, and how to feed them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import libcst as cst

from tfleak.patches.program import Program
from tfleak.patches.tracing.api import tensorflow_name
from tfleak.patches.tracing.changes import contains
from tfleak.patches.tracing.editor import Editor
from tfleak.recording.events import Component
from tfleak.source import callers, index
from tfleak.source.document import CannotEdit
from tfleak.source.edits import with_argument
from tfleak.source.flow import call_that_takes, function_name
from tfleak.source.imports import existing_name
from tfleak.source.origins import origins_of
from tfleak.source.uses import Use, string_value, uses_of

SOURCES = ("from_tensor_slices", "from_tensors")
ASSIGNMENTS = ("assign", "assign_add", "assign_sub")
# The integer parameters of tf.data's methods that take a tensor too, in their order.
_INTEGERS = {
    "shuffle": ("buffer_size", "seed"),
    "batch": ("batch_size",),
    "take": ("count",),
    "skip": ("count",),
    "repeat": ("count",),
    "prefetch": ("buffer_size",),
}

# The element of each source of arrays, by the call that builds it.
Elements = Mapping[Use, Sequence[Component]]


@dataclass(frozen=True)
class Slot:
    """The dtype and rank of a placeholder.

    Its sizes are left open, so that the patched job takes all the data that the old one took.
    """

    dtype: str
    rank: int


@dataclass(frozen=True)
class LikeVariable:
    """A placeholder with the dtype and shape of the variable that it is assigned to."""

    variable: Use


Form = Slot | LikeVariable | tuple[Slot, ...] | dict[str, Slot]


def is_data(form: Form) -> bool:
    """Return whether a form stands for a dataset's arrays, which are better kept out of a graph."""
    return isinstance(form, tuple | dict) or (isinstance(form, Slot) and form.rank > 0)


def form_of(program: Program, elements: Elements, value: Use) -> Form | None:
    """Return the placeholders that could be written in a value's place, or None if none could."""
    if isinstance(value.node, cst.Tuple | cst.Dict):
        return None  # Each of its parts gets its own.
    outer = value
    while isinstance(outer.parent, cst.Element | cst.DictElement):
        structure = value.document.parent(outer.parent)
        if outer.parent.value is not outer.node or not isinstance(structure, cst.Tuple | cst.Dict):
            return None
        outer = value.at(structure)
    call = call_that_takes(outer)
    if call is None or not isinstance(call.node, cst.Call):
        return None
    argument = outer.parent
    assert isinstance(argument, cst.Arg)
    name, position = index.called_name(call.node) or "", call.node.args.index(argument)
    keyword = argument.keyword.value if argument.keyword else None

    if callees := callers.callees_of(program, call):
        if outer != value or len(callees) > 1 or not isinstance(callees[0].node, cst.FunctionDef):
            return None
        parameter = callers.parameter_for(callees[0], call.node, argument)
        return (
            _form_of_parameter(program, elements, callees[0].at(parameter.name))
            if parameter
            else None
        )
    if call in elements and position == 0:
        return _form_of_data(program, _slots(name, elements[call]), outer, value)
    integers = _INTEGERS.get(name, ())
    if outer == value and (keyword in integers if keyword else position < len(integers)):
        return Slot("int64", 0)
    if name in ASSIGNMENTS and outer == value:
        variable, assigned = parts_of_assignment(call)
        return LikeVariable(variable) if assigned == value else None
    return None


def parts_of_assignment(call: Use) -> tuple[Use, Use]:
    """Return the variable and the value of `tf.assign(a, b)` or `a.assign(b)`."""
    assert isinstance(call.node, cst.Call)
    parts = [argument.value for argument in call.node.args]
    if not tensorflow_name(call) and isinstance(call.node.func, cst.Attribute):
        parts.insert(0, call.node.func.value)
    has_keyword_first = len(parts) == len(call.node.args) and call.node.args[0].keyword
    if len(parts) != 2 or has_keyword_first or any(argument.star for argument in call.node.args):
        raise CannotEdit("the assignment has more arguments than a variable and a value")
    return call.at(parts[0]), call.at(parts[1])


def name_for(value: Use, form: Form) -> str:
    """Return a word for a value that is fed."""
    argument = value.parent
    if name := index.last_name(value.node):
        return name
    if isinstance(argument, cst.Arg) and argument.keyword:
        return argument.keyword.value
    if isinstance(form, LikeVariable):
        return "value"
    return "data" if is_data(form) else "size"


def placeholder_function(editor: Editor, at: cst.CSTNode, is_tensorflow_1: bool) -> str:
    """Return how code at the node `at` writes `tf.placeholder`."""
    if is_tensorflow_1:
        return editor.tensorflow("placeholder", at)
    name = existing_name(editor.document, "tensorflow.compat.v1.placeholder", at)
    return name or editor.tensorflow("compat.v1.placeholder", at)


def write_placeholders(editor: Editor, form: Form, at: cst.CSTNode, is_tensorflow_1: bool) -> str:
    """Return an expression that makes the placeholders of a form."""
    function = placeholder_function(editor, at, is_tensorflow_1)

    def write(slot: Slot) -> str:
        return f"{function}({editor.tensorflow(slot.dtype, at)}, {[None] * slot.rank})"

    if isinstance(form, LikeVariable):
        variable = editor.document.code(editor.edited(form.variable.node))
        return f"{function}({variable}.dtype.base_dtype, {variable}.shape)"
    if isinstance(form, dict):
        return "{" + ", ".join(f'"{key}": {write(slot)}' for key, slot in form.items()) + "}"
    if isinstance(form, tuple):
        return "(" + ", ".join(map(write, form)) + ("," if len(form) == 1 else "") + ")"
    return write(form)


# Calls of `session.run`


def fetches_of(call: Use) -> Use | None:
    """Return the first argument of a call, if it is one of a method named `run`."""
    node = call.node
    if not isinstance(node, cst.Call) or index.called_name(node) != "run" or function_name(call):
        return None
    fetches = next(iter(index.positional_arguments(node)), index.keyword_argument(node, "fetches"))
    return call.at(fetches) if fetches and isinstance(node.func, cst.Attribute) else None


def runs_in(code: Use) -> list[Use]:
    return [call for call in map(code.at, index.find_all(code.node, cst.Call)) if fetches_of(call)]


def parts_of(fetches: Use) -> list[Use]:
    """Return the innermost items of nested lists, tuples and dicts, or else the value itself."""
    if not isinstance(fetches.node, cst.Tuple | cst.List | cst.Dict):
        return [fetches]
    return [part for one in fetches.node.elements for part in parts_of(fetches.at(one.value))]


def find_fetch(use: Use) -> tuple[Use, Use] | None:
    """Return the fetch that a node is in, and the call of `session.run` that has it."""
    for outer in map(use.at, use.document.ancestors(use.node)):
        fetches = fetches_of(outer)
        for part in parts_of(fetches) if fetches else ():
            if contains(part, use):
                return part, outer
    return None


def with_feeds(run: cst.Call, entries: Sequence[tuple[str, str]]) -> cst.Call:
    """Return a call of `session.run` that feeds these keys and values too."""
    texts = [f"{key}: {value}" for key, value in entries]
    old = index.keyword_argument(run, "feed_dict") or next(
        iter(index.positional_arguments(run)[1:]), None
    )
    if old is None:
        return with_argument(run, "feed_dict", 1, "{" + ", ".join(texts) + "}")
    new = cst.ensure_type(cst.parse_expression("{" + ", ".join(texts) + "}"), cst.Dict)
    if isinstance(old, cst.Dict):
        merged = old.with_changes(elements=[*new.elements, *old.elements])
    elif isinstance(old, cst.Name | cst.Attribute | cst.Call):
        merged = new.with_changes(elements=[*new.elements, cst.StarredDictElement(old)])
    else:
        raise CannotEdit("tfleak cannot add to the `feed_dict`")
    arguments = [one.with_changes(value=merged) if one.value is old else one for one in run.args]
    return run.with_changes(args=arguments)


def _form_of_parameter(program: Program, elements: Elements, parameter: Use) -> Form | None:
    """Return the one form that suits each use of a parameter, if there is one."""
    reads = [use for use in uses_of(program, parameter) if use != parameter]
    is_recursive = any(
        callers.callees_of(program, taker) for taker in filter(None, map(call_that_takes, reads))
    )
    forms = [] if is_recursive else [form_of(program, elements, use) for use in reads]
    if not forms or isinstance(forms[0], LikeVariable) or forms.count(forms[0]) < len(forms):
        return None
    return forms[0]


def _slots(source: str, element: Sequence[Component]) -> list[Slot]:
    slots = []
    for component in element:
        if component.shape is None or component.layout != "dense":
            raise CannotEdit("the dataset's data is not made of plain arrays")
        added_rank = 1 if source == "from_tensor_slices" else 0
        slots.append(Slot(component.dtype, len(component.shape) + added_rank))
    return slots


def _form_of_data(program: Program, slots: list[Slot], data: Use, value: Use) -> Form:
    """Return the form of `value`, which is the whole of a source's `data` or one part of it."""
    leaves = _leaves(data.node)
    if len(leaves) == len(slots) and data != value:
        return slots[leaves.index(value.node)]
    # One expression gives all of the data, and its origins show whether that is a tuple or a dict.
    origins = [origin.use.node for origin in origins_of(program, value)]
    structures = [node for node in origins if isinstance(node, cst.Tuple | cst.Dict)]
    if data == value and not structures and len(slots) == 1:
        return slots[0]
    if data == value and len(structures) == len(origins):
        keys = {_keys(node) for node in structures}
        sizes = {size for node in structures for size in (len(node.elements), len(_leaves(node)))}
        if len(keys) == 1 and sizes == {len(slots)}:
            names = keys.pop()
            return dict(zip(names, slots, strict=True)) if names else tuple(slots)
    raise CannotEdit("the source does not show how the dataset's arrays are nested")


def _keys(node: cst.Tuple | cst.Dict) -> tuple[str, ...]:
    """Return a dict's keys in the order in which tf.data flattens it, or () for a tuple."""
    if isinstance(node, cst.Tuple):
        return ()
    keys = [string_value(getattr(element, "key", None)) for element in node.elements]
    if not all(keys):
        raise CannotEdit("the source does not show the keys of the dataset's dict")
    return tuple(sorted(filter(None, keys)))


def _leaves(node: cst.CSTNode) -> list[cst.CSTNode]:
    if isinstance(node, cst.Tuple):
        parts = [element.value for element in node.elements]
    elif isinstance(node, cst.Dict):
        by_key = {string_value(getattr(one, "key", None)): one.value for one in node.elements}
        parts = [by_key[key] for key in _keys(node)]
    else:
        return [node]
    return [leaf for part in parts for leaf in _leaves(part)]
