"""Follows a Python number through a traced function, up to each place where it meets a tensor."""

from dataclasses import dataclass, field

import libcst as cst

from tfleak.patches.tracing import changes
from tfleak.patches.tracing.api import tensorflow_name
from tfleak.patches.tracing.traced import Traced, arguments_of, parameters_of
from tfleak.source import callers, index
from tfleak.source.flow import call_that_takes, function_name
from tfleak.source.origins import Held, origins_of, returned_values
from tfleak.source.uses import Use, is_binding, uses_of

# TensorFlow's functions that treat a number as they do a tensor, for any operand.
_ELEMENTWISE = (
    *(
        "add",
        "subtract",
        "multiply",
        "divide",
        "truediv",
        "scalar_mul",
        "pow",
        "maximum",
        "minimum",
    ),
    *("exp", "log", "sqrt", "rsqrt", "cos", "sin", "tanh", "sigmoid", "abs", "square", "where"),
    *("less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "divide_no_nan"),
    *("clip_by_value", "clip_by_norm", "clip_by_global_norm", "fill", "squared_difference"),
    "convert_to_tensor",
)
_TAKE_INTEGERS = ("range", "gather", "roll", "one_hot")
_SEED_COMES_SECOND = (
    *("random.stateless_normal", "random.stateless_uniform", "random.stateless_truncated_normal"),
    *("image.stateless_random_flip_left_right", "image.stateless_random_flip_up_down"),
)
_ASSIGNMENTS = ("assign", "assign_add", "assign_sub")
# Python's functions of numbers, and those of TensorFlow that do the same with a float64 tensor.
COUNTERPARTS = {
    "min": "minimum",
    "max": "maximum",
    "abs": "abs",
    **{f"{module}.{name}": name for module in ("math", "numpy") for name in ("cos", "sin", "exp")},
    **{f"{module}.sqrt": "sqrt" for module in ("math", "numpy")},
    **{f"{module}.log": "math.log" for module in ("math", "numpy")},
}
KEEP_INTEGERS = (cst.Add, cst.Subtract, cst.Multiply, cst.FloorDivide, cst.Modulo)
_ARITHMETIC = (*KEEP_INTEGERS, cst.Divide, cst.Power)
_CONTAINERS = (cst.Tuple, cst.List, cst.Dict)
_SETTINGS = ("args", "opts", "options", "FLAGS", "config", "cfg")  # usual names for parsed options


@dataclass
class NumberUses:
    """What a function does with a number, and with those that Python computes from it."""

    reached: list[Use] = field(default_factory=list)  # each expression that gives such a number
    operands: list[Use] = field(default_factory=list)  # It takes the dtype of a tensor there.
    casts: list[Use] = field(default_factory=list)  # It is the first argument of `tf.cast`.
    indexes: list[Use] = field(default_factory=list)  # It must stay an integer, as a seed must too.
    sizes: list[Use] = field(default_factory=list)  # the indexes that decide a tensor's shape
    arithmetic: list[Use] = field(default_factory=list)  # Python's operators and calls
    helpers: list[Use] = field(default_factory=list)  # the user's functions that it is passed to
    unknown: list[Use] = field(default_factory=list)


def follow_parameter(traced: Traced, parameter: Use, is_text: bool) -> NumberUses:
    """Return what a function does with a parameter that is a number, or else a string."""
    return _Follower(traced, is_text).follow(parameter)


class _Follower:
    def __init__(self, traced: Traced, is_text: bool) -> None:
        self._traced = traced
        self._program = traced.program
        self._is_text = is_text
        self._uses = NumberUses()

    def follow(self, parameter: Use) -> NumberUses:
        self._follow_variable(parameter)
        for use in self._uses.reached:  # It grows while it is read.
            if not (self._take_text(use) if self._is_text else self._take_number(use)):
                self._uses.unknown.append(use)
        return self._uses

    def _reach(self, use: Use) -> bool:
        if use not in self._uses.reached:
            self._uses.reached.append(use)
        return True

    def _follow_variable(self, binding: Use) -> bool:
        """Reach the reads of a local variable, up to the statement that sets it again."""
        function = changes.function_around(binding)
        if function is None or not isinstance(binding.node, cst.Name):
            return False
        assert isinstance(function.node, changes.FUNCTIONS)
        last_line = None
        mentions = uses_of(self._program, binding)
        for use in mentions:
            if use != binding and is_binding(use):
                statement = use.document.enclosing(use.node, cst.SimpleStatementLine)
                is_always_run = statement and use.document.parent(statement) is function.node.body
                if not is_always_run or isinstance(use.parent, cst.AugAssign):
                    self._uses.unknown.append(use)
                elif statement and use.line > binding.line and last_line is None:
                    last_line = use.document.position(statement).end.line
        own = binding.document.enclosing(binding.node, cst.Assign)
        for use in mentions:
            is_earlier = use.line < binding.line or (own and changes.contains(use.at(own), use))
            if not (is_binding(use) or is_earlier or use.line > (last_line or use.line)):
                self._reach(use)
        return True

    def _take_text(self, use: Use) -> bool:
        taker = call_that_takes(use)
        if taker is None or not isinstance(taker.node, cst.Call):
            return False
        is_input = taker.node.args[0].value is use.node
        return is_input and (tensorflow_name(taker) or "").startswith(("strings.", "io."))

    def _take_number(self, use: Use) -> bool:
        """Take one step from an expression that gives a number. Return False if it is unknown."""
        uses, parent = self._uses, use.parent
        match parent:
            case cst.UnaryOperation(operator=cst.Minus()):
                return self._reach(use.at(parent))
            case cst.BinaryOperation() if isinstance(parent.operator, _ARITHMETIC):
                other = parent.right if parent.left is use.node else parent.left
                if is_number(self._traced, use.at(other)):
                    uses.arithmetic.append(use.at(parent))
                    return self._reach(use.at(parent))
                uses.operands.append(use)
                return True
            case cst.AugAssign():
                uses.operands.append(use)
                return not is_number(self._traced, use.at(parent.target))
            case cst.Comparison() | cst.ComparisonTarget():
                return self._take_comparison(use)
            case cst.Index() | cst.Slice():
                uses.indexes.append(use)
                if isinstance(parent, cst.Slice):
                    uses.sizes.append(use)
                return True
            case cst.Element() if _is_part_of_seed(use):
                uses.indexes.append(use)
                return True
            case cst.Assign():
                target = changes.target_of(use)
                if target and changes.is_optimizers_rate(self._program, target):
                    uses.operands.append(use)
                    return True
                return target is not None and self._follow_variable(target)
            case cst.Return():
                return self._take_result(use)
            case cst.Arg():
                return self._take_argument(use, parent)
        return False

    def _take_comparison(self, use: Use) -> bool:
        comparison = use.document.enclosing(use.node, cst.Comparison)
        assert comparison
        first, *others = comparison.comparisons
        other = first.comparator if comparison.left is use.node else comparison.left
        is_order = isinstance(
            first.operator,
            cst.LessThan | cst.LessThanEqual | cst.GreaterThan | cst.GreaterThanEqual,
        )
        if others or not is_order or is_number(self._traced, use.at(other)):
            return False
        self._uses.operands.append(use)
        return True

    def _take_result(self, use: Use) -> bool:
        function = changes.function_around(use)
        if (
            function is None
            or function not in self._uses.helpers
            or len(returned_values(function)) != 1
        ):
            return False
        for taker in filter(None, map(call_that_takes, list(self._uses.reached))):
            if function in callers.callees_of(self._program, taker):
                self._reach(taker)
        return True

    def _take_argument(self, use: Use, argument: cst.Arg) -> bool:
        taker = call_that_takes(use)
        if taker is None or not isinstance(taker.node, cst.Call) or argument.star:
            return False
        node, uses = taker.node, self._uses
        if callees := callers.callees_of(self._program, taker):
            helper = callees[0]
            if len(callees) > 1 or not isinstance(helper.node, cst.FunctionDef):
                return False
            parameter = callers.parameter_for(helper, node, argument)
            uses.helpers.append(helper)
            return parameter is not None and self._follow_variable(helper.at(parameter.name))

        name = function_name(taker)
        if name in COUNTERPARTS or name == "float":
            numbers = [is_number(self._traced, use.at(other.value)) for other in node.args]
            if len(numbers) != (2 if name in ("min", "max") else 1) or not all(numbers):
                return False
            uses.arithmetic.append(taker)
            return self._reach(taker)

        is_library = name is None or tensorflow_name(taker)
        called = index.called_name(node) if is_library else None
        keyword = argument.keyword.value if argument.keyword else None
        if name and called == "cast":
            uses.casts.append(use)
        elif name and called in _TAKE_INTEGERS and keyword != "axis":
            uses.indexes.append(use)
            if called == "range" or (called == "one_hot" and argument is not node.args[0]):
                uses.sizes.append(use)
        elif name is None and self._is_schedule(use.at(node.func)):
            uses.indexes.append(use)
        elif called in (_ELEMENTWISE if name else _ASSIGNMENTS) and keyword not in ("name", "axes"):
            uses.operands.append(use)
        else:
            return False
        return True

    def _is_schedule(self, callee: Use) -> bool:
        """Return whether an object is one of Keras's schedules, which take a step as a tensor."""
        names = [tensorflow_name(one.use) or "" for one in origins_of(self._program, callee)]
        return bool(names) and all(name.startswith("keras.optimizers.schedules.") for name in names)


def _is_part_of_seed(item: Use) -> bool:
    """Return whether an item is in the seed of `tf.random.stateless_normal(shape, [step, 0])`."""
    pair = item.document.enclosing(item.node, (cst.List, cst.Tuple))
    taker = call_that_takes(item.at(pair)) if pair else None
    if taker is None or not isinstance(taker.node, cst.Call):
        return False
    name = tensorflow_name(taker) or ""
    seed = index.keyword_argument(taker.node, "seed")
    if seed is None and name in _SEED_COMES_SECOND:
        seed = next(iter(index.positional_arguments(taker.node)[1:]), None)
    return ".stateless_" in name and seed is pair


def is_number(traced: Traced, use: Use, visiting: frozenset[Use] = frozenset()) -> bool:
    """Return whether an expression gives a Python number, and not a tensor or an array.

    After a wrong yes, the patched job fails on a mismatch of dtypes, which the rerun shows.
    """
    if use in visiting:
        return True
    visiting |= {use}

    def are_numbers(*parts: cst.CSTNode) -> bool:
        return all(is_number(traced, use.at(part), visiting) for part in parts)

    node = use.node
    match node:
        case cst.BinaryOperation():
            return are_numbers(node.left, node.right)
        case cst.UnaryOperation():
            return are_numbers(node.expression)
        case cst.Call() if not callers.callees_of(traced.program, use):
            name = function_name(use) or ""
            if name in ("len", "int", "float", "round") or name.startswith("math."):
                return True
            return name in COUNTERPARTS and are_numbers(*(argument.value for argument in node.args))
        case cst.Name() | cst.Attribute() | cst.Subscript() | cst.Call():
            origins = origins_of(traced.program, use)
            # A container is an origin of its own items, and says nothing about them.
            origins = [one for one in origins if not isinstance(one.use.node, _CONTAINERS)]
            return bool(origins) and all(_gives_number(traced, one, visiting) for one in origins)
    return isinstance(node, cst.Integer | cst.Float)


def _gives_number(traced: Traced, origin: Held, visiting: frozenset[Use]) -> bool:
    """Return whether a value that comes from this origin is a number."""
    use = origin.use
    node, parent = use.node, use.parent
    if origin.layers:
        is_count = index.called_name(node) == "enumerate" and origin.layers[-1].key == 0
        return is_count or index.called_name(node) == "range" or index.last_name(node) == "shape"
    if isinstance(parent, cst.AugAssign) and is_binding(use):
        return is_number(traced, use.at(parent.value), visiting)
    if isinstance(parent, cst.Param | cst.AnnAssign) and is_binding(use):
        if parent.annotation:
            return index.last_name(parent.annotation.annotation) in ("int", "float")
        if not isinstance(parent, cst.Param) or parent not in parameters_of(traced.function):
            return False
        for call in traced.calls:
            assert isinstance(call.node, cst.Call)
            if passed := arguments_of(traced.function, call.node).get(parent.name.value):
                return is_number(traced, call.at(passed.value), visiting)
        return parent.default is not None and is_number(traced, use.at(parent.default), visiting)
    if isinstance(node, cst.Attribute):  # The program does not set it.
        return node.attr.value in ("pi", "e") or index.last_name(node.value) in _SETTINGS
    is_computed = isinstance(node, cst.BaseNumber | cst.BinaryOperation | cst.UnaryOperation)
    is_library_call = isinstance(node, cst.Call) and not callers.callees_of(traced.program, use)
    return (is_computed or is_library_call) and is_number(traced, use, visiting)
