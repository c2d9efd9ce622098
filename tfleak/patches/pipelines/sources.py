"""Keeps the data of `from_tensor_slices` off the GPU, or out of TensorFlow altogether."""

import libcst as cst

from tfleak.patches.candidate import Candidate
from tfleak.patches.pipelines.flow import Link
from tfleak.patches.pipelines.recorded import Run
from tfleak.patches.pipelines.rewrite import Rewrite
from tfleak.report.fixes import BuildOnCpu, StreamData
from tfleak.report.words import MIB, round_down
from tfleak.source import imports, index, uses, writes
from tfleak.source.document import CannotEdit
from tfleak.source.edits import find_argument, unused_name
from tfleak.source.origins import origins_of
from tfleak.source.uses import Use

# These build a stage and compute nothing, so the device that they are called under does not matter.
_LAZY_METHODS = (
    "batch", "padded_batch", "shuffle", "repeat", "take", "skip", "shard", "cache", "prefetch",
    "map", "filter", "len",
)  # fmt: skip
# Each item of a generator costs a call of Python, so it yields about this many bytes of rows.
_CHUNK_BYTES = 2 * MIB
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
    tensorflow = imports.existing_name(link.document, "tensorflow", link.call)
    if tensorflow is None or not isinstance(link.call.func, cst.Attribute):
        raise CannotEdit(f"the file of {mention} does not import `tensorflow` itself")
    passed = find_argument(link.call, "tensors", 0)
    data = passed.value if passed else None
    parts = [part.value for part in data.elements] if isinstance(data, cst.Tuple) else [data]
    arrays = [Use(link.document, part) for part in parts if isinstance(part, cst.Name)]
    is_dict = isinstance(data, cst.Name) and _is_dict(run, arrays[0])
    if not is_dict and not len(arrays) == len(parts) == len(node.element):
        raise CannotEdit(f"the arrays of {mention} do not each have a variable")

    rows = round_down(max(_CHUNK_BYTES / (run.element_bytes(node) or _CHUNK_BYTES), 1))
    first = unused_name(link.document, ["first", "offset", "first_row"])
    key = unused_name(link.document, ["name", "key", "column"])
    value = unused_name(link.document, ["array", "values", "part"])
    names = [array.code for array in arrays]

    step = link.document.module.default_indent

    def for_each_array(template: str) -> list[str]:
        """Return lines of source for the data's structure, with the template for each array."""
        if is_dict:
            items = [
                f"{key}: {template.format(value)}",
                f"for {key}, {value} in {names[0]}.items()",
            ]
            return ["{", *(step + item for item in items), "}"]
        if isinstance(data, cst.Tuple):
            return ["(", *(f"{step}{template.format(name)}," for name in names), ")"]
        return [template.format(names[0])]

    length = f"len(next(iter({names[0]}.values())))" if is_dict else f"len({names[0]})"
    chunk = for_each_array(f"{{0}}[{first} : {first} + {rows}]")
    signature = for_each_array(tensorflow + ".TensorSpec((None, *{0}.shape[1:]), {0}.dtype)")
    signature[0] = f"output_signature={signature[0]}"
    signature[-1] += ","
    lines = [
        f"{link.document.code(link.receiver)}.from_generator(",
        f"{step}lambda: (",
        *(step * 2 + line for line in chunk),
        f"{step * 2}for {first} in range(0, {length}, {rows})",
        f"{step}),",
        *(step + line for line in signature),
        f").unbatch().apply({tensorflow}.data.experimental.assert_cardinality({length}))",
    ]
    rewrite = Rewrite(run.program)
    rewrite.replace_with_lines(Use(link.document, link.call), lines)
    summary = f"Stream the arrays of {mention} with `from_generator`."
    if risk := _risk_of_streaming(run, link, arrays):
        return Candidate(summary=summary, texts=rewrite.texts(), risk=risk, saving=fix.saving)
    argument = "Nothing changes the arrays, so the generator gives the rows that the copy had."
    return Candidate(summary=summary, texts=rewrite.texts(), argument=argument, saving=fix.saving)


def _is_dict(run: Run, variable: Use) -> bool:
    origins = [origin.use.node for origin in origins_of(run.program, variable)]
    return bool(origins) and all(isinstance(node, cst.Dict | cst.DictComp) for node in origins)


def _risk_of_streaming(run: Run, link: Link, arrays: list[Use]) -> str | None:
    nodes = run.nodes_of(link)
    for word in _NEEDS_A_GRAPH:
        if run.program_mentions(word):
            return f"The program uses `{word}`, which may not work with a generator."
    for array in arrays:
        is_all_seen = len(origins_of(run.program, array)) <= len(nodes)
        if not is_all_seen or any(node.data_origin != "array" for node in nodes):
            return f"`{array.code}` may not always be made of NumPy arrays."
        mentions = uses.uses_of(run.program, array)
        deletions = (use for use in mentions if use.document.enclosing(use.node, cst.Del))
        if change := next(deletions, None) or writes.find_change(run.program, array):
            place = uses.where(run.program, change)
            return f"The dataset would see any change to `{array.code}`, such as at {place}."
    return None
