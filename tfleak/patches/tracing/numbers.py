"""Passes a tensor in place of a Python number that makes a function be traced again.

Where a Python number meets a tensor, TensorFlow converts it to that tensor's dtype. A tensor of
that dtype gives the same result. But Python's own arithmetic is in double precision. A function
that does any with the number gets a float64 tensor, and casts the result where it meets a tensor.
"""

from collections.abc import Collection

import libcst as cst

from tfleak.patches.candidate import Candidate
from tfleak.patches.tracing import changes, reuse, shapes
from tfleak.patches.tracing.editor import Editor, call
from tfleak.patches.tracing.number_uses import (
    COUNTERPARTS,
    KEEP_INTEGERS,
    NumberUses,
    follow_parameter,
)
from tfleak.patches.tracing.traced import Traced, arguments_of, functions_behind, parameters_of
from tfleak.recording.events import Argument
from tfleak.source import index
from tfleak.source.document import CannotEdit, Document
from tfleak.source.flow import call_that_takes, function_name
from tfleak.source.uses import Use, where

_FLAGS = {"True", "False"}


def pass_tensors(traced: Traced, parameters: Collection[str]) -> Candidate:
    """Return the patch that passes tensors for these parameters, in each call that traced them."""
    program = traced.program
    changing = [
        argument
        for argument in traced.arguments
        if argument.name in parameters and _FLAGS.isdisjoint(argument.examples)
    ]
    declared = {parameter.name.value: parameter for parameter in parameters_of(traced.function)}
    if not traced.calls:
        raise CannotEdit(f"the job does not call {traced.name} directly")
    if not changing or any(argument.name not in declared for argument in changing):
        raise CannotEdit("the number that changes is not an argument by itself")

    patch = _Patch(traced)
    for argument in changing:
        patch.convert(argument, traced.function.at(declared[argument.name].name))
    names = " and ".join(f"`{argument.name}`" for argument in changing)
    risk = patch.risk or traced.find_risk_of_reuse()
    kept = (
        "keeps its arithmetic in double precision"
        if patch.has_doubles
        else "only gives the number to ops"
    )
    argument_text = f"The function {kept}. It {reuse.ARGUMENT}."
    return Candidate(
        summary=f"Pass {names} to {traced.name} as a tensor at {where(program, traced.calls[0])}.",
        texts=patch.texts(),
        argument=None if risk else argument_text,
        risk=risk,
    )


class _Patch:
    def __init__(self, traced: Traced) -> None:
        self._traced = traced
        self._editors: dict[Document, Editor] = {}
        self._wrapped: set[Use] = set()
        self._replaced: set[Use] = set()
        self.risk: str | None = None
        self.has_doubles = False
        for use in traced.calls:
            assert isinstance(use.node, cst.Call)
            if functions_behind(traced.program, use.at(use.node.func)) != [traced.function]:
                self._doubt(use, "may call another function, which would get a tensor too")

    def texts(self) -> dict[str, str]:
        return {path: text for one in self._editors.values() for path, text in one.texts().items()}

    def convert(self, argument: Argument, parameter: Use) -> None:
        """Pass a tensor for one parameter."""
        uses = follow_parameter(self._traced, parameter, is_text=argument.kind == "string")
        for use in uses.unknown:
            self._doubt(use, f"may need `{argument.name}` to be a Python value")
        if uses.sizes:
            for use in shapes.static_shape_reads(self._traced.program, self._traced.function):
                self._doubt(use, f"reads a shape while tracing, which `{argument.name}` may decide")
        is_integer = all(example.lstrip("-").isdigit() for example in argument.examples)
        dtype = None if argument.kind == "string" else self._choose_dtype(uses, is_integer)
        for use in self._traced.calls:
            assert isinstance(use.node, cst.Call)
            passed = arguments_of(self._traced.function, use.node).get(argument.name)
            if passed is None:
                raise CannotEdit(f"the call does not pass `{argument.name}` by itself")
            self._wrap(use.at(passed.value), "constant", dtype)

    def _choose_dtype(self, uses: NumberUses, is_integer: bool) -> str | None:
        """Return the dtype to pass, or None for that of `tf.constant`. Add the casts it needs."""
        recorded = self._traced.varying_dtypes
        floats = [dtype for dtype in recorded if "float" in dtype]
        integers = [dtype for dtype in recorded if "int" in dtype]
        stays_integer = is_integer and all(map(_keeps_integers, uses.arithmetic))
        if uses.arithmetic and floats and not integers:
            stays_integer = False  # One of the other numbers is a float.
        # Python's integers never overflow, but a product of int32 tensors soon does.
        products = [use for use in uses.arithmetic if _has_operator(use, cst.Multiply)]
        if not uses.operands and (stays_integer or not uses.arithmetic):
            if products and not uses.sizes:
                return "int64"
            self._doubt_overflow(uses, products)
            return None  # `tf.cast` and an index convert a number as `tf.constant` does.
        if stays_integer and len(integers) == 1 and not floats:
            if integers != ["int64"]:
                self._doubt_overflow(uses, products)
            return integers[0]

        dtype = floats[0] if len(floats) == 1 else "float32"
        for use in uses.indexes or (uses.operands if len(floats) > 1 else []):
            self._doubt(use, "needs the number in another dtype than other lines do")
        for use in uses.casts:
            taker = call_that_takes(use)
            assert taker and isinstance(taker.node, cst.Call)
            if "float32" not in taker.document.code(taker.node.args[-1].value):
                self._doubt(use, "casts the number, and may round it differently")
        if uses.arithmetic:
            self._compute_in_doubles(uses, dtype)
        if dtype in ("float32", "float64"):
            for use in uses.operands:
                self._multiply_by_reciprocal(use)
        return "float64" if uses.arithmetic else dtype

    def _doubt_overflow(self, uses: NumberUses, products: list[Use]) -> None:
        """Doubt a product that did not have to fit in its dtype, since it is reduced or cast."""
        reduced = [
            use for use in uses.arithmetic if _has_operator(use, cst.Modulo, cst.FloorDivide)
        ]
        for product in products:
            if any(changes.contains(use, product) for use in (*reduced, *uses.casts)):
                self._doubt(product, "computes a product that may overflow in a tensor")

    def _multiply_by_reciprocal(self, use: Use) -> None:
        """Write `x / rate` as `x * (1 / rate)`, which is what TensorFlow made of it for a constant.

        The two round differently. See `ReduceDivToReciprocalMul` in
        https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/core/grappler/optimizers/constant_folding.cc
        """
        division = use.parent
        if not isinstance(division, cst.BinaryOperation) or division.right is not use.node:
            return
        operator = division.operator
        if not isinstance(operator, cst.Divide) or use.at(division) in self._replaced:
            return
        self._replaced.add(use.at(division))

        def change(old: cst.BinaryOperation) -> cst.BinaryOperation:
            times = cst.Multiply(operator.whitespace_before, operator.whitespace_after)
            reciprocal = _as_operand(cst.BinaryOperation(cst.Integer("1"), cst.Divide(), old.right))
            return old.with_changes(operator=times, right=reciprocal)

        self._editor(use).change(division, change)

    def _compute_in_doubles(self, uses: NumberUses, dtype: str) -> None:
        self.has_doubles = True
        traced = self._traced
        for use in uses.arithmetic:
            if isinstance(use.node, cst.Call) and use not in self._replaced:
                self._replaced.add(use)
                self._use_counterpart(use, uses)
        for use in uses.operands:
            if dtype != "float64":
                self._wrap(use, "cast", dtype)
        # Their bodies change, so nothing else may give them a Python number or another dtype.
        inside = [traced.function, *uses.helpers]
        for function in inside:
            for mention in changes.mentions_of(traced.program, function):
                is_patched = any(changes.contains(use, mention) for use in traced.calls)
                is_traced = any(changes.contains(outer, mention) for outer in inside)
                if not (is_patched or is_traced):
                    self._doubt(mention, "also uses the function, which now expects float64")

    def _use_counterpart(self, use: Use, uses: NumberUses) -> None:
        """Replace one of Python's functions by TensorFlow's."""
        assert isinstance(use.node, cst.Call)
        editor = self._editor(use)
        name = function_name(use) or ""
        if name == "float":
            editor.change(use.node, lambda new: _as_operand(new.args[0].value))
            return
        function = editor.tensorflow(COUNTERPARTS[name], use.node)
        # The first operand decides the dtype, so that must be the tensor.
        is_swapped = use.at(use.node.args[0].value) not in uses.reached

        def change(new: cst.Call) -> cst.Call:
            values = [argument.value for argument in new.args]
            if is_swapped:
                values.reverse()
            pairs = zip(new.args, values, strict=True)
            arguments = [argument.with_changes(value=value) for argument, value in pairs]
            return new.with_changes(func=call(function).func, args=arguments)

        editor.change(use.node, change)
        editor.drop_import_if_unused(name.partition(".")[0])

    def _wrap(self, use: Use, function: str, dtype: str | None) -> None:
        if use not in self._wrapped:
            self._wrapped.add(use)
            editor = self._editor(use)
            dtypes = [editor.tensorflow(dtype, use.node)] if dtype else []
            editor.wrap(use.node, editor.tensorflow(function, use.node), *dtypes)

    def _editor(self, use: Use) -> Editor:
        if use.document not in self._editors:
            self._editors[use.document] = Editor(use.document)
        return self._editors[use.document]

    def _doubt(self, use: Use, clause: str) -> None:
        self.risk = self.risk or f"{where(self._traced.program, use)} {clause}."


def _as_operand(value: cst.BaseExpression) -> cst.BaseExpression:
    if isinstance(value, cst.Name | cst.Call) or value.lpar:
        return value
    return value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def _keeps_integers(use: Use) -> bool:
    return _has_operator(use, *KEEP_INTEGERS) and not index.find_all(use.node, cst.Float)


def _has_operator(use: Use, *operators: type[cst.BaseBinaryOp]) -> bool:
    return isinstance(use.node, cst.BinaryOperation) and isinstance(use.node.operator, operators)
