"""Finds the loop that repeats a call, and moves a call that is the same each time out of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import libcst as cst

from tfleak.patches.program import Program
from tfleak.patches.tracing import changes
from tfleak.patches.tracing.editor import Editor, line_around
from tfleak.source import index
from tfleak.source.document import CannotEdit
from tfleak.source.flow import function_name
from tfleak.source.uses import Use, bindings_of, uses_of


def loops_around(use: Use) -> list[Use]:
    """Return the `for` and `while` statements around a node in its function, outermost first."""
    loops = []
    for outer in use.document.ancestors(use.node):
        if isinstance(outer, (*changes.FUNCTIONS, cst.ClassDef)):
            break
        if isinstance(outer, cst.For | cst.While):
            loops.append(use.at(outer))
    return loops[::-1]


@dataclass(frozen=True)
class Repetition:
    """A loop, and the function between it and the repeated code if there is one."""

    loop: Use
    helper: Use | None = None  # a `def` in the same file
    call: Use | None = None  # the helper's only call, which is in the loop


def repetitions_of(program: Program, use: Use) -> Sequence[Repetition]:
    """Return the loops that some code could be moved out of, the outermost first."""
    found = []
    helper = changes.function_around(use)
    if helper and isinstance(helper.node, cst.FunctionDef) and not helper.node.decorators:
        mention, *others = changes.mentions_of(program, helper) or [helper]
        is_direct = isinstance(mention.parent, cst.Call) and mention.parent.func is mention.node
        if is_direct and not others and mention.document is use.document:
            assert mention.parent
            call = mention.at(mention.parent)
            found = [Repetition(loop, helper, call) for loop in loops_around(mention)]
    found += [Repetition(loop) for loop in loops_around(use)]
    if not found:
        raise CannotEdit("the loop that repeats the call is too far from it")
    return found


def means_the_same(variable: Use, place: Use) -> bool:
    """Return whether a variable's name, if written at another place, means the same variable."""
    here, there = (use.document.scope_of(use.node) for use in (variable, place))
    assert here is not None and there is not None
    return here[variable.code] == there[variable.code]


def move_before_loop(program: Program, editor: Editor, call: Use) -> bool:
    """Move `name = call(...)` before the outermost loop that it can leave, if there is one."""
    loop = next((loop for loop in loops_around(call) if _can_leave(program, call, loop)), None)
    if loop:
        line = line_around(call.document, call.node)
        editor.insert_before(loop.node, line)
        editor.remove(line)
    return loop is not None


def _can_leave(program: Program, call: Use, loop: Use) -> bool:
    """Return whether `name = call(...)` runs in each iteration, always with the same arguments."""
    target = changes.target_of(call)
    line = call.document.enclosing(call.node, cst.SimpleStatementLine)
    if target is None or line is None or len(bindings_of(program, target)) > 1:
        return False
    blocks = [
        outer for outer in call.document.ancestors(line) if changes.contains(loop, call.at(outer))
    ]
    if not all(isinstance(outer, cst.IndentedBlock | cst.For | cst.While) for outer in blocks):
        return False
    if any(use.line < call.line for use in uses_of(program, target)):
        return False
    for inner in index.find_all(call.node, cst.Call)[1:]:
        if function_name(call.at(inner)) not in ("os.path.join", "str"):
            return False

    def is_in_loop(use: Use) -> bool:
        return changes.may_run_within(program, [loop], use) and not changes.contains(call, use)

    reads = changes.names_read(call)
    return not any(changes.find_change(program, use, is_in_loop) for use in reads)


def runs_once(program: Program, function: Use | None) -> bool:
    """Return whether a function has one call, which no loop repeats. None is a file's top level."""
    seen = []
    while function is not None:
        mentions = changes.mentions_of(program, function)
        if function in seen or len(mentions) != 1 or not changes.is_called(mentions[0]):
            return False
        if loops_around(mentions[0]) or mentions[0].document.enclosing(
            mentions[0].node, cst.BaseComp
        ):
            return False
        seen.append(function)
        function = changes.function_around(mentions[0])
    return True
