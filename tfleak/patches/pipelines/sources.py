"""Keeps the data of `from_tensor_slices` off the GPU, or out of TensorFlow altogether."""

import libcst as cst

from tfleak.patches.candidate import Candidate
from tfleak.patches.pipelines.recorded import Run
from tfleak.patches.pipelines.rewrite import Rewrite
from tfleak.report.fixes import BuildOnCpu, StreamData
from tfleak.source import imports, index, uses, writes
from tfleak.source.document import CannotEdit
from tfleak.source.edits import find_argument
from tfleak.source.uses import Use

# These build a stage and compute nothing, so the device that they are called under does not matter.
_LAZY_METHODS = (
    "batch", "padded_batch", "shuffle", "repeat", "take", "skip", "shard", "cache", "prefetch",
    "map", "filter", "len",
)  # fmt: skip
_FIRST_WITH_SIGNATURES = (2, 4)  # the TensorFlow whose `from_generator` has `output_signature`
# A dataset that runs Python cannot be saved, or sent to another process.
_NEEDS_A_GRAPH = ("distribute", "Checkpoint", "snapshot", "data.experimental.service")


def build_on_cpu(run: Run, fix: BuildOnCpu) -> Candidate:
    link = run.link_at(fix.site)
    document, statement = link.document, link.statement
    line = document.parent(statement)
    if not isinstance(statement, cst.Assign | cst.AnnAssign | cst.Return):
        raise CannotEdit(f"{link.mention(run.program)} is not in an assignment or a `return`")
    if not isinstance(line, cst.SimpleStatementLine) or len(line.body) > 1:
        raise CannotEdit(f"{link.mention(run.program)} shares its line with another statement")
    device = imports.name_or_import(document, "tensorflow", "device", link.call)
    block = cst.ensure_type(cst.parse_statement(f'with {device.text}("CPU"):\n pass'), cst.With)
    body = cst.IndentedBlock([line.with_changes(leading_lines=[])])
    edited = document.edited(
        {line: block.with_changes(body=body, leading_lines=line.leading_lines)}
    )
    texts = {document.path: device.imported_into(document.path, edited)}
    summary = f"Build {link.mention(run.program)} on the CPU."

    for call in index.find_all(statement, cst.Call, skip=(cst.Lambda,)):
        is_numpy = any(name.startswith("numpy.") for name in document.imported_names(call.func))
        if call is not link.call and not is_numpy and index.called_name(call) not in _LAZY_METHODS:
            name = index.called_name(call)
            risk = f"`{name}` would run on the CPU too, and may round differently."
            return Candidate(summary=summary, texts=texts, risk=risk, saving=fix.saving)
    argument = "The statement only builds a dataset, whose stages run on the CPU in any case."
    return Candidate(summary=summary, texts=texts, argument=argument, saving=fix.saving)


def stream(run: Run, fix: StreamData) -> Candidate:
    """Return the edit that reads the rows of NumPy arrays through `from_generator`."""
    link, node = run.link_at(fix.site), run.node_at(fix.site)
    mention = link.mention(run.program)
    is_numeric = all(part.item_bytes for part in node.element)
    is_eager_slicing = link.name == "from_tensor_slices" and not node.graph_mode
    if not (is_eager_slicing and is_numeric and node.data_origin == "array"):
        raise CannotEdit(f"{mention} does not slice numeric NumPy arrays in eager mode")
    if run.tensorflow_version < _FIRST_WITH_SIGNATURES:
        raise CannotEdit("this TensorFlow's `from_generator` takes no signature")
    passed = find_argument(link.call, "tensors", 0)
    data = passed.value if passed else None
    parts = [part.value for part in data.elements] if isinstance(data, cst.Tuple) else [data]
    arrays = [Use(link.document, part) for part in parts if isinstance(part, cst.Name)]
    if not len(arrays) == len(parts) == len(node.element):
        raise CannotEdit(f"the arrays of {mention} do not each have a variable")
    tensorflow = imports.existing_name(link.document, "tensorflow", link.call)
    if tensorflow is None or not isinstance(link.call.func, cst.Attribute):
        raise CannotEdit(f"the file of {mention} does not import `tensorflow` itself")

    names = [array.code for array in arrays]
    specs = [f"{tensorflow}.TensorSpec({name}.shape[1:], {name}.dtype)" for name in names]
    step = link.document.module.default_indent
    if isinstance(data, cst.Tuple):
        rows = f"zip({', '.join(names)})"
        signature = ["output_signature=(", *(f"{step}{spec}," for spec in specs), "),"]
    else:
        rows = names[0]
        signature = [f"output_signature={specs[0]},"]
    lines = [
        f"{link.document.code(link.receiver)}.from_generator(",
        *(step + line for line in (f"lambda: {rows},", *signature)),
        f").apply({tensorflow}.data.experimental.assert_cardinality(len({names[0]})))",
    ]
    rewrite = Rewrite(run.program)
    rewrite.replace_with_lines(Use(link.document, link.call), lines)
    summary = f"Stream the arrays of {mention} with `from_generator`."
    if risk := _risk_of_streaming(run, arrays):
        return Candidate(summary=summary, texts=rewrite.texts(), risk=risk, saving=fix.saving)
    argument = "Nothing changes the arrays, so the generator gives the rows that the copy had."
    return Candidate(summary=summary, texts=rewrite.texts(), argument=argument, saving=fix.saving)


def _risk_of_streaming(run: Run, arrays: list[Use]) -> str | None:
    for word in _NEEDS_A_GRAPH:
        if run.program_mentions(word):
            return f"The program uses `{word}`, which may not work with a generator."
    for array in arrays:
        mentions = uses.uses_of(run.program, array)
        deletions = (use for use in mentions if use.document.enclosing(use.node, cst.Del))
        if change := next(deletions, None) or writes.find_change(run.program, array):
            place = uses.where(run.program, change)
            return f"The dataset would see any change to `{array.code}`, such as at {place}."
    return None
