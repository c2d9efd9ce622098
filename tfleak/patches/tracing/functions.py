"""Makes a `tf.function` once, where a loop or a function that is called often made it each time.

A variable that the function took from the code around it, and that is no longer in reach or no
longer the same in each call, becomes one of its parameters.
"""

from dataclasses import replace

import libcst as cst
from libcst import metadata

from tfleak.patches.candidate import Candidate
from tfleak.patches.tracing import changes, hidden_effects, numbers, reuse
from tfleak.patches.tracing.api import builds_plain_ops, tensorflow_name
from tfleak.patches.tracing.editor import Editor, assignment, line_around
from tfleak.patches.tracing.loops import loops_around, means_the_same, move_before_loop, runs_once
from tfleak.patches.tracing.number_uses import is_number
from tfleak.patches.tracing.traced import (
    Traced,
    decorator_of,
    functions_behind,
    wrapped_by,
)
from tfleak.recording.events import Argument, UserText
from tfleak.source import callers, index
from tfleak.source.document import CannotEdit
from tfleak.source.origins import origins_of
from tfleak.source.uses import Use, bindings_of, is_binding, scope_that_owns, uses_of, where


def hoist_function(traced: Traced, wrapper: Use | None) -> Candidate:
    """Return the patch for a decorated `def`, or for the call `wrapper` of `tf.function`."""
    if wrapper is None and decorator_of(traced.function) is None:
        raise CannotEdit(f"the call that wraps {traced.name} in `tf.function` was not found")
    if patch := _hoist_factory(traced, wrapper or traced.function):
        return patch
    move = _Move(traced, wrapper)
    summary = f"Make the `tf.function` at {where(traced.program, move.maker)} only once."
    risk = move.risk or move.traced.find_risk_of_reuse([*move.passed])
    patch = Candidate(
        summary=summary,
        texts=move.editor.texts(),
        argument=None if risk else f"The function {reuse.ARGUMENT}.",
        risk=risk,
    )
    if not move.changing_numbers:
        return patch
    # Each of their values would still need a trace of its own.
    second = numbers.pass_tensors(move.traced_after(patch), move.changing_numbers)
    names = " and ".join(f"`{name}`" for name in move.changing_numbers)
    summary = f"{summary.removesuffix('.')}, and pass {names} to it as a tensor."
    if risk:
        return replace(patch, summary=summary, texts=second.texts)
    return replace(second, summary=summary)


def _hoist_factory(traced: Traced, maker: Use) -> Candidate | None:
    """Return the patch for `step = make_step(model)`, if that only makes the `tf.function`."""
    program, factory = traced.program, changes.function_around(maker)
    if factory is None or not isinstance(factory.node, cst.FunctionDef) or factory.node.decorators:
        return None
    *statements, last = index.flatten(factory.node.body)
    for statement in statements:
        is_docstring = isinstance(getattr(statement, "value", None), cst.SimpleString)
        if not (is_docstring or isinstance(statement, cst.FunctionDef)):
            return None
    returned = last.value if isinstance(last, cst.Return) else None
    if returned is not maker.node and not isinstance(returned, cst.Name):
        return None
    calls = callers.callers_of(program, factory).calls
    for call in filter(loops_around, calls):
        editor = Editor(call.document)
        if move_before_loop(program, editor, call):
            risk = traced.find_risk_of_reuse()
            return Candidate(
                summary=f"Make the `tf.function` at {where(program, call)} before the loop.",
                texts=editor.texts(),
                argument=None if risk else f"The function {reuse.ARGUMENT}.",
                risk=risk,
            )
    return None


class _Move:
    """Moves the `def`, the wrapping call, or both."""

    def __init__(self, traced: Traced, wrapper: Use | None) -> None:
        self._program = traced.program
        self.maker = wrapper or traced.function
        self.editor = Editor(self.maker.document)
        self.risk: str | None = None
        self.passed: dict[str, Use] = {}  # the new parameters, each with one of its reads
        self.changing_numbers: list[str] = []
        self._function = traced.function
        self._wrapper = wrapper
        self._calls = self._find_calls()
        self.traced = replace(traced, calls=self._calls or traced.calls)

        outer = changes.function_around(self.maker)
        loops = loops_around(self.maker)
        if outer and not (loops and runs_once(self._program, outer)):
            self._leave(self._top_level_statement(), is_function=True)
        elif loops:
            self._leave(loops[0], is_function=False)
        else:
            raise CannotEdit("the `tf.function` is not made in a `for` or `while` loop")

    def traced_after(self, patch: Candidate) -> Traced:
        """Return the function as it is in the patched program."""
        program = self._program.with_texts(patch.texts)
        document = program.document(self.maker.document.path)
        calls = [
            Use(document, node)
            for node in document.find_all(cst.Call)
            if isinstance(node.func, cst.Name) and node.func.value == self._name
        ]
        assert isinstance(calls[0].node, cst.Call)
        function = functions_behind(program, calls[0].at(calls[0].node.func))[0]
        # Whether they are integers shows in the dtypes of the recorded constants.
        arguments = [Argument(UserText(name), "number", 0, []) for name in self.changing_numbers]
        return replace(
            self.traced, program=program, function=function, calls=calls, arguments=arguments
        )

    def _find_calls(self) -> list[Use] | None:
        """Return the calls of the `tf.function`, or None if something else is done with it."""
        variable = self._variable()
        mentions = uses_of(self._program, variable) if variable else [self.maker]
        calls = []
        for use in mentions:
            if isinstance(use.parent, cst.Call) and use.parent.func is use.node:
                calls.append(use.at(use.parent))
            elif use != variable:
                return None
        return calls if all(use.document is self.maker.document for use in calls) else None

    def _variable(self) -> Use | None:
        """Return the name that the `tf.function` is given."""
        if isinstance(self.maker.node, cst.FunctionDef):
            return self.maker.at(self.maker.node.name)
        target = changes.target_of(self.maker)
        return target if target and isinstance(target.node, cst.Name) else None

    def _top_level_statement(self) -> Use:
        *_, statement, _module = self.maker.document.ancestors(self.maker.node)
        return self.maker.at(statement)

    def _leave(self, outer: Use, is_function: bool) -> None:
        """Put the definition before `outer`, which is a loop, or a top-level `def` or class."""
        moved = [self.maker]
        is_inner_def = changes.contains(outer, self._function) and self._function != self.maker
        if is_inner_def and isinstance(self._function.node, cst.FunctionDef):
            if callers.class_of_method(self._function):
                self._decorate_method()
                return
            moved.insert(0, self._function)
        for part in moved:
            self._check_names(part, moved, outer, is_function)
        self._pass_variables()
        for part in moved:
            self._move(part, outer, is_function)

    def _check_names(self, part: Use, moved: list[Use], outer: Use, is_function: bool) -> None:
        """Sort out the names that moved code reads: each is still right, or must be passed."""
        body = getattr(self._function.node, "body", None)
        evaluated = [part, *map(part.at, getattr(part.node, "decorators", ()))]
        for use in (use for code in evaluated for use in changes.names_read(code)):
            if not isinstance(use.node, cst.Name):
                continue
            bindings = bindings_of(self._program, use)
            bindings = [one for one in bindings if not any(changes.contains(m, one) for m in moved)]
            is_global = isinstance(scope_that_owns(use), metadata.GlobalScope)
            is_in_body = body is not None and changes.contains(use.at(body), use)
            if is_function:
                loops = [loop for one in bindings for loop in loops_around(one)]
                is_lost = not is_global or any(self._repeats_maker(loop) for loop in loops)
                is_late = is_global and any(one.line > outer.line for one in bindings)
            else:
                is_lost, is_late = any(changes.contains(outer, one) for one in bindings), False
            if bindings and is_lost and is_in_body:
                self.passed.setdefault(use.node.value, use)
            elif bindings and (is_lost or is_late) and not is_in_body:
                raise CannotEdit(f"`{use.code}` is not yet known where the `tf.function` must go")

    def _repeats_maker(self, loop: Use) -> bool:
        return changes.may_run_within(self._program, [loop], self.maker)

    def _pass_variables(self) -> None:
        if not self.passed:
            return
        first = next(iter(self.passed))
        if not self._calls or "input_signature" in self.maker.code:
            raise CannotEdit(f"the function reads `{first}`, which cannot simply be passed to it")
        for name, use in self.passed.items():
            self._check_passed(name, use)
            for call in self._calls:
                if not means_the_same(use, call):
                    raise CannotEdit(f"`{name}` means something else where the function is called")
            self.editor.add_parameter(
                self._function.node, [call.node for call in self._calls], name
            )

    def _check_passed(self, name: str, use: Use) -> None:
        """Note what passing a variable changes: an array becomes a tensor, and an object a key."""
        program = self._program
        origins = [origin.use for origin in origins_of(program, use)]
        if is_number(self.traced, use):
            is_literal = all(isinstance(origin.node, cst.BaseNumber) for origin in origins)
            if not (is_literal and len(origins) == 1):
                self.changing_numbers.append(name)
        elif name != "self" and not all(changes.is_object(program, origin) for origin in origins):
            self.risk = (
                f"`{name}` becomes an argument, and may be an array that turns into a tensor."
            )
        elif maker := next(filter(self._makes_new_object, self._makers_of(origins)), None):
            self.risk = (
                f"{where(program, maker)} makes a new `{name}` each time. The function would be"
                " traced for each, and may make variables only in its first trace."
            )
        if any(is_binding(one) and changes.contains(self._function, one) for one in origins):
            raise CannotEdit(f"the function sets `{name}`")
        # An old trace read the value at its first call, and now each call passes the current one.
        for binding in bindings_of(program, use):
            is_after_maker = binding.line > self.maker.line
            is_alongside = changes.function_around(binding) == changes.function_around(self.maker)
            if is_alongside and is_after_maker and self._is_between_calls(binding):
                self.risk = f"{where(program, binding)} sets `{name}`, which the old trace ignored."

    def _makers_of(self, origins: list[Use]) -> list[Use]:
        """Return these origins, with the calls of a class in place of a method's `self`."""
        makers = []
        for origin in origins:
            cls = hidden_effects.class_of_self(origin)
            makers += callers.callers_of(self._program, cls).calls if cls else [origin]
        return makers

    def _makes_new_object(self, origin: Use) -> bool:
        """Return whether a model or another object is made as often as the `tf.function` is."""
        program = self._program
        name = tensorflow_name(origin)
        if name and name.islower() and (builds_plain_ops(name) or name.startswith("random.")):
            return False  # It is a tensor, and one trace serves all of its shape.
        outer = changes.function_around(self.maker)
        is_alongside = outer is not None and changes.may_run_within(program, [outer], origin)
        if is_alongside and not runs_once(program, outer):
            return True
        for document in map(program.document, program.texts):
            for node in document.find_all((cst.For, cst.While, cst.BaseComp)):
                loop = Use(document, node)
                if self._repeats_maker(loop) and changes.may_run_within(program, [loop], origin):
                    return True
        return False

    def _is_between_calls(self, binding: Use) -> bool:
        """Return whether a variable may be set between two calls of the same `tf.function`."""
        calls = self._calls or []
        inner = {loop for call in calls for loop in loops_around(call)} - {
            *loops_around(self.maker)
        }
        lines = [call.line for call in calls]
        return min(lines) <= binding.line < max(lines) or not inner.isdisjoint(
            loops_around(binding)
        )

    def _move(self, part: Use, outer: Use, is_function: bool) -> None:
        editor = self.editor
        variable = self._variable()
        if isinstance(part.node, cst.FunctionDef):
            variable = part.at(part.node.name)
        if variable is None:
            wrapped = wrapped_by(part)
            name = (index.last_name(wrapped.node if wrapped else None) or "function").lstrip("_")
            self._name = editor.new_name(f"traced_{name}")
            editor.insert_before(outer.node, assignment(self._name, editor.edited(part.node)))
            editor.replace(part.node, self._name)
            return

        self._name = variable.code
        if len(bindings_of(self._program, variable)) > 1:
            raise CannotEdit(f"`{self._name}` is set in more than one place")
        if is_function and self._name in scope_that_owns(variable).globals:
            # The file already has a global, or Python a built-in, of this name.
            self._name = editor.new_name(f"traced_{self._name}")
            for use in uses_of(self._program, variable):
                editor.replace(use.node, self._name)
        statement = line_around(part.document, part.node)
        editor.insert_before(outer.node, editor.edited(statement))
        editor.remove(statement)

    def _decorate_method(self) -> None:
        """Turn `tf.function(self.step)` into `self.step`, and decorate that method."""
        wrapper, method = self.maker, self._function
        assert isinstance(wrapper.node, cst.Call) and isinstance(method.node, cst.FunctionDef)
        mentions = uses_of(self._program, wrapped_by(wrapper) or wrapper)
        if len(mentions) != 2 or method.node.decorators or len(wrapper.node.args) > 1:
            raise CannotEdit(f"{self.traced.name} is also used without this `tf.function`")
        decorator = cst.Decorator(wrapper.node.func)
        self.editor.change(method.node, lambda old: old.with_changes(decorators=[decorator]))
        self.editor.change(wrapper.node, lambda old: old.args[0].value)
