"""Decides whether an expression builds the same ops, or the same dataset, in each iteration."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

import libcst as cst

from tfleak.patches.program import Program
from tfleak.patches.tracing import changes, feeds, reuse, shapes
from tfleak.patches.tracing.api import builds_plain_ops, tensorflow_name
from tfleak.patches.tracing.loops import Repetition, means_the_same
from tfleak.patches.tracing.traced import arguments_of
from tfleak.source import callers, definitions, index
from tfleak.source.document import CannotEdit
from tfleak.source.flow import function_name
from tfleak.source.origins import origins_of
from tfleak.source.uses import Use, bindings_of, where

ONE_SHOT = "make_one_shot_iterator"
INITIALIZABLE = "make_initializable_iterator"
# A stage that starts afresh when its iterator is initialized again.
STAGES = (
    *("batch", "padded_batch", "unbatch", "repeat", "take", "skip", "shard", "prefetch", "window"),
    *("map", "filter", "flat_map", "interleave", "zip", "concatenate", "enumerate", "shuffle"),
)
_METHODS = (
    *(*STAGES, *feeds.ASSIGNMENTS, "cache", "read_value", "get_shape", "as_list"),
    *(ONE_SHOT, INITIALIZABLE, "make_initializer", "get_next"),
)
# No array or container has a method of one of these names.
_TELLTALE_METHODS = [name for name in _METHODS if name not in ("repeat", "take")]
_FUNCTIONS = re.compile(
    rf"data\.({ONE_SHOT}|{INITIALIZABLE}|Dataset\.(from_tensor_slices|from_tensors|range|zip))"
    r"|(\w+_)?variables_initializer|initialize_all_variables|(global|local|trainable)_variables"
    r"|get_collection|train\.(Saver|\w+_decay\w*|piecewise_constant\w*)|summary\.merge(_all)?"
)
_BUILTINS = ("len", "int", "float", "range", "list", "tuple", "min", "max")
_HAVE_VARIABLES = ("kernel", "bias", "embeddings", "weights", "variables", "trainable_variables")
_EXPRESSIONS_WITH_EFFECTS = (cst.NamedExpr, cst.Yield, cst.Await, cst.GeneratorExp)
# With a seed for the whole graph, a random op's own seed is the number of ops built before it.
_RANDOM_OR_VARIABLE = re.compile(
    r"random[._]|dropout|multinomial|truncated_normal|layers\.|get_variable$|Variable$|rnn|Graph$"
    r"|reset_default_graph|clear_session"
)


@dataclass
class Plan:
    """What it takes to move an expression out of a loop."""

    fed: list[tuple[Use, feeds.Form]] = field(default_factory=list)  # these become placeholders
    renamed: dict[Use, str] = field(default_factory=dict)  # a helper's parameters, and their values
    calls: list[Use] = field(default_factory=list)  # all that it makes, in helpers too
    risk: str | None = None

    def calls_of(self, *names: str) -> list[Use]:
        return [call for call in self.calls if index.called_name(call.node) in names]

    @property
    def builds_ops(self) -> bool:
        return any(map(tensorflow_name, self.calls)) or bool(self.calls_of(*_TELLTALE_METHODS))


class Planner:
    """Plans moves out of one loop."""

    def __init__(
        self,
        program: Program,
        repetition: Repetition,
        elements: feeds.Elements | None,
        moved: Collection[str],
    ) -> None:
        """`elements` is None for eager code, which has no placeholders.

        `moved` has the variables that have left the loop so far.
        """
        self._program = program
        self._repetition = repetition
        self._elements = elements
        self._moved = moved

    def plan(self, *expressions: Use, within: Use | None = None) -> Plan:
        """Raise CannotEdit if they cannot move. The variables that `within` sets move with them."""
        plan = Plan()
        for expression in expressions:
            self._check_blocks(expression)
            self._scan(expression, within or expression, plan, self._elements is not None)
        return plan

    def is_in_loop(self, use: Use) -> bool:
        return changes.may_run_within(self._program, [self._repetition.loop], use)

    def _check_blocks(self, expression: Use) -> None:
        """Refuse to move ops out of a block such as `with tf.device(...)`."""
        repetition = self._repetition
        for use in filter(None, (expression, repetition.call)):
            for outer in use.document.ancestors(use.node):
                if outer is repetition.loop.node or isinstance(outer, cst.FunctionDef):
                    break
                items = outer.items if isinstance(outer, cst.With) else ()
                if any(index.called_name(item.item) not in ("open", "Session") for item in items):
                    raise CannotEdit("the ops are built under a `with` statement inside the loop")

    def _scan(self, use: Use, code: Use, plan: Plan, may_feed: bool) -> None:
        node = use.node
        form = None
        if may_feed and isinstance(node, cst.BaseExpression):
            form = feeds.form_of(self._program, self._elements or {}, use)
        if form and (feeds.is_data(form) or not self._is_invariant(use, code)):
            self._check_feedable(use, form, code, plan)
            plan.fed.append((use, form))
            return
        is_eager = self._elements is None
        if isinstance(node, _EXPRESSIONS_WITH_EFFECTS) or (is_eager and self._reads_state(use)):
            raise CannotEdit(f"`{use.code}` cannot be moved")
        if isinstance(node, cst.Lambda):
            self._check_function(use, plan)
            for read in changes.names_read(use):
                self._check_name(read, code, plan)
            return
        if isinstance(node, cst.Call):
            self._check_call(use, plan)
        elif isinstance(node, cst.Name | cst.Attribute):
            self._check_name(use, code, plan)
        may_feed = may_feed and not isinstance(node, cst.BaseComp)
        children = (
            [node.value] if isinstance(node, cst.Attribute | cst.Arg) else index.children(node)
        )
        for child in children:
            self._scan(use.at(child), code, plan, may_feed)

    def _reads_state(self, use: Use) -> bool:
        """Return whether eager code may take the current value of a variable or a dataset."""
        if not isinstance(use.node, cst.Name | cst.Attribute) or changes.is_called(use):
            return isinstance(use.node, cst.BaseComp)
        if changes.libraries_of(self._program, use) or isinstance(use.parent, cst.Attribute):
            return False
        for origin in origins_of(self._program, use):
            node = origin.use.node
            is_variable = index.called_name(node) in ("Variable", "add_weight")
            if is_variable or index.last_name(node) in _HAVE_VARIABLES:
                return True
        return False

    def _is_invariant(self, use: Use, code: Use) -> bool:
        try:
            self._scan(use, code, Plan(), may_feed=False)
        except CannotEdit:
            return False
        return True

    def _check_feedable(self, use: Use, form: feeds.Form, code: Use, plan: Plan) -> None:
        if may_be_tensor(self._program, use):
            raise CannotEdit(f"`{use.code}` is a tensor, which cannot be fed")
        if isinstance(form, feeds.LikeVariable):
            self._scan(form.variable, code, plan, may_feed=False)

    def _check_name(self, use: Use, code: Use, plan: Plan) -> None:
        """Raise CannotEdit unless a variable or attribute has one value throughout the loop."""
        program, repetition = self._program, self._repetition
        if use.code in self._moved:
            return
        found = definitions.resolve(program, use.document, use.node)
        if found and isinstance(found.node, cst.FunctionDef) and not changes.is_called(use):
            self._check_function(Use(found.document, found.node), plan)
        bindings = bindings_of(program, use)
        if isinstance(use.node, cst.Name) and all(changes.contains(code, one) for one in bindings):
            return
        if not bindings:
            return  # It is an attribute of a library's object, which is checked by itself.

        helper, call = repetition.helper, repetition.call
        if helper and call and isinstance(use.node, cst.Name) and changes.contains(helper, use):
            if len(bindings) == 1 and isinstance(bindings[0].parent, cst.Param):
                argument = self._argument_for(bindings[0], helper, call)
                self._scan(argument, argument, plan, may_feed=False)
                plan.renamed[use] = argument.code
                return
            if not means_the_same(use, repetition.loop):
                raise CannotEdit(f"`{use.code}` is not known before the loop")

        def matters(change: Use) -> bool:
            return not changes.contains(code, change) and self.is_in_loop(change)

        if change := changes.find_change(program, use, matters):
            name = index.last_name(use.node)
            raise CannotEdit(f"{where(program, change)} may change `{name}` inside the loop")

    def _argument_for(self, parameter: Use, helper: Use, call: Use) -> Use:
        assert isinstance(call.node, cst.Call) and isinstance(parameter.parent, cst.Param)
        has_star = any(argument.star for argument in call.node.args)
        value = None if has_star else parameter.parent.default
        if argument := arguments_of(helper, call.node).get(parameter.code):
            value = argument.value
        elif parameter.code == "self" and isinstance(call.node.func, cst.Attribute):
            value = call.node.func.value
        if not isinstance(value, cst.Name | cst.Attribute | cst.Integer | cst.Float):
            raise CannotEdit(f"`{parameter.code}` is not known before the loop")
        return call.at(value)

    def _check_function(self, function: Use, plan: Plan) -> None:
        """Check a function that a dataset traces, which it would now do only once."""
        risk = reuse.find_risk(self._program, function, self.is_in_loop, has_random_ops=None)
        if self._elements is not None and not risk:
            for read in shapes.static_shape_reads(self._program, function):
                place = where(self._program, read)
                risk = f"`{read.code}` at {place} reads a shape, which a placeholder leaves open."
        plan.risk = plan.risk or risk

    def _check_call(self, call: Use, plan: Plan) -> None:
        assert isinstance(call.node, cst.Call)
        program = self._program
        if call in plan.calls:
            return
        plan.calls.append(call)
        if callees := callers.callees_of(program, call):
            if len(callees) > 1 or not is_builder(callees[0]):
                raise CannotEdit(f"`{index.called_name(call.node)}` does more than build ops")
            self._check_builder(callees[0], plan)
        elif not _is_known(call, is_eager=self._elements is None):
            called = index.called_name(call.node) or call.code
            raise CannotEdit(f"`{called}` may give something else in each iteration")
        elif index.called_name(call.node) == "cache":
            plan.risk = f"The cache at {where(program, call)} would last for the whole loop."
        elif index.called_name(call.node) == "shuffle" and not self._restarts(call):
            plan.risk = f"The shuffle at {where(program, call)} would give other orders."

    def _restarts(self, shuffle: Use) -> bool:
        """Return whether a shuffle that is started again gives the order that a new one gives.

        In eager code it goes on to a new order. In a graph, a new shuffle that has no seed of its
        own takes one from the graph's, if that is set, and an old one keeps the seed that it took.
        """
        return self._elements is not None and has_seed(self._program, shuffle)

    def _check_builder(self, function: Use, plan: Plan) -> None:
        assert isinstance(function.node, cst.FunctionDef)
        for statement in index.flatten(function.node.body):
            value = getattr(statement, "value", None)
            if value is not None:
                self._scan(function.at(value), function, plan, may_feed=False)


def is_builder(function: Use) -> bool:
    """Return whether a `def` only assigns to its variables, and then returns a value."""
    if not isinstance(function.node, cst.FunctionDef) or function.node.decorators:
        return False
    *statements, last = index.flatten(function.node.body)
    for statement in statements:
        is_docstring = isinstance(getattr(statement, "value", None), cst.SimpleString)
        if not (is_docstring or assigned_names(statement)):
            return False
    return isinstance(last, cst.Return)


def assigned_names(statement: cst.CSTNode) -> list[cst.Name]:
    """Return the variables that `a = ...` or `a, b = ...` sets, or [] for any other statement."""
    if not isinstance(statement, cst.Assign) or len(statement.targets) > 1:
        return []
    parts = list(index.walk(statement.targets[0].target))
    if all(isinstance(part, cst.Name | cst.Tuple | cst.Element) for part in parts):
        return [part for part in parts if isinstance(part, cst.Name)]
    return []


def has_seed(program: Program, shuffle: Use) -> bool:
    assert isinstance(shuffle.node, cst.Call)
    seed = index.keyword_argument(shuffle.node, "seed")
    seed = seed or next(iter(index.positional_arguments(shuffle.node)[1:]), None)
    if seed is None:
        return False
    return all(origin.use.code != "None" for origin in origins_of(program, shuffle.at(seed)))


def may_be_tensor(program: Program, use: Use) -> bool:
    """Return whether an expression is seen to give a tensor or a variable, and not its value."""
    if isinstance(use.node, cst.BinaryOperation):
        return any(may_be_tensor(program, use.at(side)) for side in (use.node.left, use.node.right))
    origins = origins_of(program, use)
    for origin in origins:  # It grows while it is read.
        node, layers = origin.use.node, origin.layers
        if changes.is_tensorflow_object(program, origin.use):
            return True
        if isinstance(node, cst.Call) and function_name(origin.use) == "zip" and len(layers) > 1:
            for position, argument in enumerate(node.args):
                if layers[1].may_have(position):
                    items = origins_of(program, origin.use.at(argument.value), layers[:1])
                    origins += [item for item in items if item not in origins]
    return False


def find_later_ops(program: Program, code: Use) -> str | None:
    """Return a sentence on ops that depend on how many were built before, or on which graph."""
    period = changes.Period(program, [code])
    for document in map(program.document, program.texts):
        for node in document.find_all(cst.Call):
            call = Use(document, node)
            name, called = tensorflow_name(call) or "", index.called_name(node)
            is_shuffle = called == "shuffle" and not function_name(call)
            is_shuffle = is_shuffle and not isinstance(call.parent, cst.Expr)
            is_unseeded = is_shuffle and not has_seed(program, call)
            depends = _RANDOM_OR_VARIABLE.search(name) or called == "minimize" or is_unseeded
            if depends and period.has_begun(call):
                return (
                    f"`{called}` at {where(program, call)} runs later, and may depend on which ops"
                    " were built before it, as a random op's seed does."
                )
    return None


def _is_known(call: Use, is_eager: bool) -> bool:
    """Return whether a call gives the same each time. An eager op does not, since it runs then."""
    assert isinstance(call.node, cst.Call)
    if name := tensorflow_name(call):
        if is_eager:
            return name.startswith("data.Dataset.") and bool(_FUNCTIONS.fullmatch(name))
        return builds_plain_ops(name) or bool(_FUNCTIONS.fullmatch(name))
    # For a chain of calls that begins at an imported name, `function_name` gives None.
    if name := function_name(call):
        if name in ("zip", "enumerate"):  # Its result can be read only once.
            return not is_eager and isinstance(call.parent, cst.For | cst.CompFor)
        return name in (("len", "int") if is_eager else _BUILTINS)
    methods = (*STAGES, "cache") if is_eager else _METHODS
    return isinstance(call.node.func, cst.Attribute) and index.called_name(call.node) in methods
