"""Where a rebuilt pipeline's data comes from: ranges, arrays, generators and files."""

import math
from dataclasses import replace

from tfleak.experiments.repro import elements
from tfleak.experiments.repro.draft import Original
from tfleak.experiments.repro.elements import INDEX, Element, Part
from tfleak.experiments.repro.flow import ENDLESS, Flow, source
from tfleak.experiments.repro.measures import Measures, positive
from tfleak.recording import events
from tfleak.recording.events import Node
from tfleak.report.words import MIB

_READERS = {
    "TFRecord": ("TFRecordDataset", "record_file"),
    "TextLine": ("TextLineDataset", "text_file"),
    "FixedLengthRecord": ("FixedLengthRecordDataset", "text_file"),
}
_LARGEST_FILE = 32 * MIB
_MOST_RECORDS = 100_000  # in one file
_MOST_FILES = 10_000


class Sources:
    """Each is given `need`: how many elements to have, if the recording does not tell."""

    def __init__(self, original: Original, measures: Measures) -> None:
        self._original, self._measures = original, measures
        self.setup: list[str] = []  # comes before the pipeline, and before any loop around it
        self.feeds: list[str] = []  # the entries of the initializer's feed_dict
        self._made = 0

    def indices(self, node: Node, name: str, need: int) -> Flow:
        process = self._original.process
        lengths = [process.arithmetic.cardinality(n) for n in process.topology.variants[node.id]]
        if events.ENDLESS in lengths:
            endless = source(name, "Dataset.range", 1000, element=INDEX, count=ENDLESS)
            return endless.then("repeat")
        count = min(max((int(n) for n in lengths if n and n > 0), default=need), 1 << 60)
        return source(name, "Dataset.range", count, element=INDEX, count=count)

    def arrays(self, node: Node, name: str, need: int, given: Flow | None) -> Flow:
        """`given` is the element that the enclosing function is called with."""
        measures, element = self._measures, self._measures.element(node)
        function = "Dataset.from_tensors" if node.op == "Tensor" else "Dataset.from_tensor_slices"
        if given and node.op == "TensorSlice" and _slices_into(given.element, element):
            rows = given.element[0].shape[0]
            flow = source(name, function, "element", element=element, count=rows)
            return replace(flow, element=elements.sliced(given.element), is_flat=False)
        each = elements.bytes_of(element)
        rows = 1 if node.op == "Tensor" else positive(node, "rows") or 0
        held = measures.held_bytes(node) // each
        if node.op == "Tensor":
            element = _shortened(element, measures.scaled(node, each, 1) / each)
        else:
            # One line may have made several datasets that exist together.
            several = measures.is_target(node) and held > 1.3 * rows
            rows = measures.scaled(node, held if several else rows or held or need, each)
        whole = element if node.op == "Tensor" else elements.stacked(element, rows)
        data = elements.as_tensors(whole) if given else self._data(node, whole)
        return source(name, function, data, element=element, count=rows)

    def generator(self, node: Node, name: str, need: int) -> Flow:
        wanted = self._measures.element(node)
        element = tuple(replace(part, layout="dense") for part in wanted)
        function = self._named("generate")
        self.setup += [
            "",
            f"def {function}():",
            f"    for _ in range({need}):",
            f"        yield {elements.as_arrays(element)}",
            "",
            "",
        ]
        signature = [f"output_signature={elements.as_specs(element)}"]
        if self._original.is_before(2, 4):
            signature = [elements.as_dtypes(element), elements.as_shapes(element)]
        return source(
            name, "Dataset.from_generator", function, *signature, element=element, count=need
        )

    def files(self, node: Node, reader: Node, name: str, need: int, files: int) -> Flow:
        """`node` is the whole of a file dataset, and `reader` its part that reads one file."""
        measures = self._measures
        dataset, writer = _READERS[reader.op]
        [part] = elements.fitted(
            [events.Component("string", None, [])],
            measures.bytes_in(node) or measures.bytes_out(node),
            None,
        )
        length = min(part.length, _LARGEST_FILE)
        records = min(math.ceil(need / files), _LARGEST_FILE // length, _MOST_RECORDS)
        arguments = [str(length + 1)] if reader.op == "FixedLengthRecord" else []
        if asked := positive(reader, "buffer_size"):
            buffer = measures.scaled(reader, asked, 1) if measures.is_target(reader) else asked
            buffer = min(buffer, self._original.room)
            arguments.append(f"buffer_size={buffer}")
            if measures.is_target(reader):  # only the part of a buffer that is filled is resident
                records = max(records, min(buffer // length + 1, 10 * _MOST_RECORDS))
        if node.op == "ParallelInterleave":
            at_once = positive(node, "cycle_length") or measures.usage(node).copies
            arguments.append(f"num_parallel_reads={min(at_once, _MOST_FILES)}")
        files = min(max(files, math.ceil(need / records)), _MOST_FILES)
        path = self._named("path")
        self.setup.append(f'{path} = {writer}("{path}", {records}, {length})')
        return source(
            name,
            dataset,
            path if files == 1 else f"[{path}] * {files}",
            *arguments,
            element=(Part("string", (), length=length),),
            count=records * files,
        )

    def _data(self, node: Node, whole: Element) -> str:
        is_fed = node.data_origin == "fed" and node.graph_mode
        is_fed = is_fed and all(part.layout == "dense" for part in whole)
        data = self._named("data")
        self.setup.append(f"{data} = {elements.as_arrays(whole)}")
        if not is_fed:
            return data
        self.setup.append(f"fed_{data} = {elements.as_placeholders(whole)}")
        # A session may share an array that it is fed, so the same one again would add nothing.
        self.feeds.append(f"fed_{data}: tf.nest.map_structure(np.copy, {data})")
        return f"fed_{data}"

    def _named(self, stem: str) -> str:
        self._made += 1
        return stem if self._made == 1 else f"{stem}{self._made}"


def is_reader(node: Node) -> bool:
    return node.op in _READERS


def _slices_into(whole: Element, row: Element) -> bool:
    return len(whole) == len(row) and all(
        (a.dtype, len(a.shape), a.shape[:1]) == (b.dtype, len(b.shape) + 1, whole[0].shape[:1])
        for a, b in zip(whole, row, strict=True)
    )


def _shortened(element: Element, share: float) -> Element:
    return tuple(
        replace(part, shape=(math.ceil(part.shape[0] * share), *part.shape[1:]))
        if part.shape
        else part
        for part in element
    )
