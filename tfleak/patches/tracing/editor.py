"""Collects the edits of one file, and moves statements together with their comments."""

from collections.abc import Callable, Sequence
from typing import Any

import libcst as cst

from tfleak.patches.tracing.long_lines import wrap_long_lines
from tfleak.source import imports, index
from tfleak.source.document import CannotEdit, Document
from tfleak.source.edits import with_last_argument

Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement
# It is given a node in which the inner edits have been made, and returns what takes its place.
Change = Callable[[Any], Any]

_PACKAGES = ("tensorflow", "tensorflow.compat.v1", "tensorflow.compat.v2")


class Editor:
    """Edits of a Document, which unlike those of `Document.edited` may be inside each other."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self._changes: dict[cst.CSTNode, list[Change]] = {}
        self._inserted: dict[cst.CSTNode, list[Statement]] = {}  # by the statement that follows
        self._removed: set[cst.CSTNode] = set()
        self._imports: dict[str | None, imports.ImportedName] = {}
        self._maybe_unused: set[str] = set()
        self._names = {name.value for name in document.find_all(cst.Name)}

    def change(self, node: cst.CSTNode, change: Change) -> None:
        self._changes.setdefault(node, []).append(change)

    def replace(self, node: cst.CSTNode, text: str) -> None:
        """Put the expression `text` in a node's place."""
        self.change(node, lambda _: cst.parse_expression(text))

    def wrap(self, node: cst.CSTNode, function: str, *more_arguments: str) -> None:
        """Make an expression the first argument of a new call."""
        self.change(node, lambda value: call(function, value, *more_arguments))

    def insert_before(self, statement: cst.CSTNode, new: Statement) -> None:
        self._inserted.setdefault(statement, []).append(new)

    def remove(self, statement: cst.CSTNode) -> None:
        self._removed.add(statement)

    def add_parameter(self, function: cst.CSTNode, calls: Sequence[cst.CSTNode], name: str) -> None:
        """Give a `def` or lambda a last parameter, and pass it the variable of the same name."""
        assert isinstance(function, cst.FunctionDef | cst.Lambda)
        declared = function.params
        has_extras = isinstance(declared.star_arg, cst.CSTNode) or declared.star_kwarg
        is_keyword_only = bool(has_extras or any(param.default for param in declared.params))
        self.change(declared, lambda old: _with_parameter(old, name, is_keyword_only))
        if isinstance(function, cst.Lambda):
            space = cst.SimpleWhitespace(" ")
            self.change(function, lambda old: old.with_changes(whitespace_after_lambda=space))
        for node in calls:
            self.change(node, lambda old: _with_variable(old, name, is_keyword_only))

    def edited(self, node: cst.CSTNode) -> Any:
        """Return a node with the edits that have been made inside it so far."""
        return node.visit(_Applier(self._changes, self._inserted, self._removed))

    def new_name(self, *choices: str) -> str:
        """Return the first of these names that the file does not use, or else a numbered one."""
        numbered = [f"{choices[0]}_{number}" for number in range(2, len(self._names) + 3)]
        name = next(name for name in (*choices, *numbered) if name not in self._names)
        self._names.add(name)
        return name

    def imported(self, module: str, member: str, at: cst.CSTNode) -> str:
        """Return how code at the node `at` writes a module's member. Import it if necessary."""
        name = imports.name_or_import(self.document, module, member, at)
        self._imports[name.missing_import] = name
        return name.text

    def tensorflow(self, member: str, at: cst.CSTNode) -> str:
        """Return how code at `at` writes something that all versions of the API have."""
        for package in _PACKAGES:
            if name := imports.existing_name(self.document, f"{package}.{member}", at):
                return name
        return self.imported("tensorflow", member, at)

    def drop_import_if_unused(self, module: str) -> None:
        """Remove the line `import module` if the edits leave nothing that uses it."""
        self._maybe_unused.add(module)

    def texts(self) -> dict[str, str]:
        """Return the file's new text, by its path."""
        module = self.edited(self.document.module)
        names = [name.value for name in index.find_all(module, cst.Name)]
        unused = [f"import {name}" for name in self._maybe_unused if names.count(name) == 1]
        body = [line for line in module.body if module.code_for_node(line).strip() not in unused]
        text = module.with_changes(body=body).code
        text = wrap_long_lines(self.document, text)
        for name in self._imports.values():
            text = name.imported_into(self.document.path, text)
        return {self.document.path: text}


def call(function: str, *arguments: cst.BaseExpression | str) -> cst.Call:
    values = []
    for argument in arguments:
        if isinstance(argument, str):
            values.append(cst.parse_expression(argument))
        else:
            values.append(without_parentheses(argument))
    return cst.Call(cst.parse_expression(function), [cst.Arg(value) for value in values])


def assignment(name: str, value: cst.BaseExpression | str) -> cst.SimpleStatementLine:
    """Return the statement `name = value`."""
    if isinstance(value, str):
        value = cst.parse_expression(value)
    statement = cst.SimpleStatementLine(
        [cst.Assign([cst.AssignTarget(cst.parse_expression(name))], value)]  # type: ignore[arg-type]
    )
    try:
        cst.parse_statement(cst.Module([statement]).code)
    except cst.ParserSyntaxError:  # It has line breaks, which were inside other parentheses.
        return assignment(name, value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()]))
    return statement


def without_parentheses(value: cst.BaseExpression) -> cst.BaseExpression:
    """Return an expression without the parentheses that it does not need as an argument."""
    spaces = [part.whitespace_after for part in value.lpar]
    spaces += [part.whitespace_before for part in value.rpar]
    has_layout = any(isinstance(space, cst.ParenthesizedWhitespace) for space in spaces)
    if has_layout or isinstance(value, cst.Tuple | cst.NamedExpr | cst.GeneratorExp | cst.Yield):
        return value
    return value.with_changes(lpar=[], rpar=[])


def line_around(document: Document, node: cst.CSTNode) -> Statement:
    """Return the statement that a node is in, if it has lines of its own in a block."""
    for outer in (node, *document.ancestors(node)):
        if isinstance(outer, cst.SimpleStatementSuite):
            break
        if isinstance(outer, cst.SimpleStatementLine):
            if len(outer.body) > 1:
                break
            return outer
        if isinstance(outer, cst.BaseCompoundStatement):
            if isinstance(document.parent(outer), cst.If):
                break  # It is an `elif`.
            return outer
    raise CannotEdit("the statement to move shares its line with another")


def _with_parameter(parameters: cst.Parameters, name: str, is_keyword_only: bool) -> cst.Parameters:
    declared = list(parameters.params)
    new = cst.Param(cst.Name(name))
    if is_keyword_only:
        return parameters.with_changes(kwonly_params=[*parameters.kwonly_params, new])
    if declared and declared[-1].comma is cst.MaybeSentinel.DEFAULT:
        # What follows the last parameter, such as a comment, goes after the comma.
        space = declared[-1].whitespace_after_param
        if not isinstance(space, cst.ParenthesizedWhitespace):
            space = cst.SimpleWhitespace(" ")
        declared[-1] = declared[-1].with_changes(
            comma=cst.Comma(whitespace_after=space), whitespace_after_param=cst.SimpleWhitespace("")
        )
    return parameters.with_changes(params=[*declared, new])


def _with_variable(call: cst.Call, name: str, is_keyword_only: bool) -> cst.Call:
    """Return a call with one more argument, which has a keyword only if it needs one."""
    new = cst.Arg(cst.Name(name))
    if is_keyword_only or any(argument.keyword or argument.star for argument in call.args):
        no_space = cst.SimpleWhitespace("")
        new = new.with_changes(keyword=cst.Name(name), equal=cst.AssignEqual(no_space, no_space))
    return with_last_argument(call, new)


class _Applier(cst.CSTTransformer):
    def __init__(
        self,
        changes: dict[cst.CSTNode, list[Change]],
        inserted: dict[cst.CSTNode, list[Statement]],
        removed: set[cst.CSTNode],
    ) -> None:
        super().__init__()
        self._changes = changes
        self._inserted = inserted
        self._removed = removed

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if isinstance(original_node, cst.Module | cst.IndentedBlock):
            updated_node = updated_node.with_changes(body=self._body(original_node, updated_node))
        for change in self._changes.get(original_node, ()):
            updated_node = change(updated_node)
        return updated_node

    def _body(self, block: cst.Module | cst.IndentedBlock, updated: Any) -> list[Statement]:
        """Return a block's statements after insertions and removals, with fitting blank lines."""
        around_def = 2 if isinstance(block, cst.Module) else 1
        body: list[Statement] = []
        spare = 0  # the blank lines before statements that have just been removed
        for position, (old, new) in enumerate(zip(block.body, updated.body, strict=True)):
            inserted = self._inserted.get(old, [])
            gap = max(spare, _blank_lines(new))
            if position and not body:
                gap = _blank_lines(block.body[0])
            group = inserted if old in self._removed else [*inserted, new]
            for statement in group:
                blanks = gap if statement is group[0] else 0
                if statement is new and inserted and isinstance(new, cst.BaseCompoundStatement):
                    blanks = gap
                is_near_def = any(
                    isinstance(one, cst.FunctionDef) for one in (statement, *body[-1:])
                )
                if inserted and body and is_near_def:
                    blanks = around_def
                body.append(_with_blank_lines(statement, blanks))
            spare = 0 if group or isinstance(old, cst.FunctionDef) else gap
        return body


def _blank_lines(statement: Any) -> int:
    """Return how many blank lines come before a statement and its comments."""
    lines: Sequence[cst.EmptyLine] = statement.leading_lines
    return next((count for count, line in enumerate(lines) if line.comment), len(lines))


def _with_blank_lines(statement: Statement, count: int) -> Statement:
    old = _blank_lines(statement)
    if old == count:
        return statement
    blanks = [cst.EmptyLine(indent=False)] * count
    return statement.with_changes(leading_lines=[*blanks, *statement.leading_lines[old:]])
