"""Writes the code for a recorded tf.data pipeline, stage by stage.

The user's functions are not recorded. So a `map` only makes new tensors, a `filter` keeps every
element, and the keys of windows and buckets are worked out from the bytes that they held.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tfleak.experiments.repro import elements
from tfleak.experiments.repro.dataset_code import (
    ENDLESS,
    LENGTH_SLACK,
    DatasetCode,
    divide_count,
    source,
)
from tfleak.experiments.repro.elements import INDEX, bytes_of
from tfleak.experiments.repro.measurements import (
    PASS_THROUGH_OPS,
    Measurements,
    Target,
    positive_argument,
)
from tfleak.experiments.repro.script import CannotRebuild, RecordedFinding, indented
from tfleak.experiments.repro.source_writer import SourceWriter, is_reader
from tfleak.recording.events import AUTOTUNE, Node
from tfleak.recording.events.pipelines import BATCHES, INTERLEAVES, MAPS, SHUFFLES, SOURCES
from tfleak.report.words import size

NEVER_COMPLETE = ("endless-cache", "unfinished-cache")
_MAX_STAGES = 120
_DEFAULT_BATCH_SIZE = 32
_TINY_ELEMENT_BYTES = 256
_MAX_KEYS = 10_000
_MAX_SKIPPED = 10_000
_MAX_SHARDS = 16
# A shuffle allocates a slot for every element that it could hold, even if it never fills.
_MAX_SHUFFLE_SLOTS = 10_000_000
_FULL_SHARE = 0.9  # a buffer that held less of its capacity than this never filled
_SHORT_INPUT_SHARE = 0.8  # an input with less than this share of the elements needed is repeated
_LARGER_THAN_RECORDED = 1.2  # a shuffle that held this many times its size was rebuilt larger
# An element whose size is within these ratios of the recorded one needs no map to resize it.
_MIN_SIZE_RATIO, _MAX_SIZE_RATIO = 0.8, 1.25
_MAX_INNER_ELEMENTS = 1 << 30  # stands for the length of an endless inner dataset in a division


@dataclass(frozen=True)
class InputRequest:
    """What a stage requires of the dataset that it reads from."""

    name: str  # the variable to assign the dataset to
    need: int  # how many elements to produce, if the recording does not say
    # Inside a dataset's function, this is the dataset whose elements the function receives.
    given: DatasetCode | None = None
    path: tuple[int, ...] = ()  # the nodes visited on the way here, so that cycles end


class StageWriter:
    """Writes a pipeline recursively, from its last stage back to its sources."""

    def __init__(self, recorded: RecordedFinding, target: Target) -> None:
        self._recorded, self._target = recorded, target
        self._topology = recorded.process.topology
        self._measurements = Measurements(recorded, target)
        self.sources = SourceWriter(recorded, self._measurements)
        self.to_fill = 0  # how many elements must be read to fill the target, if it is a cache
        self._written = self._branches = 0
        self._writers: dict[str, Callable[[Node, InputRequest], DatasetCode]] = {
            **dict.fromkeys(PASS_THROUGH_OPS, self._pass_through),
            **dict.fromkeys((*MAPS, "Scan"), self._map),
            **dict.fromkeys(SHUFFLES, self._shuffle),
            **dict.fromkeys(BATCHES, self._batch),
            **dict.fromkeys((*INTERLEAVES, "FlatMap"), self._interleave),
            **dict.fromkeys(("Zip", "Concatenate", "DirectedInterleave"), self._merge),
            **dict.fromkeys(("Unbatch", "Rebatch"), self._unbatch),
            "Prefetch": self._prefetch,
            "Cache": self._cache,
            "Window": self._window,
            "GroupByWindow": self._group_by_window,
        }

    def write(self, node: Node, request: InputRequest) -> DatasetCode:
        """Return the code for `node` and everything upstream of it."""
        self._written += 1
        if self._written > _MAX_STAGES:
            raise CannotRebuild(f"its pipeline has more than {_MAX_STAGES} stages")
        request = replace(request, need=max(request.need, 1), path=(*request.path, node.id))
        code = self._write_stage(node, request)
        if bytes_of(code.element) > 1.1 * self._recorded.budget:
            raise CannotRebuild(f"one element alone takes {size(bytes_of(code.element))}")
        if self._measurements.is_target(node) and not code.copies:
            code = code.as_target()
        return code

    def _write_stage(self, node: Node, request: InputRequest) -> DatasetCode:
        if node.op in SOURCES:
            return self.sources.arrays(node, request.name, request.need, request.given)
        if node.op in ("Range", "Random"):
            return self.sources.indices(node, request.name, request.need)
        if node.op in self._writers:
            return self._writers[node.op](node, request)
        if self._measurements.is_target(node):
            raise CannotRebuild("tfleak cannot write a stage of that sort")
        return self._match_recorded_element(node, self._write_input(node, request))

    def _write_input(
        self, node: Node, request: InputRequest, need: float | None = None
    ) -> DatasetCode:
        """Write the node's input, or a synthetic source if no input was recorded."""
        if need is not None:
            request = replace(request, need=math.ceil(need))
        inputs = self._inputs(node, request)
        while inputs and inputs[0].stage == node.stage and inputs[0].op in MAPS:
            # This map is part of the stage itself, so skip it.
            request = replace(request, path=(*request.path, inputs[0].id))
            inputs = self._inputs(inputs[0], request)
        if inputs:
            return self.write(inputs[0], request)
        if request.given and request.given.window:
            element, count = request.given.element, request.given.window
            code = source(request.name, "Dataset.zip", "element", element=element, count=count)
            return replace(code, is_flat=False)
        code = self.sources.indices(node, request.name, request.need)
        return self._match_recorded_element(node, code) if node.op in PASS_THROUGH_OPS else code

    def _inputs(self, node: Node, request: InputRequest) -> list[Node]:
        """Return the node's inputs that have not been visited yet.

        The graph can have cycles: a loop can build a dataset on the one that the same line built
        in the previous iteration.
        """
        for ids in (node.inputs, [upstream.id for upstream in self._topology.inputs(node)]):
            usable = []
            for node_id in ids:
                if node_id in self._topology.nodes and node_id not in request.path:
                    usable.append(self._measurements.largest_variant(node_id))
            if usable:
                return usable
        return []

    def _match_recorded_element(self, node: Node, code: DatasetCode) -> DatasetCode:
        """Append a map to the node's recorded elements, if the code so far produces different ones.

        This stands in for a stage whose effect is known only from its output.
        """
        wanted = self._measurements.element(node)
        is_known = self._measurements.bytes_out(node) or all(map(elements.is_fixed, node.element))
        is_near = _MIN_SIZE_RATIO < bytes_of(wanted) / bytes_of(code.element) < _MAX_SIZE_RATIO
        is_scaled = self._measurements.is_target(node) and self._target.share < 1
        if not node.element or is_scaled or (len(wanted) == len(code.element) and is_near):
            return code
        if is_known or code.element == INDEX:
            return code.mapped(wanted)
        return code

    def _option(self, node: Node, name: str) -> list[str]:
        """Return the code for a keyword argument in a list, which is empty if it was not set."""
        if node.arguments.get(name) == AUTOTUNE:
            module = "tf.data.experimental" if self._recorded.is_before(2, 4) else "tf.data"
            return [f"{name}={module}.AUTOTUNE"]
        value = positive_argument(node, name)
        return [f"{name}={min(value, _MAX_KEYS)}"] if value else []

    def _limit_target_input(self, node: Node, code: DatasetCode, count: int) -> DatasetCode:
        """If `node` is the target, repeat or cut its input to about `count` elements."""
        if not self._measurements.is_target(node):
            return code
        if code.count < _SHORT_INPUT_SHARE * count:  # a loop built longer ones than recorded
            code = code.then("repeat", count=ENDLESS)
        epochs = self._target.grows_over
        if epochs:
            return code.then("take", f"{max(count // epochs, 1)} * (epoch + 1)", count=count)
        return code.cut_to(count)

    def _map(self, node: Node, request: InputRequest) -> DatasetCode:
        """Write a map that makes elements like the recorded ones, with as many parallel calls."""
        measurements, element = self._measurements, self._measurements.element(node)
        options = self._option(node, "num_parallel_calls")
        calls = 0
        if measurements.is_target(node):
            requested = positive_argument(node, "num_parallel_calls")
            calls = requested or measurements.held_elements(node) or 1
            calls = measurements.scaled(node, calls, bytes_of(element))
            options = [f"num_parallel_calls={calls}"]
        return self._write_input(node, request, request.need + calls).mapped(element, *options)

    def _pass_through(self, node: Node, request: InputRequest) -> DatasetCode:
        """Write a stage that passes on, drops or repeats elements without buffering them."""
        count = positive_argument(node, "count")
        if node.op == "Take" and count:
            code = self._write_input(node, request, min(request.need, count))
            return code.then("take", count, count=min(code.count, count))
        if node.op == "Skip" and count and count <= _MAX_SKIPPED:
            code = self._write_input(node, request, request.need + count)
            if code.count <= count:
                return code
            return code.then("skip", count, count=code.count - count)
        shards = positive_argument(node, "num_shards")
        if node.op == "Shard" and shards and shards <= _MAX_SHARDS:
            code = self._write_input(node, request, request.need * shards)
            count_left = divide_count(code.count, shards)
            return code.then(
                "shard", shards, 0, count=count_left, target_elements=code.target_elements * shards
            )
        if node.op == "Repeat":
            if not count:
                return self._write_input(node, request).then("repeat", count=ENDLESS)
            code = self._write_input(node, request, request.need / count)
            return code.then("repeat", count, count=max(code.count, 1) * count)

        code = self._write_input(node, request)
        if node.op == "Filter":
            return code.then("filter", "lambda *_: True")
        if node.op == "Options" and node.arguments.get("autotune") == 0:
            options = ("options = tf.data.Options()", "options.autotune.enabled = False")
            return code.then("with_options", "options").with_preamble(*options)
        # The other ops hold nothing, so they are left out. The measurements of later stages already
        # reflect the elements that they drop.
        return code

    def _shuffle(self, node: Node, request: InputRequest) -> DatasetCode:
        """Write a shuffle, with enough input for it to fill as far as the job's did."""
        is_target = self._measurements.is_target(node)
        capacity, filled = self._shuffle_sizes(node, request)
        ran_out_of_data = filled < _FULL_SHARE * capacity
        to_hold = self._scaled_count(node, filled if ran_out_of_data else capacity)

        # The script's data must run out too if the job's did. Otherwise it outlasts the buffer.
        need = to_hold if ran_out_of_data and is_target else to_hold + request.need
        code = self._write_input(node, request, need)
        input_is_short = code.count < _SHORT_INPUT_SHARE * to_hold
        if ran_out_of_data or input_is_short or self._target.grows_over:
            code = self._limit_target_input(node, code, to_hold)

        buffer_size = self._shuffle_buffer_size(node, capacity, to_hold, code.count)
        if node.op == "Shuffle":
            return code.then("shuffle", buffer_size)
        times = positive_argument(node, "count")
        fused = f"tf.data.experimental.shuffle_and_repeat({buffer_size}, {times})"
        return code.then("apply", fused, count=max(code.count, 1) * (times or ENDLESS))

    def _shuffle_sizes(self, node: Node, request: InputRequest) -> tuple[int, int]:
        """Return the job's buffer size for a shuffle, and how many elements it comes to hold."""
        held = self._measurements.held_elements(node)
        capacity = positive_argument(node, "buffer_size")
        if held and held > _LARGER_THAN_RECORDED * (capacity or 0):
            capacity = held
        capacity = capacity or request.need
        if not self._is_filling_to_a_ceiling(node):
            return capacity, min(held or capacity, capacity)
        ceiling = self._recorded.process.exact_sizes.capacity(node)
        if ceiling and ceiling.elements:
            return capacity, ceiling.elements
        return capacity, capacity

    def _shuffle_buffer_size(
        self, node: Node, capacity: int, to_hold: int, input_length: float
    ) -> int:
        """Return the job's own buffer size if the script can afford it, and otherwise `to_hold`."""
        if capacity > _MAX_SHUFFLE_SLOTS:
            return to_hold
        if input_length <= LENGTH_SLACK * to_hold:  # the data limits what the buffer holds
            return capacity
        fits_budget = self._scaled_count(node, capacity) == capacity
        if fits_budget and not self._measurements.is_target(node):
            return capacity
        return to_hold

    def _is_filling_to_a_ceiling(self, node: Node) -> bool:
        usage = self._measurements.usage(node)
        return self._recorded.is_filling(usage) and bool(usage.ceiling)

    def _scaled_count(self, node: Node, count: int) -> int:
        """Return how many elements the script's stage should hold where the job's held `count`."""
        return self._measurements.scaled(node, count, self._element_bytes(node))

    def _prefetch(self, node: Node, request: InputRequest) -> DatasetCode:
        """Write a prefetch. The target gets the length that the job's buffer reached."""
        is_target = self._measurements.is_target(node)
        requested = positive_argument(node, "buffer_size")
        if not requested and not is_target:
            arguments = self._option(node, "buffer_size") or ["1"]
            return self._write_input(node, request).then("prefetch", *arguments)
        count = requested or 1
        if is_target and not self._is_filling_to_a_ceiling(node):
            # Use the length that the job's buffer reached, because the script's loop is slow
            # enough to let any buffer fill.
            held = self._measurements.held_elements(node) or count
            if not requested or held <= _FULL_SHARE * requested:
                count = held
        count = self._scaled_count(node, count)
        code = self._write_input(node, request, request.need + count)
        if self._target.grows_over:
            code = self._limit_target_input(node, code, count)
        code = code.then("prefetch", count)
        if count != requested:
            code = code.with_comment(f"The job asked for {requested or 'AUTOTUNE'}.")
        return code

    def _cache(self, node: Node, request: InputRequest) -> DatasetCode:
        """Write a cache. The target's input runs out only if the job's cache was completed."""
        measurements = self._measurements
        if node.arguments.get("to_file"):  # it holds no memory
            return self._write_input(node, request)
        if not measurements.is_target(node):
            return self._write_input(node, request).then("cache")
        usage = measurements.usage(node)
        held = measurements.held_bytes(node) // self._element_bytes(node)
        if self._element_bytes(node) < _TINY_ELEMENT_BYTES:
            # The bytes of tiny elements are mostly the allocator's rounding, so go by their count.
            held = measurements.held_elements(node) or held
        self.to_fill = count = measurements.scaled(node, held, 1)
        is_complete = self._recorded.finding.kind not in NEVER_COMPLETE
        if self._target.grows_over or (is_complete and not self._recorded.is_filling(usage)):
            code = self._write_input(node, request, count)
            return self._limit_target_input(node, code, count).then("cache")
        return self._write_input(node, request, 2 * count).then("cache")

    def _batch(self, node: Node, request: InputRequest) -> DatasetCode:
        """Write a batch, padded_batch or map_and_batch stage."""
        measurements = self._measurements
        window = request.given.window if request.given else 0
        rows = self._batch_size(node) or window or _DEFAULT_BATCH_SIZE
        rows = measurements.scaled(node, rows, 1)
        code = self._write_input(node, request, request.need * rows)
        options = ["drop_remainder=True"] if node.arguments.get("drop_remainder") else []
        if node.op == "MapAndBatch":
            element = elements.sliced(measurements.element(node))
            calls = ", ".join([str(rows), *self._option(node, "num_parallel_calls")])
            function = f"lambda *_: {elements.as_tensors(element)}"
            fused = f"tf.data.experimental.map_and_batch({function}, {calls})"
            return replace(code, element=element, is_flat=True).batched(rows, "apply", fused)
        is_dense = all(part.layout == "dense" for part in code.element)
        if node.op == "PaddedBatch" and is_dense and not self._recorded.is_before(2, 2):
            return self._match_recorded_element(
                node, code.batched(rows, "padded_batch", rows, *options)
            )
        options += self._option(node, "num_parallel_calls")
        code = code.batched(rows, "batch", rows, *options)
        return self._match_recorded_element(node, code) if node.op == "PaddedBatch" else code

    def _unbatch(self, node: Node, request: InputRequest) -> DatasetCode:
        """Write an unbatch or, for a rebatch, an unbatch followed by a batch."""
        code = self._write_input(node, request)
        leading = {part.shape[:1] for part in code.element}
        if len(leading) > 1 or leading <= {(), (0,)}:
            return self._match_recorded_element(node, code)
        [rows] = leading.pop()
        element, count = elements.sliced(code.element), code.count * rows
        code = code.then(
            "unbatch", element=element, count=count, target_elements=code.target_elements / rows
        )
        if node.op == "Unbatch":
            return code
        rows = max(round((self._measurements.bytes_out(node) or 0) / bytes_of(element)), 1)
        return code.batched(rows, "batch", rows)

    def _window(self, node: Node, request: InputRequest) -> DatasetCode:
        """Write a window stage, with its size and its shift scaled alike."""
        requested = positive_argument(node, "size") or _DEFAULT_BATCH_SIZE
        length = self._measurements.scaled(node, requested, 1)
        shift = max((positive_argument(node, "shift") or requested) * length // requested, 1)
        code = self._write_input(node, request, request.need * shift + length)
        whole = ["drop_remainder=True"] if code.count >= length else []
        count = divide_count(max(code.count - length + 1, 1), shift)
        target_elements = code.target_elements * shift
        return code.then(
            "window",
            length,
            f"shift={shift}",
            *whole,
            count=count,
            target_elements=target_elements,
            window=length,
        )

    def _group_by_window(self, node: Node, request: InputRequest) -> DatasetCode:
        """Write a group_by_window or bucket_by_sequence_length stage."""
        keys, window_size = self._keys_and_window_size(node, request)
        code = self._write_input(node, request, (request.need + keys) * window_size)
        code = code.then("enumerate")  # the key is made from the index
        method, arguments = self._grouping_call(node, keys, window_size)
        code = code.batched(window_size, method, *arguments)
        if self._measurements.is_target(node):
            code = code.as_target()
        return self._match_recorded_element(node, code.then("map", "lambda index, batch: batch"))

    def _keys_and_window_size(self, node: Node, request: InputRequest) -> tuple[int, int]:
        """Return the number of keys and the window size with which a grouping holds as much.

        Neither is recorded. The script cycles through its keys, which fills all windows together,
        so the number of keys follows from what the stage held.
        """
        measurements = self._measurements
        inputs = self._inputs(node, request)
        element_bytes = self._element_bytes(inputs[0]) if inputs else bytes_of(INDEX)
        recorded_count = measurements.held_bytes(node) // element_bytes
        to_hold = measurements.scaled(node, recorded_count, element_bytes)

        # A window usually becomes one batch, whose size is an argument or else was measured.
        batch_sizes = map(self._batch_size, self._topology.inner(node))
        window_size = next(filter(None, batch_sizes), None)
        if window_size is None:
            window_size = round((measurements.bytes_out(node) or 0) / element_bytes)
        smallest = max(to_hold // _MAX_KEYS, 2)
        largest = max(to_hold, 2)
        window_size = min(max(window_size, smallest), largest)
        return max(round(to_hold / window_size), 1), window_size

    def _grouping_call(self, node: Node, keys: int, window_size: int) -> tuple[str, list[str]]:
        """Return the Dataset method that groups elements as the node did, and its arguments."""
        inner = self._topology.inner(node)
        if any(part.stage == node.stage and part.op == "PaddedBatch" for part in inner):
            method = "bucket_by_sequence_length"
            length = f"lambda index, _: tf.cast(index % {keys}, tf.int32)"
            boundaries = f"list(range(1, {keys + 1}))"
            arguments = [length, boundaries, f"[{window_size}] * {keys + 1}"]
        else:
            method = "group_by_window"
            reduce = f"lambda key, window: window.batch({window_size})"
            arguments = [f"lambda index, _: index % {keys}", reduce, str(window_size)]
        if self._recorded.is_before(2, 6):
            return "apply", [f"tf.data.experimental.{method}({', '.join(arguments)})"]
        return method, arguments

    def _interleave(self, node: Node, request: InputRequest) -> DatasetCode:
        """Write an interleave or flat_map, or a generator or file dataset built on one."""
        inner = [child for child in self._topology.inner(node) if child.id not in request.path]
        if not inner:
            code = self._write_input(node, request)
            return code.mapped(self._measurements.element(node))
        last = self._measurements.largest_variant(inner[-1].id)
        if last.op == "Generator":
            return self.sources.generator(node, request.name, request.need)
        if is_reader(last):
            files = self._count_files(node, request)
            return self.sources.files(node, last, request.name, request.need, files)
        return self._interleave_with_function(node, last, request)

    def _count_files(self, node: Node, request: InputRequest) -> int:
        """Return how many files a file dataset reads, and at least as many as it keeps open."""
        files = positive_argument(node, "cycle_length") or 1
        inputs = self._inputs(node, request)
        if inputs:
            files = max(files, self._recorded.process.exact_sizes.cardinality(inputs[0]) or 0)
        return files

    def _interleave_with_function(
        self, node: Node, last: Node, request: InputRequest
    ) -> DatasetCode:
        """Write an interleave or flat_map whose function builds the pipeline ending at `last`."""
        cycle = positive_argument(node, "cycle_length") or 1
        if node.op != "FlatMap" and self._measurements.is_target(node):
            cycle = self._measurements.scaled(node, cycle, 1)
        outer = self._write_input(node, request, max(request.need, 3 * cycle))
        self._branches += 1
        function = f"open_input{self._branches}"
        open_inputs = max(min(outer.count, cycle), 1)
        need = max(math.ceil(request.need / open_inputs), _DEFAULT_BATCH_SIZE)
        inner_code = self.write(last, InputRequest("inner", need, outer, request.path))
        definition = [f"def {function}(*element):", *indented([*inner_code.lines, "return inner"])]
        outer = replace(outer, lines=(*outer.lines, "", "", *definition, "", ""))
        if node.op == "FlatMap":
            method, options = "flat_map", []
        else:
            method, options = "interleave", self._interleave_options(node, cycle)
        inner_count = max(inner_code.count, 1)
        target_elements = inner_code.target_elements
        if not target_elements:  # the target is upstream, and each of its elements becomes many
            target_elements = outer.target_elements / min(inner_count, _MAX_INNER_ELEMENTS)
        return outer.then(
            method,
            function,
            *options,
            element=inner_code.element,
            is_flat=inner_code.is_flat,
            window=inner_code.window,
            count=max(outer.count, 1) * inner_count,
            target_elements=target_elements,
            copies=inner_code.copies or outer.copies,
        )

    def _interleave_options(self, node: Node, cycle: int) -> list[str]:
        options = self._option(node, "cycle_length") if cycle == 1 else [f"cycle_length={cycle}"]
        options += self._option(node, "block_length")
        options += self._option(node, "num_parallel_calls")
        return options

    def _merge(self, node: Node, request: InputRequest) -> DatasetCode:
        """Write a zip, concatenate or sample_from_datasets stage, and each of its inputs."""
        inputs = self._inputs(node, request)
        if node.op == "DirectedInterleave":  # the first input only chooses among the others
            inputs = inputs[1:]
        if len(inputs) < 2:
            code = self.write(inputs[0], request) if inputs else self._write_input(node, request)
            if node.op != "Zip" or code.window or len(node.element) <= len(code.element):
                return code
            return code.then("enumerate", element=INDEX + code.element, is_flat=False)

        branches: dict[int, DatasetCode] = {}
        for upstream in inputs:
            if upstream.id not in branches:
                self._branches += 1
                branch_request = replace(request, name=f"part{self._branches}")
                branches[upstream.id] = self.write(upstream, branch_request)
        structures = {(branch.element, branch.is_flat) for branch in branches.values()}
        if node.op != "Zip" and len(structures) > 1:  # only a zip accepts inputs that differ
            element = self._measurements.element(node)
            branches = {key: branch.mapped(element) for key, branch in branches.items()}

        lines: list[str] = []
        for branch in branches.values():
            lines += [*branch.lines, ""]
        merged = self._combine(node, request.name, [branches[upstream.id] for upstream in inputs])
        return merged.with_preamble(*lines)

    def _combine(self, node: Node, name: str, branches: list[DatasetCode]) -> DatasetCode:
        """Write the one statement that merges datasets that have already been written."""
        first = branches[0]
        names = ", ".join(branch.name for branch in branches)
        target_elements = max(branch.target_elements for branch in branches)
        count = sum(branch.count for branch in branches)
        if node.op == "Zip":
            element = tuple(part for branch in branches for part in branch.element)
            count = min(branch.count for branch in branches)
            merged = source(name, "Dataset.zip", f"({names})", element=element, count=count)
        elif node.op == "Concatenate":
            line = f"{name} = {first.name}.concatenate({branches[1].name})"
            merged = DatasetCode(name, (line,), first.element, count)
            if not first.target_elements:
                target_elements *= _second_input_share(branches)
        else:
            module = "experimental" if self._recorded.is_before(2, 7) else "Dataset"
            function = f"{module}.sample_from_datasets"
            merged = source(name, function, f"[{names}]", element=first.element, count=count)
            target_elements /= len(branches)
        is_flat = node.op != "Zip" and first.is_flat
        copies = sum(branch.copies for branch in branches)
        return replace(
            merged,
            target_elements=target_elements,
            copies=copies,
            is_flat=is_flat,
            window=first.window,
        )

    def _batch_size(self, batch: Node) -> int | None:
        return positive_argument(batch, "batch_size") if batch.op in BATCHES else None

    def _element_bytes(self, node: Node) -> int:
        if node.element:
            return bytes_of(self._measurements.element(node))
        return self._measurements.bytes_in(node) or 1


def _second_input_share(branches: list[DatasetCode]) -> float:
    """Return the fraction of a concatenation's elements that come from its second input."""
    first, second = branches[0].count, branches[1].count
    return 0.5 if ENDLESS in (first, second) else second / max(first + second, 1)
