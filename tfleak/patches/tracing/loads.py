"""Loads a saved model once, where a loop loaded it in each iteration."""

import libcst as cst

from tfleak.patches.candidate import Candidate
from tfleak.patches.program import Program
from tfleak.patches.tracing import changes
from tfleak.patches.tracing.api import tensorflow_name
from tfleak.patches.tracing.editor import Editor, call
from tfleak.patches.tracing.loops import means_the_same, move_before_loop, runs_once
from tfleak.source import callers, index
from tfleak.source.document import CannotEdit
from tfleak.source.flow import Flow, function_name, method_called_on
from tfleak.source.origins import Held
from tfleak.source.uses import Use, is_binding, where

_LOADERS = ("saved_model.load", "keras.models.load_model", "keras.saving.load_model")
_SAVERS = ("save", "save_model", "export")
# Calls that may replace a model's files, by the last part of their names or by their modules.
_WRITERS = (*_SAVERS, "save_weights", "fit", "rename", "symlink", "symlink_to", "chdir", "system")
_WRITING_MODULES = ("shutil.", "subprocess.", "tensorflow.io.gfile.", "os.replace", "tarfile.")
_CHANGES_MODEL = "{} may change the model, which each load used to undo."
_INFERENCE = ("predict", "predict_on_batch", "serve", "evaluate")


def load_once(program: Program, load: Use) -> Candidate:
    """Return the patch that moves a load before its loop, or else remembers its last result."""
    if tensorflow_name(load) not in _LOADERS:
        raise CannotEdit("the model is loaded by a call that tfleak does not know")
    editor = Editor(load.document)
    if runs_once(program, changes.function_around(load)) and move_before_loop(
        program, editor, load
    ):
        summary = f"Move the load at {where(program, load)} before the loop."
    else:
        _cache(editor, load)
        summary = f"Keep the model that {where(program, load)} loads, until its path changes."
    risk = (
        _find_other_use(program, load) or _find_own_state(program) or _find_rewrite(program, load)
    )
    argument = (
        "The job only calls the model, and saves it before the first load and never between two."
    )
    return Candidate(
        summary=summary, texts=editor.texts(), argument=None if risk else argument, risk=risk
    )


def _cache(editor: Editor, load: Use) -> None:
    """Load through a new function that remembers its last result."""
    node = load.node
    assert isinstance(node, cst.Call)
    options = node.args[1:]
    are_literal = all(
        isinstance(option.value, cst.SimpleString)
        or index.last_name(option.value) in ("True", "False")
        for option in options
    )
    if not index.positional_arguments(node) or not are_literal:
        raise CannotEdit("the load has other arguments than a path")
    *_, statement, _module = load.document.ancestors(node)
    if not load.document.imported_names(node.func) or not means_the_same(
        _root(load), load.at(statement)
    ):
        raise CannotEdit("the loader is imported inside a function")
    name = editor.new_name("load_model", "load_model_once")
    decorator = editor.imported("functools", "lru_cache", statement)
    inner = node.with_changes(args=[cst.Arg(cst.Name("path")), *options], lpar=[], rpar=[])
    inner = inner.with_changes(whitespace_before_args=cst.SimpleWhitespace(""))
    function = cst.FunctionDef(
        cst.Name(name),
        cst.Parameters([cst.Param(cst.Name("path"))]),
        cst.IndentedBlock([cst.SimpleStatementLine([cst.Return(inner)])]),
        [cst.Decorator(cst.parse_expression(f"{decorator}(maxsize=1)"))],
    )
    editor.insert_before(statement, function)
    editor.change(node, lambda old: call(name, old.args[0].value))


def _root(load: Use) -> Use:
    assert isinstance(load.node, cst.Call)
    return load.at(index.find_all(load.node.func, cst.Name)[0])


def _find_other_use(program: Program, load: Use) -> str | None:
    """Return a sentence on code that may do more with the model than compute its outputs."""

    def part_of(use: Use) -> cst.CSTNode | None:
        is_part = isinstance(use.parent, cst.Attribute) and not method_called_on(use)
        return use.parent if is_part and not is_binding(use.at(use.parent)) else None  # type: ignore[arg-type]

    for end in Flow(program, [Held(load)], part_of).ends:
        use = end.use
        call = method_called_on(use)
        if call and index.called_name(call) not in _INFERENCE and not _is_exported(program, call):
            call = None
        if isinstance(use.parent, cst.Call) and use.parent.func is use.node:
            call = use.parent
        training = index.keyword_argument(call, "training") if call else None
        if call is None or (training and index.last_name(training) != "False"):
            return _CHANGES_MODEL.format(where(program, use))
    return None


def _is_exported(program: Program, call: cst.Call) -> bool:
    """Return whether a call has the name of one of the user's `tf.function`s."""
    name = index.called_name(call) or ""
    for document in program.documents_mentioning(name):
        for node in document.find_all(cst.FunctionDef):
            if node.name.value == name and "function" in callers.decorator_names(node):
                return True
    return False


def _find_own_state(program: Program) -> str | None:
    """Return a sentence on a method that may make a model change itself when it is called."""
    for document in program.documents_mentioning("assign"):
        for node in document.find_all(cst.Call):
            is_assignment = (index.called_name(node) or "").startswith("assign")
            if is_assignment and document.enclosing(node, cst.ClassDef):
                return _CHANGES_MODEL.format(where(program, Use(document, node)))
    return None


def _find_rewrite(program: Program, load: Use) -> str | None:
    """Return a sentence on how the model's files may differ from one load to the next."""
    period = changes.Period(program, [load])
    is_own = False
    for document in map(program.document, program.texts):
        for node in document.find_all(cst.Call):
            call, called = Use(document, node), index.called_name(node)
            name = function_name(call) or ""
            may_write = called in _WRITERS or name.startswith(_WRITING_MODULES)
            if not may_write or name.startswith("numpy."):
                continue
            if period.includes(call):
                return f"{where(program, call)} may replace the model that the job now keeps."
            is_own = is_own or (called in _SAVERS and not period.has_begun(call))
    if is_own:
        return None
    return "If another process replaces the model's files, the job will keep the old model."
