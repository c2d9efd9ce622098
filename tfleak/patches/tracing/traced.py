"""Matches what was recorded of a traced function to its source."""

from collections.abc import Sequence
from dataclasses import dataclass

import libcst as cst

from tfleak.analysis import Process, RepeatedCall
from tfleak.patches.candidate import Problem
from tfleak.patches.program import Program
from tfleak.patches.tracing import changes, reuse
from tfleak.patches.tracing.api import tensorflow_name
from tfleak.recording.events import Argument, Frame
from tfleak.report.fixes import Site
from tfleak.source import callers, definitions, index
from tfleak.source.document import CannotEdit, Document
from tfleak.source.origins import origins_of
from tfleak.source.uses import Use


@dataclass(frozen=True)
class Traced:
    """A function of the user's that was traced many times."""

    program: Program
    function: Use  # its `def` or lambda
    calls: Sequence[Use] = ()  # those that traced it, and that call it directly
    arguments: Sequence[Argument] = ()  # those that differed from one trace to the next
    has_random_ops: bool | None = None
    varying_dtypes: Sequence[str] = ()

    @property
    def name(self) -> str:
        """The function in words, for the middle of a sentence."""
        node = self.function.node
        return f"`{node.name.value}`" if isinstance(node, cst.FunctionDef) else "the lambda"

    def find_risk_of_reuse(self, passed: Sequence[str] = ()) -> str | None:
        mentions = changes.mentions_of(self.program, self.function)
        period = changes.Period(self.program, [*mentions, *self.calls])
        return reuse.find_risk(
            self.program, self.function, period.includes, self.has_random_ops, passed
        )


def process_of(problem: Problem) -> Process:
    evidence = problem.analysis.evidence_for(problem.finding)
    if evidence is None:
        raise CannotEdit("the process was not watched from inside")
    return evidence.process


def locate(problem: Problem, frame: Frame) -> tuple[Document, int]:
    """Return the file and line of a recorded frame."""
    return problem.program.locate(Site(process_of(problem).locations.file(frame), frame.line))


def find_traced(problem: Problem, site: Site | None) -> Traced:
    """Return the function that is defined, wrapped or called at a fix's site."""
    process, program = process_of(problem), problem.program

    def is_at_site(repeated: RepeatedCall) -> bool:
        assert repeated.traces and repeated.traces.defined
        frames = (repeated.frame, repeated.traces.defined, repeated.creating_call.frames[0])
        places = [(process.locations.file(frame), frame.line) for frame in frames]
        return site is not None and (site.file, site.line) in places

    own = [one for one in process.repeated_calls if one.traces and one.traces.defined]
    first = next(filter(is_at_site, own), None)
    if first is None or first.traces is None or first.traces.defined is None:
        raise CannotEdit("the traced function is a library's")
    traces = first.traces
    function = _function_at(*locate(problem, first.traces.defined), traces.function)
    calls: list[Use] = []
    for repeated in own:
        assert repeated.traces
        is_repeated = repeated is first or repeated.traces.arguments
        if repeated.traces.defined == traces.defined and is_repeated:
            document, line = locate(problem, repeated.frame)
            for node in document.nodes_at(line, cst.Call):
                call = Use(document, node)
                if call not in calls and function in functions_behind(program, call.at(node.func)):
                    calls.append(call)
    return Traced(
        program,
        function,
        calls,
        traces.arguments,
        traces.has_random_ops,
        traces.varying_dtypes or (),
    )


def functions_behind(program: Program, callee: Use) -> list[Use]:
    """Return each `def` or lambda that calling an expression may run, through any `tf.function`.

    Whatever else it may run is in the list too, as the expression that makes it.
    """
    functions = []
    pending = [callee]
    for current in pending:  # It grows while it is read.
        found = definitions.resolve(program, current.document, current.node)
        if found and isinstance(found.node, cst.FunctionDef):
            functions.append(Use(found.document, found.node))
            continue
        for origin in origins_of(program, current):
            use = origin.use
            wrapped = wrapped_by(use)
            if wrapped and wrapped not in pending:
                pending.append(wrapped)
            elif not wrapped:
                functions.append(
                    use.at(use.parent) if isinstance(use.parent, cst.FunctionDef) else use
                )
    return list(dict.fromkeys(functions))


def wrapped_by(call: Use) -> Use | None:
    """Return the `f` of `tf.function(f)`."""
    if not isinstance(call.node, cst.Call) or tensorflow_name(call) != "function":
        return None
    arguments = index.positional_arguments(call.node)
    function = arguments[0] if arguments else index.keyword_argument(call.node, "func")
    return call.at(function) if function else None


def decorator_of(function: Use) -> cst.Decorator | None:
    """Return a `def`'s `@tf.function`."""
    if not isinstance(function.node, cst.FunctionDef):
        return None
    names = callers.decorator_names(function.node)
    return function.node.decorators[names.index("function")] if "function" in names else None


def parameters_of(function: Use) -> list[cst.Param]:
    assert isinstance(function.node, changes.FUNCTIONS)
    declared = function.node.params
    return [*declared.posonly_params, *declared.params, *declared.kwonly_params]


def arguments_of(function: Use, call: cst.Call) -> dict[str, cst.Arg]:
    """Map the names of a function's parameters to the arguments of a call."""
    is_bound = isinstance(function.node, cst.FunctionDef) and callers.takes_instance(function)
    definition = definitions.Definition(function.document, function.node, is_bound)
    arguments = definitions.bind_arguments(call, definition)
    if arguments is not None:
        return arguments
    by_keyword = {argument.keyword.value: argument for argument in call.args if argument.keyword}
    names = [parameter.name.value for parameter in parameters_of(function)][int(is_bound) :]
    # After `*batch`, the last arguments are the last parameters, unless those have defaults.
    trailing = [argument for argument in call.args if not argument.keyword]
    if not by_keyword and not any(parameter.default for parameter in parameters_of(function)):
        for name, argument in zip(reversed(names), reversed(trailing), strict=False):
            if argument.star or isinstance(function.node.params.star_arg, cst.Param):  # type: ignore[attr-defined]
                break
            by_keyword[name] = argument
    return by_keyword


def _function_at(document: Document, line: int, name: str) -> Use:
    """Return the function whose code begins on a line, which may be that of its decorator."""
    found = []
    functions: list[cst.FunctionDef | cst.Lambda] = document.find_all(changes.FUNCTIONS)
    for node in functions:
        if isinstance(node, cst.Lambda):
            if name == "<lambda>" and document.line_of(node) == line:
                found.append(Use(document, node))
        elif node.name.value == name and line in map(document.line_of, (node, *node.decorators)):
            found.append(Use(document, node))
    if len(found) != 1:
        raise CannotEdit("the definition of the traced function was not found")
    return found[0]
