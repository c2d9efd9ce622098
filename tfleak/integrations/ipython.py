"""The IPython extension: `%load_ext tfleak` registers the cell magic `%%tfleak`."""

import ast
import contextlib
import re
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

import tfleak
from tfleak.agent.notebook.cells import blank_lines_before
from tfleak.agent.tensorflow import dataset_origins
from tfleak.integrations.cells import cell_sources

_OPTIONS = re.compile(r"\s*(?:--min-retained[= ]\s*['\"]?(.+?)['\"]?)?\s*")

_while_loaded = contextlib.ExitStack()


def load(shell: Any) -> None:
    def magic(options: str, body: str) -> Any:
        """Run the cell, and report what holds its memory.

        %%tfleak [--min-retained SIZE]
        """
        __tracebackhide__ = True
        return _run_cell(shell, options, body)

    shell.register_magic_function(magic, "cell", "tfleak")
    _while_loaded.enter_context(dataset_origins.track())


def unload(shell: Any) -> None:
    shell.magics_manager.magics["cell"].pop("tfleak", None)
    _while_loaded.close()


def _run_cell(shell: Any, options: str, body: str) -> Any:
    """Run and watch the cell. Return its last expression's value, for IPython to show as usual."""
    __tracebackhide__ = True
    match = _OPTIONS.fullmatch(options)
    if not match:
        raise UsageError("%%tfleak takes only --min-retained SIZE.")
    try:
        watching = tfleak.watch(min_retained=match[1])
    except ValueError as error:
        raise UsageError(str(error)) from None
    statements, last_expression = _compile_cell(shell, body)
    # The report is displayed after the watch has ended, even if the cell raises an exception.
    with contextlib.ExitStack() as afterwards, watching:
        afterwards.callback(lambda: display(watching.report))
        exec(statements, shell.user_global_ns, shell.user_ns)
        if last_expression is None:
            return None
        return eval(last_expression, shell.user_global_ns, shell.user_ns)


def _compile_cell(shell: Any, body: str) -> tuple[CodeType, CodeType | None]:
    """Compile the cell's statements and, separately, a last expression whose value is shown."""
    __tracebackhide__ = True
    # Pad the source so that its lines keep their numbers, below the magic's own line.
    source = "\n" * (1 + blank_lines_before(body)) + shell.transform_cell(body)
    cell_number = max(cell_sources(shell), default=0)
    file = shell.compile.cache(source, cell_number, raw_code=source)
    tree = shell.transform_ast(shell.compile.ast_parse(source, file))
    ends_in_expression = tree.body and isinstance(tree.body[-1], ast.Expr)
    if not ends_in_expression or body.rstrip().endswith(";"):
        return shell.compile(tree, file, "exec"), None
    last_expression = ast.Expression(tree.body.pop().value)
    return shell.compile(tree, file, "exec"), shell.compile(last_expression, file, "eval")
