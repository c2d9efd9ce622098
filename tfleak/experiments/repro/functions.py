"""Recipes for functions that are repeatedly traced or registered, and for gradient tapes."""

import math
import re

from tfleak.analysis.model.lines import XLA
from tfleak.experiments.repro.draft import Draft, Original
from tfleak.experiments.repro.script_text import indented, loop
from tfleak.experiments.repro.signature import OWN_CODE
from tfleak.recording.events import Argument

_TRACES = 150
# Enough ops for a trace to be seen among the noise.
_WORK = ["for _ in range(16):", "    x = tf.tanh(x) + 1.0"]
_SHAPE = re.compile(r"\((?:[0-9]{1,7}, ?){0,5}[0-9]{1,7},?\)")
_LARGEST_ARGUMENT = 1 << 20  # elements


def retracing(original: Original) -> Draft:
    """Write a script that calls one tf.function with an argument that keeps changing."""
    repeats = original.repeats("trace")
    traces = repeats[0].traces
    argument = max(traces.arguments if traces else [], key=lambda a: a.changes, default=None)
    is_bounded = original.finding.kind == "traced-shapes"
    kind = argument.kind if argument else "number"
    index = f"step % {_TRACES}" if is_bounded else "step"
    setup: list[str] = []
    if kind in ("shape", "dtype"):
        what, value, use = "shape of tensor", f"tf.ones({_growing_shape(argument, index)})", "value"
    elif kind == "length":
        what, value = "length of list", f"[tf.ones([4])] * ({index} + 1)"
        use = "tf.stack(value)"
    elif kind == "string":
        what, value, use = "Python string", f'"name-%d" % ({index})', "float(len(value))"
    elif kind == "object":
        what, value, use = "Python object", f"settings[{index}]", "value.scale"
        setup = ["class Settings:", "    scale = 0.5", "", ""]
        setup.append(f"settings = [Settings() for _ in range({_TRACES})]")
    else:
        what, value, use = "Python number", index, "float(value)"
    steps = 6 * _TRACES if is_bounded else _TRACES
    body = [
        *setup,
        "",
        "",
        "@tf.function",
        "def compute(x, value):",
        *indented([*_WORK, f"return x * tf.reduce_mean({use})"]),
        "",
        "",
        *loop("step", steps, [f"compute(tf.ones([]), {value})"]),
    ]
    title = f"A tf.function is traced for each new {what} that it is given, and keeps every trace."
    return Draft(title, body)


def _growing_shape(argument: Argument | None, index: str) -> str:
    """Return code for the first recorded shape, with `index` added to the axis that changed."""
    examples = argument.examples if argument else []
    shapes = []
    for example in examples:
        if _SHAPE.fullmatch(example):
            shapes.append([int(digits) for digits in re.findall("[0-9]+", example)])
    first, last = (shapes[0], shapes[-1]) if shapes else ([1], [2])
    if math.prod(length + 1 for length in first) > _LARGEST_ARGUMENT:
        first = last = [1] * len(first)

    growing_axis = 0
    for axis, (before, later) in enumerate(zip(first, last, strict=False)):
        if before != later:
            growing_axis = axis
            break
    lengths = [str(length) for length in first]
    lengths[growing_axis] += f" + {index}"
    return f"[{', '.join(lengths)}]"


def function_rebuilt(original: Original) -> Draft:
    """Write a script that creates a new tf.function or Dataset.map in every step."""
    setup = ["", "", "def compute(x):", *indented([*_WORK, "return x"]), "", ""]
    if any(repeat.traces and repeat.traces.for_dataset for repeat in original.repeats("trace")):
        title = "Dataset.map is called in every step, and each call keeps its own graph."
        variants = original.process.topology.variants.values()
        is_chained = any(node.id in node.inputs for nodes in variants for node in nodes)
        name, count = ("source", _TRACES // 3) if is_chained else ("dataset", _TRACES)
        setup.append("source = tf.data.Dataset.from_tensor_slices(tf.ones([4]))")
        step = [f"{name} = source.map(compute)", f"for element in {name}:", "    pass"]
    else:
        title = "A new tf.function is made in every step, and something of each is kept."
        is_compiled = any(re.search(XLA, function) for function in original.signature.functions)
        options = f", {original.jit_compile}=True" if is_compiled else ""
        name, count = "function", _TRACES
        step = [f"function = tf.function(lambda x: compute(x){options})", "function(tf.ones([]))"]
    if OWN_CODE in original.signature.holders:
        setup.append("kept = []")
        step.append(f"kept.append({name})")
    return Draft(title, [*setup, *loop("step", count, step)])


def gradient_registry(original: Original) -> Draft:
    """Write a script that repeatedly traces a tf.custom_gradient."""
    body = [
        "",
        "",
        "@tf.custom_gradient",
        "def square(x):",
        "    return x * x, lambda gradient: 2 * x * gradient",
        "",
        "",
        "def compute(x):",
        *indented([*_WORK, "return square(x)"]),
        "",
        "",
        *loop("step", 2 * _TRACES, ["tf.function(lambda x: compute(x))(tf.ones([]))"]),
    ]
    title = "Each trace of a tf.custom_gradient is registered for good, and keeps its whole graph."
    return Draft(title, body)


def py_function_rebuilt(original: Original) -> Draft:
    """Write a script that calls from_generator or py_function in every step."""
    first, graph_mode = original.repeats("py_function")[0], original.has_one_graph
    step = ["rows = np.ones([512, 512], np.float32)  # what the function refers to"]
    if "generator" in first.activity.name and not graph_mode:
        title = "Each from_generator registers its function for good, with all that it refers to."
        signature = "output_signature=tf.TensorSpec([512], tf.float32)"
        if original.is_before(2, 4):
            signature = "tf.float32"
        step += [
            f"dataset = tf.data.Dataset.from_generator(lambda rows=rows: rows[:4], {signature})",
            "for element in dataset:",
            "    pass",
            "gc.collect()",
        ]
    else:
        title = "Each py_function registers its function for good, with all that it refers to."
        if first.activity.name in ("py_function", "numpy_function"):
            name: str = first.activity.name
        elif graph_mode:
            name = "py_func"
        else:
            name = "py_function"
        call = f"tf.{name}(lambda rows=rows: rows[0], [], tf.float32)"
        step.append(f"session.run({call})" if graph_mode else call)
    setup = ["session = tf.Session()"] if graph_mode else []
    return Draft(title, [*setup, *loop("step", 60, step)], graph_mode=graph_mode)


def open_tape(original: Original) -> Draft:
    step = [
        "loss = tf.reduce_sum(tf.tanh(variable))",
        "time.sleep(0.02)  # stands for the rest of a step",
    ]
    body = [
        "variable = tf.Variable(tf.ones([512, 512]))",
        "with tf.GradientTape(persistent=True) as tape:",
        *indented(loop("step", 100, step)),
    ]
    title = "A gradient tape that stays open over a loop keeps the tensors of every step."
    return Draft(title, body)
