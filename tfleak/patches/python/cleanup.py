"""Adds a statement that frees what the job has finished with."""

import libcst as cst

from tfleak.patches.candidate import Candidate, Problem
from tfleak.patches.program import Program
from tfleak.patches.python import keepers
from tfleak.report.fixes import DeleteReferrers, InsertCall
from tfleak.source import callers, imports, index, statements
from tfleak.source.document import CannotEdit
from tfleak.source.uses import Use, is_variable, scope_that_owns, uses_of, where

_LOOPS = (cst.For, cst.While)


def collect_garbage(problem: Problem, fix: InsertCall) -> Candidate:
    """Call `gc.collect()` at the start of each turn of the loop that makes the garbage."""
    program = problem.program
    if fix.site:
        statement = _statement_at(problem, fix)
    else:
        document, line = keepers.finding_line(problem)
        innermost = document.nodes_at(line, (cst.BaseSmallStatement, cst.BaseCompoundStatement))
        statement = _first_in_loop(problem, Use(document, innermost[-1]))
    document = statement.document
    collect = imports.name_or_import(document, "gc", "collect", statement.node)
    text = document.edited(statements.insert_before(document, statement.node, f"{collect.text}()"))
    texts = {document.path: collect.imported_into(document.path, text)}
    summary = f"Collect garbage before {where(program, statement)}."
    if doubt := keepers.why_lifetimes_matter(program):
        return Candidate(summary=summary, texts=texts, risk=f"Garbage goes sooner, and {doubt}.")
    argument = "A collection frees only objects that no code can reach."
    return Candidate(summary=summary, texts=texts, argument=argument)


def clear_session(problem: Problem, fix: InsertCall) -> Candidate:
    program = problem.program
    statement = _statement_at(problem, fix)
    document = statement.document
    own_keras = imports.existing_name(document, "keras.backend.clear_session", statement.node)
    clear = imports.ImportedName(own_keras) if own_keras else None
    clear = clear or imports.name_or_import(
        document, "tensorflow", "keras.backend.clear_session", statement.node
    )
    collect = imports.name_or_import(document, "gc", "collect", statement.node)
    calls = (f"{clear.text}()", f"{collect.text}()")
    text = document.edited(statements.insert_before(document, statement.node, *calls))
    text = collect.imported_into(document.path, clear.imported_into(document.path, text))
    return Candidate(
        summary=f"Clear Keras's session before {where(program, statement)}.",
        texts={document.path: text},
        risk="It resets Keras's global state, such as layers' names, seeds and the dtype policy.",
    )


def _statement_at(problem: Problem, fix: InsertCall) -> Use:
    """Return the first statement of the loop that runs the fix's site."""
    program = problem.program
    document, line = program.locate(fix.site)
    found = document.nodes_at(line, cst.BaseSmallStatement)
    if not found:
        raise CannotEdit(f"no statement can go before {program.location(document, line)}")
    return _first_in_loop(problem, Use(document, found[0]))


def _first_in_loop(problem: Problem, use: Use) -> Use:
    """Return the first statement of the nearest loop that runs some code, in it or in a caller."""
    program = problem.program
    pending = [use]
    for code in pending:  # It grows while it is read.
        outer = code.document.enclosing(code.node, (*_LOOPS, cst.FunctionDef))
        if isinstance(outer, _LOOPS):
            return code.at(index.flatten(outer.body)[0])
        if outer:
            calls = callers.callers_of(program, code.at(outer)).calls
            seen = [call for call in calls if where(program, call) in problem.finding.called_from]
            pending += [call for call in seen or calls if call not in pending]
    raise CannotEdit(f"tfleak cannot find the loop that runs {where(program, use)}")


def delete_referrers(program: Program, fix: DeleteReferrers) -> Candidate:
    """Add variables to the `del` at the fix's site. Raise CannotEdit if one may still be read."""
    document, line = program.locate(fix.site)
    found = document.nodes_at(line, cst.Del)
    if not found or document.enclosing(found[0], _LOOPS):
        raise CannotEdit(f"the `del` at {program.location(document, line)} may run more than once")
    deletion = Use(document, found[0])
    names = list(dict.fromkeys(variable.split("[")[0].split(".")[0] for variable in fix.variables))
    for name in names:
        _check_is_finished_with(program, deletion, name)
    added = f"del {', '.join(names)}"
    texts = {document.path: document.edited(statements.insert_after(document, found[0], added))}
    summary = f"Add `{added}` after {where(program, deletion)}."
    if doubt := keepers.why_lifetimes_matter(program):
        return Candidate(summary=summary, texts=texts, risk=f"Objects go sooner, and {doubt}.")
    return Candidate(summary=summary, texts=texts, argument="No later code uses what is deleted.")


def _check_is_finished_with(program: Program, deletion: Use, name: str) -> None:
    document = deletion.document
    scope = document.scope_of(deletion.node)
    always_set = []
    for outer in (deletion.node, *document.ancestors(deletion.node)):
        if isinstance(outer, (cst.BaseSmallStatement, cst.BaseCompoundStatement)):
            block = statements.siblings(document, outer)
            for earlier in block[: block.index(outer)]:
                if isinstance(earlier, cst.Assign):
                    always_set += [deletion.at(each) for each in index.walk(earlier.targets[0])]
    variables = [
        use
        for use in always_set
        if is_variable(use) and use.code == name and scope_that_owns(use) is scope
    ]
    if not variables:
        raise CannotEdit(f"`{name}` may have no value at {where(program, deletion)}")
    for use in uses_of(program, variables[0]):
        is_earlier = use.document is document and use.line < deletion.line
        is_deferred = document.scope_of(use.node) is not scope
        if not is_earlier or is_deferred or document.enclosing(use.node, cst.Del):
            raise CannotEdit(f"{where(program, use)} may still use `{name}`")
