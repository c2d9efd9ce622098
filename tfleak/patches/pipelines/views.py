"""Makes a stage give copies of its slices, so that a later buffer does not keep their parents."""

import libcst as cst

from tfleak.patches.candidate import Candidate
from tfleak.patches.pipelines import flow
from tfleak.patches.pipelines.flow import Link
from tfleak.patches.pipelines.recorded import Run
from tfleak.patches.pipelines.rewrite import Piece, Rewrite
from tfleak.report.fix_wording import mention
from tfleak.report.fixes import CopyViews, Site, Slicer
from tfleak.source import definitions, imports, index, uses
from tfleak.source.document import CannotEdit
from tfleak.source.edits import find_argument, unused_name
from tfleak.source.uses import Use

_SLICER = "from_tensor_slices"
# These can return a part of their input's buffer.
_SLICING_CALLS = (
    "slice", "strided_slice", "random_crop", "stateless_random_crop", "central_crop",
    "crop_to_bounding_box",
)  # fmt: skip
# These return all of their input's buffer.
_SHARING_CALLS = ("reshape", "identity", "squeeze", "expand_dims")


def copy_views(run: Run, fix: CopyViews) -> Candidate:
    assert fix.site
    if fix.slicer is Slicer.UNKNOWN:
        raise CannotEdit("the stage that makes the views is not known")
    if fix.slicer is Slicer.FUNCTION:
        summary, texts, risk = _copy_in_function(run, run.link_at(fix.site))
        argument = "A copy has the same dtype, shape and values as the slice."
    else:
        summary, texts, risk = _unbatch(run, fix.site)
        argument = "`unbatch` gives the same slices in the same order, as copies."
    if any(part.layout != "dense" for part in run.node_at(fix.site).element):
        risk = "The elements have ragged or sparse parts, whose types may change."
    if risk:
        return Candidate(summary=summary, texts=texts, risk=risk, saving=fix.saving)
    return Candidate(summary=summary, texts=texts, argument=argument, saving=fix.saving)


# Slices from `from_tensor_slices`


def _unbatch(run: Run, site: Site) -> tuple[str, dict[str, str], str | None]:
    """Return the summary, the changed file and any risk, for `from_tensors(x).unbatch()`."""
    link = run.link_at(site)
    rewrite = Rewrite(run.program)
    place = run.program.location(link.document, link.line)
    summary = f"Slice with `from_tensors(...).unbatch()` at {place}, which copies."
    if link.name != _SLICER:
        passed = find_argument(link.call, "map_func", 0)
        function = passed.value if passed else None
        if not isinstance(function, cst.Attribute) or function.attr.value != _SLICER:
            raise CannotEdit(f"{mention(site)} does not name `{_SLICER}` itself")
        # AutoGraph cannot tell two lambdas on a line apart if their parameters are the same.
        name = unused_name(link.document, ["rows", "element"])
        owner = link.document.code(function.value)
        code = f"lambda {name}: {owner}.from_tensors({name}).unbatch()"
        rewrite.replace(Use(link.document, function), code)
        return summary, rewrite.texts(), None

    if not isinstance(link.call.func, cst.Attribute):
        raise CannotEdit(f"{mention(site)} is called through another name")
    rewrite.replace(Use(link.document, link.call.func.attr), "from_tensors")
    rewrite.paste_after(link, [Piece(".unbatch()")])
    risk = None
    if any(node.outer is None for node in run.nodes_of(link)) or _may_be_measured(run, link):
        risk = "After `unbatch`, TensorFlow may not know the length of the dataset."
    return summary, rewrite.texts(), risk


def _may_be_measured(run: Run, link: Link) -> bool:
    """Return whether the function that builds an inner dataset asks for a dataset's length."""
    function = link.document.enclosing(link.call, (cst.FunctionDef, cst.Lambda))
    if function is None:
        return True
    if any(name.value == "cardinality" for name in index.find_all(function, cst.Name)):
        return True
    assignment = flow.as_assignment(link.statement)
    if assignment is None or isinstance(function, cst.Lambda):
        return False
    mentions = uses.uses_of(run.program, Use(link.document, assignment[0]))
    return any(map(flow.asks_only_for_length, mentions))


# Slices from the function of a `map`


def _copy_in_function(run: Run, link: Link) -> tuple[str, dict[str, str], str | None]:
    """Return the summary, the changed file and any risk, for copying the slices that it returns."""
    program = run.program
    passed = find_argument(link.call, "map_func", 0)
    found = definitions.resolve(program, link.document, passed.value) if passed else None
    if not found or not isinstance(found.node, cst.FunctionDef | cst.Lambda):
        raise CannotEdit(f"the function of {link.mention(program)} is not in the job's own source")
    function = Use(found.document, found.node)
    results: list[cst.CSTNode | None] = [found.node.body]
    if isinstance(found.node, cst.FunctionDef):
        returns = index.find_all(found.node.body, cst.Return, skip=(cst.FunctionDef, cst.Lambda))
        results = [statement.value for statement in returns]
    parts = [function.at(part) for result in results if result for part in _leaves(result)]
    slices = [part for part in parts if _may_be_slice(run, part)]
    if not slices:
        raise CannotEdit(f"the function of {link.mention(program)} returns no slice directly")

    copier = imports.name_or_import(
        found.document, "tensorflow", "raw_ops.DeepCopy", slices[0].node
    )
    replacements: dict[cst.CSTNode, cst.CSTNode] = {}
    for part in slices:
        call = cst.ensure_type(cst.parse_expression(f"{copier.text}(x=part)"), cst.Call)
        replacements[part.node] = call.with_deep_changes(call.args[0], value=part.node)
    path = found.document.path
    texts = {path: copier.imported_into(path, found.document.edited(replacements))}

    risk = None
    if isinstance(found.node, cst.FunctionDef):
        for use in uses.uses_of(program, function.at(found.node.name)):
            call_around = use.document.parent(use.parent) if use.parent else None
            if not uses.is_binding(use) and index.called_name(call_around) != "map":
                place = uses.where(program, use)
                risk = f"{place} also uses the function, and `DeepCopy` has no gradient."
    return f"Copy the slices that {link.mention(program)} returns.", texts, risk


def _leaves(value: cst.CSTNode) -> list[cst.CSTNode]:
    """Return the expressions for the tensors in a tuple or dict that is written out."""
    if not isinstance(value, cst.Tuple | cst.Dict):
        return [value]
    written = [part for part in value.elements if isinstance(part, cst.Element | cst.DictElement)]
    return [leaf for part in written for leaf in _leaves(part.value)]


def _may_be_slice(run: Run, value: Use) -> bool:
    """Return whether an expression, or a variable's last value, is a slice of a tensor."""
    node = value.node
    if isinstance(node, cst.Name):
        bindings = [use for use in uses.bindings_of(run.program, value) if use.line < value.line]
        assigned = uses.assigned_value(bindings[-1]) if bindings else None
        return assigned is not None and _may_be_slice(run, value.at(assigned))
    if isinstance(node, cst.Subscript):
        return uses.string_value(index.subscript_index(node)) is None
    if isinstance(node, cst.Call) and node.args and index.called_name(node) in _SHARING_CALLS:
        return _may_be_slice(run, value.at(node.args[0].value))
    return index.called_name(node) in _SLICING_CALLS
