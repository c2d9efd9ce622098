"""Small edits that several kinds of patch need."""

import itertools
from collections.abc import Sequence

import libcst as cst

from tfleak.source import index
from tfleak.source.document import CannotEdit, Document

_NO_SPACE = cst.SimpleWhitespace("")


def find_argument(call: cst.Call, keyword: str, position: int | None) -> cst.Arg | None:
    """Return the argument that a call passes for a parameter, or None if it passes none.

    `position` is None for a keyword-only parameter. Raise CannotEdit if `*args` or `**kwargs` may
    be what passes it.
    """
    for argument in call.args:
        if argument.keyword and argument.keyword.value == keyword:
            return argument
    if position is not None and position < len(index.positional_arguments(call)):
        return call.args[position]
    if any(argument.star for argument in call.args):
        raise CannotEdit(f"`{keyword}` may be passed through `*` or `**`")
    return None


def with_argument(call: cst.Call, keyword: str, position: int | None, value: str) -> cst.Call:
    """Return the call with a parameter set to the source text `value`."""
    expression = cst.parse_expression(value)
    old = find_argument(call, keyword, position)
    if old:
        changed = old.with_changes(value=expression)
        return call.with_changes(args=[changed if arg is old else arg for arg in call.args])
    equal = cst.AssignEqual(whitespace_before=_NO_SPACE, whitespace_after=_NO_SPACE)
    return with_last_argument(call, cst.Arg(expression, cst.Name(keyword), equal))


def without_argument(call: cst.Call, keyword: str, position: int | None) -> cst.Call:
    """Return the call without its argument for a parameter, if it has one."""
    old = find_argument(call, keyword, position)
    if old is None:
        return call
    place = call.args.index(old)
    before, after = list(call.args[:place]), call.args[place + 1 :]
    if not old.keyword and after and not after[0].keyword:
        raise CannotEdit(f"other arguments follow `{keyword}` by position")
    if before and not after and "#" not in cst.Module([]).code_for_node(before[-1]):
        # The argument before it takes over the whitespace that closes the call.
        closing = {"comma": old.comma, "whitespace_after_arg": old.whitespace_after_arg}
        before[-1] = before[-1].with_changes(**closing)
    return call.with_changes(args=[*before, *after])


def with_last_argument(call: cst.Call, new: cst.Arg) -> cst.Call:
    """Return the call with one more argument, which is laid out like those before it."""
    if not call.args:
        return call.with_changes(args=[new])
    *others, last = call.args
    if isinstance(last.value, cst.GeneratorExp) and not last.value.lpar:
        brackets = {"lpar": [cst.LeftParen()], "rpar": [cst.RightParen()]}
        last = last.with_changes(value=last.value.with_changes(**brackets))

    # The whitespace before the closing parenthesis belongs to the last argument or to its comma.
    has_comma = isinstance(last.comma, cst.Comma)
    closing = last.whitespace_after_arg
    if isinstance(last.comma, cst.Comma):
        closing = last.comma.whitespace_after
    leading = call.whitespace_before_args
    if others and isinstance(others[-1].comma, cst.Comma):
        leading = others[-1].comma.whitespace_after

    separator: cst.BaseParenthesizableWhitespace = cst.SimpleWhitespace(" ")
    if isinstance(leading, cst.ParenthesizedWhitespace):
        # The argument gets its own line, and a comment stays on the line that it was about.
        line_end = cst.TrailingWhitespace()
        if isinstance(closing, cst.ParenthesizedWhitespace):
            line_end = closing.first_line
            closing = closing.with_changes(first_line=cst.TrailingWhitespace())
        separator = leading.with_changes(first_line=line_end, empty_lines=[])
    last = last.with_changes(
        comma=cst.Comma(whitespace_after=separator), whitespace_after_arg=_NO_SPACE
    )
    if has_comma:
        new = new.with_changes(comma=cst.Comma(whitespace_after=closing))
    else:
        new = new.with_changes(whitespace_after_arg=closing)
    return call.with_changes(args=[*others, last, new])


def unused_name(document: Document, choices: Sequence[str]) -> str:
    """Return the first of `choices` that the file does not use, with a number if it uses all."""
    used = {name.value for name in document.find_all(cst.Name)}
    numbered = (f"{choices[0]}_{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain(choices, numbered) if name not in used)
