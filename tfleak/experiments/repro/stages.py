"""Writes a recorded pipeline out again, stage by stage."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tfleak.analysis.model.arithmetic import BATCHES, INTERLEAVES, MAPS, SHUFFLES, SOURCES
from tfleak.experiments.repro import elements
from tfleak.experiments.repro.draft import CannotRebuild, Original
from tfleak.experiments.repro.elements import INDEX, bytes_of
from tfleak.experiments.repro.flow import ENDLESS, Flow, divided, source
from tfleak.experiments.repro.measures import KEEP_ELEMENTS, Measures, Target, positive
from tfleak.experiments.repro.source import indented
from tfleak.experiments.repro.sources import Sources, is_reader
from tfleak.recording.events import AUTOTUNE, Node
from tfleak.report.words import size

NEVER_COMPLETE = ("endless-cache", "unfinished-cache")
_MOST_STAGES = 120
_USUAL_BATCH = 32
_TINY = 256
_MOST_KEYS = 10_000
_MOST_SKIPPED = 10_000
_MOST_SLOTS = 10_000_000


@dataclass(frozen=True)
class Ask:
    """What a later stage wants of the one before it."""

    name: str  # of its variable
    need: int  # elements, where the recording does not tell how many there were
    given: Flow | None = None  # inside a dataset's function, what that is called with
    path: tuple[int, ...] = ()


class Stages:
    def __init__(self, original: Original, target: Target) -> None:
        self._original, self._target = original, target
        self._topology = original.process.topology
        self._measures = Measures(original, target)
        self.sources = Sources(original, self._measures)
        self.to_fill = 0  # elements that must be drawn through a cache
        self._written = self._branches = 0
        self._writers: dict[str, Callable[[Node, Ask], Flow]] = {
            **dict.fromkeys(KEEP_ELEMENTS, self._selection),
            **dict.fromkeys((*MAPS, "Scan"), self._map),
            **dict.fromkeys(SHUFFLES, self._shuffle),
            **dict.fromkeys(BATCHES, self._batch),
            **dict.fromkeys((*INTERLEAVES, "FlatMap"), self._interleave),
            **dict.fromkeys(("Zip", "Concatenate", "DirectedInterleave"), self._merge),
            **dict.fromkeys(("Unbatch", "Rebatch"), self._unbatch),
            "Prefetch": self._prefetch,
            "Cache": self._cache,
            "Window": self._window,
            "GroupByWindow": self._groups,
        }

    def write(self, node: Node, ask: Ask) -> Flow:
        self._written += 1
        if self._written > _MOST_STAGES:
            raise CannotRebuild(f"its pipeline has more than {_MOST_STAGES} stages")
        ask = replace(ask, need=max(ask.need, 1), path=(*ask.path, node.id))
        flow = self._stage(node, ask)
        if bytes_of(flow.element) > 1.1 * self._original.room:
            raise CannotRebuild(f"one element alone takes {size(bytes_of(flow.element))}")
        if self._measures.is_target(node) and not flow.copies:
            flow = flow.as_holder()
        return flow

    def _stage(self, node: Node, ask: Ask) -> Flow:
        if node.op in SOURCES:
            return self.sources.arrays(node, ask.name, ask.need, ask.given)
        if node.op in ("Range", "Random"):
            return self.sources.indices(node, ask.name, ask.need)
        if node.op in self._writers:
            return self._writers[node.op](node, ask)
        if self._measures.is_target(node):
            raise CannotRebuild("tfleak cannot write a stage of that sort")
        return self._reshaped(node, self._before(node, ask))

    def _before(self, node: Node, ask: Ask, need: float | None = None) -> Flow:
        """The node's input."""
        ask = ask if need is None else replace(ask, need=math.ceil(need))
        inputs = self._inputs(node, ask)
        while inputs and inputs[0].stage == node.stage and inputs[0].op in MAPS:
            ask = replace(ask, path=(*ask.path, inputs[0].id))  # the stage's own helper
            inputs = self._inputs(inputs[0], ask)
        if inputs:
            return self.write(inputs[0], ask)
        if ask.given and ask.given.window:
            element, count = ask.given.element, ask.given.window
            flow = source(ask.name, "Dataset.zip", "element", element=element, count=count)
            return replace(flow, is_flat=False)
        flow = self.sources.indices(node, ask.name, ask.need)
        return self._reshaped(node, flow) if node.op in KEEP_ELEMENTS else flow

    def _inputs(self, node: Node, ask: Ask) -> list[Node]:
        """A loop can build a dataset on the one that the same line built before."""
        for ids in (node.inputs, [each.id for each in self._topology.inputs(node)]):
            usable = [id for id in ids if id in self._topology.nodes and id not in ask.path]
            if usable:
                return [self._measures.node(id) for id in usable]
        return []

    def _reshaped(self, node: Node, flow: Flow) -> Flow:
        """For a stage whose effect on its elements is known only from what came out of it."""
        wanted = self._measures.element(node)
        is_known = self._measures.bytes_out(node) or all(map(elements.is_fixed, node.element))
        is_near = 0.8 < bytes_of(wanted) / bytes_of(flow.element) < 1.25
        is_scaled = self._measures.is_target(node) and self._target.share < 1
        if not node.element or is_scaled or (len(wanted) == len(flow.element) and is_near):
            return flow
        return flow.mapped(wanted) if is_known or flow.element == INDEX else flow

    def _option(self, node: Node, name: str) -> list[str]:
        if node.arguments.get(name) == AUTOTUNE:
            module = "tf.data.experimental" if self._original.is_before(2, 4) else "tf.data"
            return [f"{name}={module}.AUTOTUNE"]
        value = positive(node, name)
        return [f"{name}={min(value, _MOST_KEYS)}"] if value else []

    def _limited(self, node: Node, flow: Flow, count: int) -> Flow:
        """The finding's stage gets as many elements as it had."""
        if not self._measures.is_target(node):
            return flow
        if flow.count < 0.8 * count:  # a loop built longer datasets than those recorded
            flow = flow.then("repeat", count=ENDLESS)
        if epochs := self._target.grows_over:
            return flow.then("take", f"{max(count // epochs, 1)} * (epoch + 1)", count=count)
        return flow.cut_to(count)

    def _map(self, node: Node, ask: Ask) -> Flow:
        measures, element = self._measures, self._measures.element(node)
        options = self._option(node, "num_parallel_calls")
        calls = 0
        if measures.is_target(node):
            calls = positive(node, "num_parallel_calls") or measures.held_elements(node) or 1
            calls = measures.scaled(node, calls, bytes_of(element))
            options = [f"num_parallel_calls={calls}"]
        return self._before(node, ask, ask.need + calls).mapped(element, *options)

    def _selection(self, node: Node, ask: Ask) -> Flow:
        count = positive(node, "count")
        if node.op == "Take" and count:
            flow = self._before(node, ask, min(ask.need, count))
            return flow.then("take", count, count=min(flow.count, count))
        if node.op == "Skip" and count and count <= _MOST_SKIPPED:
            flow = self._before(node, ask, ask.need + count)
            return (
                flow.then("skip", count, count=flow.count - count) if flow.count > count else flow
            )
        if node.op == "Shard" and (shards := positive(node, "num_shards") or 0) in range(1, 17):
            flow = self._before(node, ask, ask.need * shards)
            count_left = divided(flow.count, shards)
            return flow.then("shard", shards, 0, count=count_left, pull=flow.pull * shards)
        flow = self._before(node, ask, ask.need / count if node.op == "Repeat" and count else None)
        if node.op == "Repeat":
            times = [count] if count else []
            return flow.then("repeat", *times, count=max(flow.count, 1) * (count or ENDLESS))
        if node.op == "Filter":
            return flow.then("filter", "lambda *_: True")
        if node.op == "Options" and node.arguments.get("autotune") == 0:
            options = ("options = tf.data.Options()", "options.autotune.enabled = False")
            return flow.then("with_options", "options").after(*options)
        # The rest hold nothing. What they drop is allowed for where a later stage is measured.
        return flow

    def _shuffle(self, node: Node, ask: Ask) -> Flow:
        measures = self._measures
        held, asked = measures.held_elements(node), positive(node, "buffer_size")
        asked = held if held and held > 1.2 * (asked or 0) else asked or ask.need
        filled = min(held or asked, asked)
        if self._original.is_filling(measures.usage(node)) and measures.usage(node).ceiling:
            capacity = self._original.process.arithmetic.capacity(node)
            filled = (capacity and capacity.elements) or asked
        is_short = filled < 0.9 * asked  # the data ran out before the buffer was full
        count = measures.scaled(node, filled if is_short else asked, self._each(node))
        need = count if is_short and measures.is_target(node) else count + ask.need
        flow = self._before(node, ask, need)
        if is_short or self._target.grows_over or flow.count < 0.8 * count:
            flow = self._limited(node, flow, count)
        # A buffer has a slot for each element that it could take.
        fits = measures.scaled(node, asked, self._each(node)) == asked and asked <= _MOST_SLOTS
        stays_small = flow.count <= 1.05 * count and asked <= _MOST_SLOTS
        buffer = asked if stays_small or (fits and not measures.is_target(node)) else count
        if node.op == "Shuffle":
            return flow.then("shuffle", buffer)
        times = positive(node, "count")
        fused = f"tf.data.experimental.shuffle_and_repeat({buffer}, {times})"
        return flow.then("apply", fused, count=max(flow.count, 1) * (times or ENDLESS))

    def _prefetch(self, node: Node, ask: Ask) -> Flow:
        measures, asked = self._measures, positive(node, "buffer_size")
        if not asked and not measures.is_target(node):
            return self._before(node, ask).then(
                "prefetch", *self._option(node, "buffer_size") or ["1"]
            )
        count, usage = asked or 1, measures.usage(node)
        if measures.is_target(node) and not (self._original.is_filling(usage) and usage.ceiling):
            # It is as long as it got: the script's loop is slow enough to let any buffer fill.
            held = measures.held_elements(node) or count
            count = count if asked and held > 0.9 * asked else held
        count = measures.scaled(node, count, self._each(node))
        flow = self._before(node, ask, ask.need + count)
        flow = self._limited(node, flow, count) if self._target.grows_over else flow
        flow = flow.then("prefetch", count)
        return flow if count == asked else flow.noted(f"The job asked for {asked or 'AUTOTUNE'}.")

    def _cache(self, node: Node, ask: Ask) -> Flow:
        measures = self._measures
        if node.arguments.get("to_file"):  # it holds no memory
            return self._before(node, ask)
        if not measures.is_target(node):
            return self._before(node, ask).then("cache")
        usage = measures.usage(node)
        held = measures.held_bytes(node) // self._each(node)
        if self._each(node) < _TINY:  # its bytes are then mostly the allocator's rounding
            held = measures.held_elements(node) or held
        self.to_fill = count = measures.scaled(node, held, 1)
        is_complete = self._original.finding.kind not in NEVER_COMPLETE
        if self._target.grows_over or (is_complete and not self._original.is_filling(usage)):
            return self._limited(node, self._before(node, ask, count), count).then("cache")
        return self._before(node, ask, 2 * count).then("cache")

    def _batch(self, node: Node, ask: Ask) -> Flow:
        measures = self._measures
        rows = self._rows(node) or (ask.given and ask.given.window) or _USUAL_BATCH
        rows = measures.scaled(node, rows, 1)
        flow = self._before(node, ask, ask.need * rows)
        options = ["drop_remainder=True"] if node.arguments.get("drop_remainder") else []
        if node.op == "MapAndBatch":
            element = elements.sliced(measures.element(node))
            calls = ", ".join([str(rows), *self._option(node, "num_parallel_calls")])
            function = f"lambda *_: {elements.as_tensors(element)}"
            fused = f"tf.data.experimental.map_and_batch({function}, {calls})"
            return replace(flow, element=element, is_flat=True).batched(rows, "apply", fused)
        is_dense = all(part.layout == "dense" for part in flow.element)
        if node.op == "PaddedBatch" and is_dense and not self._original.is_before(2, 2):
            return self._reshaped(node, flow.batched(rows, "padded_batch", rows, *options))
        options += self._option(node, "num_parallel_calls")
        flow = flow.batched(rows, "batch", rows, *options)
        return self._reshaped(node, flow) if node.op == "PaddedBatch" else flow

    def _unbatch(self, node: Node, ask: Ask) -> Flow:
        flow = self._before(node, ask)
        leading = {part.shape[:1] for part in flow.element}
        if len(leading) > 1 or leading <= {(), (0,)}:
            return self._reshaped(node, flow)
        [rows] = leading.pop()
        element, count = elements.sliced(flow.element), flow.count * rows
        flow = flow.then("unbatch", element=element, count=count, pull=flow.pull / rows)
        if node.op == "Unbatch":
            return flow
        rows = max(round((self._measures.bytes_out(node) or 0) / bytes_of(element)), 1)
        return flow.batched(rows, "batch", rows)

    def _window(self, node: Node, ask: Ask) -> Flow:
        asked = positive(node, "size") or _USUAL_BATCH
        length = self._measures.scaled(node, asked, 1)
        shift = max((positive(node, "shift") or asked) * length // asked, 1)
        flow = self._before(node, ask, ask.need * shift + length)
        whole = ["drop_remainder=True"] if flow.count >= length else []
        count, pull = divided(max(flow.count - length + 1, 1), shift), flow.pull * shift
        return flow.then(
            "window", length, f"shift={shift}", *whole, count=count, pull=pull, window=length
        )

    def _groups(self, node: Node, ask: Ask) -> Flow:
        """The keys and the windows' lengths are not recorded. Keys that take turns fill all
        windows together, so their number follows from what the stage held."""
        measures, inner = self._measures, self._topology.inner(node)
        inputs = self._inputs(node, ask)
        each = self._each(inputs[0]) if inputs else 8
        held = measures.scaled(node, measures.held_bytes(node) // each, each)
        rows = next(filter(None, map(self._rows, inner)), None)
        rows = rows or round((measures.bytes_out(node) or 0) / each)
        rows = min(max(rows, 2, held // _MOST_KEYS), max(held, 2))
        keys = max(round(held / rows), 1)
        flow = self._before(node, ask, (ask.need + keys) * rows).then("enumerate")
        if any(part.stage == node.stage and part.op == "PaddedBatch" for part in inner):
            method = "bucket_by_sequence_length"
            key = f"lambda index, _: tf.cast(index % {keys}, tf.int32)"
            arguments = [key, f"list(range(1, {keys + 1}))", f"[{rows}] * {keys + 1}"]
        else:
            method = "group_by_window"
            reduce = f"lambda key, window: window.batch({rows})"
            arguments = [f"lambda index, _: index % {keys}", reduce, str(rows)]
        if self._original.is_before(2, 6):
            method, arguments = "apply", [f"tf.data.experimental.{method}({', '.join(arguments)})"]
        flow = flow.batched(rows, method, *arguments)
        flow = flow.as_holder() if measures.is_target(node) else flow
        return self._reshaped(node, flow.then("map", "lambda index, batch: batch"))

    def _interleave(self, node: Node, ask: Ask) -> Flow:
        inner = [each for each in self._topology.inner(node) if each.id not in ask.path]
        if not inner:
            flow = self._before(node, ask)
            return flow.mapped(self._measures.element(node))
        last = self._measures.node(inner[-1].id)
        if last.op == "Generator":
            return self.sources.generator(node, ask.name, ask.need)
        if is_reader(last):
            lengths = map(self._original.process.arithmetic.cardinality, self._inputs(node, ask))
            files = max(next(lengths, 0) or 0, positive(node, "cycle_length") or 1)
            return self.sources.files(node, last, ask.name, ask.need, files)
        cycle = positive(node, "cycle_length") or 1
        if node.op != "FlatMap" and self._measures.is_target(node):
            cycle = self._measures.scaled(node, cycle, 1)
        outer = self._before(node, ask, max(ask.need, 3 * cycle))
        self._branches += 1
        function = f"open_input{self._branches}"
        need = max(math.ceil(ask.need / max(min(outer.count, cycle), 1)), _USUAL_BATCH)
        each = self.write(last, Ask("inner", need, outer, ask.path))
        definition = (
            "",
            "",
            f"def {function}(*element):",
            *indented([*each.lines, "return inner"]),
        )
        outer = replace(outer, lines=(*outer.lines, *definition, "", ""))
        options = self._option(node, "cycle_length") if cycle == 1 else [f"cycle_length={cycle}"]
        options += self._option(node, "block_length") + self._option(node, "num_parallel_calls")
        return outer.then(
            *(
                ("flat_map", function)
                if node.op == "FlatMap"
                else ("interleave", function, *options)
            ),
            element=each.element,
            is_flat=each.is_flat,
            window=each.window,
            count=max(outer.count, 1) * max(each.count, 1),
            pull=each.pull or outer.pull / min(max(each.count, 1), 1 << 30),
            copies=each.copies or outer.copies,
        )

    def _merge(self, node: Node, ask: Ask) -> Flow:
        inputs = self._inputs(node, ask)
        if node.op == "DirectedInterleave":  # the first only chooses among the others
            inputs = inputs[1:]
        if len(inputs) < 2:
            flow = self.write(inputs[0], ask) if inputs else self._before(node, ask)
            if node.op != "Zip" or flow.window or len(node.element) <= len(flow.element):
                return flow
            return flow.then("enumerate", element=INDEX + flow.element, is_flat=False)
        written: dict[int, Flow] = {}
        for each in inputs:
            if each.id not in written:
                self._branches += 1
                written[each.id] = self.write(each, replace(ask, name=f"part{self._branches}"))
        if node.op != "Zip" and len({(f.element, f.is_flat) for f in written.values()}) > 1:
            element = self._measures.element(node)
            written = {id: flow.mapped(element) for id, flow in written.items()}
        flows = [written[each.id] for each in inputs]
        first, names = flows[0], ", ".join(flow.name for flow in flows)
        pull, count = max(flow.pull for flow in flows), sum(flow.count for flow in flows)
        if node.op == "Zip":
            element = tuple(part for flow in flows for part in flow.element)
            count = min(flow.count for flow in flows)
            merged = source(ask.name, "Dataset.zip", f"({names})", element=element, count=count)
        elif node.op == "Concatenate":
            line = f"{ask.name} = {first.name}.concatenate({flows[1].name})"
            merged = Flow(ask.name, (line,), first.element, count)
            pull *= 1 if first.pull else _later_share(flows)
        else:
            module = "experimental" if self._original.is_before(2, 7) else "Dataset"
            function = f"{module}.sample_from_datasets"
            merged = source(ask.name, function, f"[{names}]", element=first.element, count=count)
            pull /= len(flows)
        merged = merged.after(*(line for flow in written.values() for line in (*flow.lines, "")))
        is_flat = node.op != "Zip" and first.is_flat
        copies = sum(flow.copies for flow in flows)
        return replace(merged, pull=pull, copies=copies, is_flat=is_flat, window=first.window)

    def _rows(self, batch: Node) -> int | None:
        return positive(batch, "batch_size") if batch.op in BATCHES else None

    def _each(self, node: Node) -> int:
        if node.element:
            return bytes_of(self._measures.element(node))
        return self._measures.bytes_in(node) or 1


def _later_share(flows: list[Flow]) -> float:
    """Of a concatenation, the share that is its second half."""
    first, second = flows[0].count, flows[1].count
    return 0.5 if ENDLESS in (first, second) else second / max(first + second, 1)
