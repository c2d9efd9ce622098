"""Recipes for functions that are traced or registered again and again."""

import math
import re

from tfleak.experiments.repro.draft import Draft, Original
from tfleak.experiments.repro.source import loop
from tfleak.experiments.repro.stand_in import STAND_IN, dataset_copies, function_copies, weights
from tfleak.recording.events import Argument
from tfleak.report.words import MIB

_MOST_TRACES = 150
_EMPTY_TRACE = MIB // 16
_XLA_COPIES, _EMPTY_XLA = 2, MIB // 2
_SHAPE = re.compile(r"\((?:[0-9]{1,7}, ?){0,5}[0-9]{1,7},?\)")
_LARGEST_ARGUMENT = 1 << 20  # elements


def retracing(original: Original) -> Draft:
    repeats = original.repeats("trace")
    traces = repeats[0].traces
    argument = max(traces.arguments if traces else [], key=lambda a: a.changes, default=None)
    rounds = original.rounds(sum(repeat.count for repeat in repeats), _MOST_TRACES)
    is_bounded = original.finding.kind == "traced-shapes"
    kind = argument.kind if argument else "number"
    index = f"step % {rounds.count}" if is_bounded else "step"
    setup: list[str] = []
    if kind in ("shape", "dtype"):
        what, value, use = "shape of tensor", f"tf.ones({_shape(argument, index)})", "value"
    elif kind == "length":
        what, value = "length of list", f"[tf.ones([4])] * ({index} + 1)"
        use = "tf.stack(value)"
    elif kind == "string":
        what, value, use = "Python string", f'"name-%d" % ({index})', "float(len(value))"
    elif kind == "object":
        what, value, use = "Python object", f"settings[{index}]", "value.scale"
        setup = ["class Settings:", "    scale = 0.5", "", ""]
        setup.append(f"settings = [Settings() for _ in range({rounds.count})]")
    else:
        what, value, use = "Python number", index, "float(value)"
    body = [
        *setup,
        weights(rounds.each, function_copies(original), _EMPTY_TRACE),
        "",
        "",
        "@tf.function",
        "def compute(x, value):",
        f"    return tf.reduce_sum(x * weights) * tf.reduce_mean({use})",
        "",
        "",
        *loop("step", rounds.count * (6 if is_bounded else 1), [f"compute(tf.ones([]), {value})"]),
    ]
    title = f"A tf.function is traced for each new {what} that it is given, and keeps every trace."
    return rounds.draft(title, body, remarks=[STAND_IN])


def _shape(argument: Argument | None, index: str) -> str:
    """The first recorded shape, growing along the axis on which the next one differed."""
    examples = argument.examples if argument else []
    shapes = [[int(n) for n in re.findall("[0-9]+", e)] for e in examples if _SHAPE.fullmatch(e)]
    first, second = (shapes[0], shapes[-1]) if shapes else ([1], [2])
    if math.prod(length + 1 for length in first) > _LARGEST_ARGUMENT:
        first, second = [1] * len(first), [1] * len(first)
    axis = next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), 0)
    return f"[{', '.join(f'{n} + {index}' if i == axis else str(n) for i, n in enumerate(first))}]"


def rebuilt(original: Original) -> Draft:
    repeats = original.repeats("trace")
    rounds = original.rounds(sum(repeat.count for repeat in repeats), _MOST_TRACES)
    is_alive = sum(max(r.alive) for r in repeats) > sum(r.count for r in repeats) / 2
    remarks = [STAND_IN]
    if not any(repeat.traces and repeat.traces.for_dataset for repeat in repeats):
        title = "A new tf.function is made in every step, and each keeps its own graph."
        setup = [weights(rounds.each, function_copies(original), _EMPTY_TRACE)]
        step = ["function = tf.function(lambda x: tf.reduce_sum(x * weights))"]
        step.append("function(tf.ones([]))")
        kept = "function" if is_alive else None
        if not is_alive and not original.is_before(2, 5):
            title = "A new tf.function is made in every step, and XLA keeps what it compiles."
            setup = [weights(rounds.each, _XLA_COPIES, _EMPTY_XLA)]
            step[0] = f"{step[0][:-1]}, jit_compile=True)"
            remarks.append(
                "The job's functions were freed and still left memory behind, as compiled ones do."
                " Whether it used `jit_compile` is not recorded."
            )
    else:
        title = "Dataset.map is called in every step, and each call keeps its own graph."
        setup = [weights(rounds.each, dataset_copies(original), _EMPTY_TRACE)]
        setup.append("source = tf.data.Dataset.from_tensor_slices(tf.ones([4]))")
        variants = original.process.topology.variants.values()
        is_chained = any(node.id in node.inputs for nodes in variants for node in nodes)
        name = "source" if is_chained else "dataset"
        step = [f"{name} = source.map(lambda x: tf.reduce_mean(x * weights))"]
        step += [f"for element in {name}:", "    pass"]
        kept = "dataset" if is_alive and not is_chained else None
    if kept:
        setup.append("kept = []")
        step.append(f"kept.append({kept})")
    return rounds.draft(title, [*setup, *loop("step", rounds.count, step)], remarks=remarks)


def registered(original: Original) -> Draft:
    first = original.repeats("py_function")[0]
    graph_mode = len(set(original.process.timeline.graph_nodes)) > 1
    rounds = original.rounds(None, _MOST_TRACES)
    step = [f"rows = np.ones({max(rounds.each // 4, 1)}, np.float32)"]
    if "generator" in first.activity.name and not graph_mode:
        title = "Each from_generator registers its function for good, with all that it refers to."
        signature = "output_signature=tf.TensorSpec([], tf.float32)"
        signature = "tf.float32" if original.is_before(2, 4) else signature
        step += [
            f"dataset = tf.data.Dataset.from_generator(lambda rows=rows: rows[:4], {signature})",
            "for element in dataset:",
            "    pass",
            "gc.collect()",
        ]
    else:
        title = "Each py_function registers its function for good, with all that it refers to."
        names = ("py_function", "numpy_function")
        name = next((each for each in names if each == first.activity.name), None)
        name = name or ("py_func" if graph_mode else "py_function")
        call = f"tf.{name}(lambda rows=rows: rows[0], [], tf.float32)"
        step.append(f"session.run({call})" if graph_mode else call)
    body = [*(["session = tf.Session()"] if graph_mode else []), *loop("step", rounds.count, step)]
    return rounds.draft(title, body, graph_mode, [STAND_IN])
