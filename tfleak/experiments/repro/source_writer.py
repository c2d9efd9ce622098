"""Writes the data sources of a rebuilt pipeline: ranges, arrays, generators and files."""

import math
from dataclasses import replace

from tfleak.experiments.repro import elements
from tfleak.experiments.repro.dataset_code import ENDLESS, DatasetCode, source
from tfleak.experiments.repro.elements import INDEX, Element, SyntheticTensor
from tfleak.experiments.repro.measurements import Measurements, positive_argument
from tfleak.experiments.repro.script import RecordedFinding
from tfleak.recording import events
from tfleak.recording.events import Node
from tfleak.report.words import MIB

_READERS = {
    "TFRecord": ("TFRecordDataset", "record_file"),
    "TextLine": ("TextLineDataset", "text_file"),
    "FixedLengthRecord": ("FixedLengthRecordDataset", "text_file"),
}
_LARGEST_FILE = 32 * MIB
_MAX_RECORDS = 100_000  # in one file
_MAX_RECORDS_TO_FILL_BUFFER = 10 * _MAX_RECORDS  # when the finding is about the read buffer
_MAX_FILES = 10_000
_MAX_RANGE = 1 << 60  # Dataset.range takes an int64


class SourceWriter:
    """Writes source datasets, and collects the setup code and feeds that they require.

    In every method, `need` is the number of elements to produce if the recording does not say.
    """

    def __init__(self, recorded: RecordedFinding, measurements: Measurements) -> None:
        self._recorded, self._measurements = recorded, measurements
        self.setup: list[str] = []  # code that goes before the pipeline and any loop around it
        self.feeds: list[str] = []  # the entries of the initializer's feed_dict
        self._names_used = 0

    def indices(self, node: Node, name: str, need: int) -> DatasetCode:
        """Write a Dataset.range that is as long as the recorded dataset."""
        process = self._recorded.process
        lengths = [process.exact_sizes.cardinality(n) for n in process.topology.variants[node.id]]
        if events.ENDLESS in lengths:
            endless = source(name, "Dataset.range", 1000, element=INDEX, count=ENDLESS)
            return endless.then("repeat")
        known_lengths = [int(length) for length in lengths if length and length > 0]
        count = min(max(known_lengths, default=need), _MAX_RANGE)
        return source(name, "Dataset.range", count, element=INDEX, count=count)

    def arrays(self, node: Node, name: str, need: int, given: DatasetCode | None) -> DatasetCode:
        """Write a from_tensors or from_tensor_slices dataset.

        Inside an interleave's function, `given` is the dataset whose elements that function
        receives.
        """
        measurements = self._measurements
        element = measurements.element(node)
        function = "Dataset.from_tensors" if node.op == "Tensor" else "Dataset.from_tensor_slices"
        if given and node.op == "TensorSlice" and _slices_into(given.element, element):
            rows = given.element[0].shape[0]
            code = source(name, function, "element", element=element, count=rows)
            return replace(code, element=elements.sliced(given.element), is_flat=False)

        element_bytes = elements.bytes_of(element)
        if node.op == "Tensor":
            rows = 1
            element = _shortened(
                element, measurements.scaled(node, element_bytes, 1) / element_bytes
            )
            whole = element
        else:
            rows = positive_argument(node, "rows") or 0
            held_rows = measurements.held_bytes(node) // element_bytes
            if measurements.is_target(node) and held_rows > 1.3 * rows:
                rows = held_rows  # one line made several datasets that exist at the same time
            rows = measurements.scaled(node, rows or held_rows or need, element_bytes)
            whole = elements.stacked(element, rows)
        data = elements.as_tensors(whole) if given else self._define_data(node, whole)
        return source(name, function, data, element=element, count=rows)

    def generator(self, node: Node, name: str, need: int) -> DatasetCode:
        """Write a from_generator dataset, and add its generator function to the setup code."""
        wanted = self._measurements.element(node)
        element = tuple(replace(part, layout="dense") for part in wanted)
        function = self._unique_name("generate")
        self.setup += [
            "",
            f"def {function}():",
            f"    for _ in range({need}):",
            f"        yield {elements.as_arrays(element)}",
            "",
            "",
        ]
        signature = [f"output_signature={elements.as_specs(element)}"]
        if self._recorded.is_before(2, 4):
            signature = [elements.as_dtypes(element), elements.as_shapes(element)]
        return source(
            name, "Dataset.from_generator", function, *signature, element=element, count=need
        )

    def files(self, node: Node, reader: Node, name: str, need: int, files: int) -> DatasetCode:
        """Write a dataset that reads temporary files.

        `node` is the whole file dataset, and `reader` is the inner dataset that reads one file.
        """
        measurements = self._measurements
        dataset, writer = _READERS[reader.op]
        [part] = elements.fit_element(
            [events.Component("string", None, [])],
            measurements.bytes_in(node) or measurements.bytes_out(node),
            None,
        )
        length = min(part.length, _LARGEST_FILE)
        records = min(math.ceil(need / files), _LARGEST_FILE // length, _MAX_RECORDS)
        arguments = [str(length + 1)] if reader.op == "FixedLengthRecord" else []
        buffer = positive_argument(reader, "buffer_size")
        if buffer:
            if measurements.is_target(reader):
                buffer = measurements.scaled(reader, buffer, 1)
            buffer = min(buffer, self._recorded.budget)
            arguments.append(f"buffer_size={buffer}")
            if measurements.is_target(reader):
                # Only the filled part of a buffer is resident, so the file must be as large.
                records_to_fill = min(buffer // length + 1, _MAX_RECORDS_TO_FILL_BUFFER)
                records = max(records, records_to_fill)
        if node.op == "ParallelInterleave":
            parallel_reads = (
                positive_argument(node, "cycle_length") or measurements.usage(node).copies
            )
            arguments.append(f"num_parallel_reads={min(parallel_reads, _MAX_FILES)}")
        files_needed = math.ceil(need / records)
        files = min(max(files, files_needed), _MAX_FILES)
        path = self._unique_name("path")
        self.setup.append(f'{path} = {writer}("{path}", {records}, {length})')
        return source(
            name,
            dataset,
            path if files == 1 else f"[{path}] * {files}",
            *arguments,
            element=(SyntheticTensor("string", (), length=length),),
            count=records * files,
        )

    def _define_data(self, node: Node, whole: Element) -> str:
        """Define the arrays, and placeholders if the job fed them. Return the variable's name."""
        is_fed = node.data_origin == "fed" and node.graph_mode
        is_fed = is_fed and all(part.layout == "dense" for part in whole)
        data = self._unique_name("data")
        self.setup.append(f"{data} = {elements.as_arrays(whole)}")
        if not is_fed:
            return data
        self.setup.append(f"fed_{data} = {elements.as_placeholders(whole)}")
        # A session may share an array that it is fed, so memory grows only if it gets a copy.
        self.feeds.append(f"fed_{data}: tf.nest.map_structure(np.copy, {data})")
        return f"fed_{data}"

    def _unique_name(self, stem: str) -> str:
        self._names_used += 1
        return stem if self._names_used == 1 else f"{stem}{self._names_used}"


def is_reader(node: Node) -> bool:
    return node.op in _READERS


def _slices_into(whole: Element, row: Element) -> bool:
    """Return whether slicing `whole` on its first axis gives the dtypes and ranks of `row`."""
    if len(whole) != len(row):
        return False
    for part, sliced in zip(whole, row, strict=True):
        if part.dtype != sliced.dtype or len(part.shape) != len(sliced.shape) + 1:
            return False
        if part.shape[:1] != whole[0].shape[:1]:
            return False
    return True


def _shortened(element: Element, share: float) -> Element:
    """Scale the first axis of every tensor in the element by `share`."""
    parts = []
    for part in element:
        if part.shape:
            rows = math.ceil(part.shape[0] * share)
            part = replace(part, shape=(rows, *part.shape[1:]))
        parts.append(part)
    return tuple(parts)
