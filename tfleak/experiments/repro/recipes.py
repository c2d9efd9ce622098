"""The recipes for findings outside tf.data. Each writes a small script with the same cause."""

import math
import re
from collections import Counter

from tfleak.experiments.repro.script import CannotRebuild, Draft, RecordedFinding, indented, loop
from tfleak.experiments.repro.signature import OWN_CODE
from tfleak.recording.events import Argument
from tfleak.recording.events.surveys import XLA

_TRACES = 150
# Enough ops for a trace to be seen among the noise.
_TRACED_OPS = ["for _ in range(16):", "    x = tf.tanh(x) + 1.0"]
_SHAPE = re.compile(r"\((?:[0-9]{1,7}, ?){0,5}[0-9]{1,7},?\)")
_LARGEST_ARGUMENT = 1 << 20  # elements

_SESSION = ["session = tf.Session()", "session.run(tf.global_variables_initializer())"]

_KERAS_DATA = "data = np.ones([8, 256], np.float32)"
_BUILD_MODEL = [
    "layers = [tf.keras.layers.Dense(256) for _ in range(6)]",
    "model = tf.keras.Sequential([tf.keras.Input([256]), *layers])",
]
_COMPILE_MODEL = 'model.compile("adam", "mse")'
_SEQUENCE = [
    "",
    "",
    "class Batches(tf.keras.utils.Sequence):",
    "    def __len__(self):",
    "        return 2",
    "",
    "    def __getitem__(self, index):",
    "        return data, data",
    "",
    "",
]


# Functions that are repeatedly traced or registered, and gradient tapes


def retracing(recorded: RecordedFinding) -> Draft:
    """Write a script that calls one tf.function with an argument that keeps changing."""
    repeated_calls = recorded.repeated_calls("trace")
    traces = repeated_calls[0].traces
    arguments = traces.arguments if traces else []
    argument = max(arguments, key=lambda argument: argument.changes, default=None)
    is_bounded = recorded.finding.kind == "traced-shapes"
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
        *indented([*_TRACED_OPS, f"return x * tf.reduce_mean({use})"]),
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


def function_rebuilt(recorded: RecordedFinding) -> Draft:
    """Write a script that creates a new tf.function or Dataset.map in every step."""
    setup = ["", "", "def compute(x):", *indented([*_TRACED_OPS, "return x"]), "", ""]
    if any(
        repeated.traces and repeated.traces.for_dataset
        for repeated in recorded.repeated_calls("trace")
    ):
        title = "Dataset.map is called in every step, and each call keeps its own graph."
        variants = recorded.process.topology.variants.values()
        is_chained = any(node.id in node.inputs for nodes in variants for node in nodes)
        name, count = ("source", _TRACES // 3) if is_chained else ("dataset", _TRACES)
        setup.append("source = tf.data.Dataset.from_tensor_slices(tf.ones([4]))")
        step = [f"{name} = source.map(compute)", f"for element in {name}:", "    pass"]
    else:
        title = "A new tf.function is made in every step, and something of each is kept."
        is_compiled = any(re.search(XLA, function) for function in recorded.signature.functions)
        options = f", {recorded.jit_compile}=True" if is_compiled else ""
        name, count = "function", _TRACES
        step = [f"function = tf.function(lambda x: compute(x){options})", "function(tf.ones([]))"]
    if OWN_CODE in recorded.signature.holders:
        setup.append("kept = []")
        step.append(f"kept.append({name})")
    return Draft(title, [*setup, *loop("step", count, step)])


def gradient_registry(recorded: RecordedFinding) -> Draft:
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
        *indented([*_TRACED_OPS, "return square(x)"]),
        "",
        "",
        *loop("step", 2 * _TRACES, ["tf.function(lambda x: compute(x))(tf.ones([]))"]),
    ]
    title = "Each trace of a tf.custom_gradient is registered for good, and keeps its whole graph."
    return Draft(title, body)


def py_function_rebuilt(recorded: RecordedFinding) -> Draft:
    """Write a script that calls from_generator or py_function in every step."""
    first, graph_mode = recorded.repeated_calls("py_function")[0], recorded.has_one_graph
    step = ["rows = np.ones([512, 512], np.float32)  # what the function refers to"]
    if "generator" in first.activity.name and not graph_mode:
        title = "Each from_generator registers its function for good, with all that it refers to."
        signature = "output_signature=tf.TensorSpec([512], tf.float32)"
        if recorded.is_before(2, 4):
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


def open_tape(recorded: RecordedFinding) -> Draft:
    """Write a script that keeps one gradient tape open over its whole loop."""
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


# TF1 graphs and sessions that grow


def graph_growth(recorded: RecordedFinding) -> Draft:
    """Write a script that adds the same sort of op to the graph as the job did, in every step."""
    op_counts: Counter[str] = Counter()
    for repeated in recorded.repeated_calls("graph-op"):
        op_counts += Counter(repeated.ops)

    def has_op(*prefixes: str) -> bool:
        return any(name.startswith(prefixes) for name in op_counts)

    variables = "variables = [tf.Variable(tf.zeros([8])) for _ in range(16)]"
    if has_op("SaveV", "RestoreV"):
        what, setup = "A new Saver", [variables]
        step = ['tf.train.Saver().save(session, folder.name + "/model", write_meta_graph=False)']
    elif has_op("Iterator", "OneShotIterator"):
        what = "A new get_next()"
        setup = ["dataset = tf.data.Dataset.from_tensors(1.0).repeat()"]
        setup.append("iterator = tf.data.make_one_shot_iterator(dataset)")
        step = ["session.run([iterator.get_next() for _ in range(32)])"]
    elif has_op("VarHandleOp", "VariableV"):
        what, setup = "A new variable", []
        step = [variables, "session.run(tf.variables_initializer(variables))"]
    elif has_op("Assign"):
        what, setup = "A new assign op", [variables]
        step = ["session.run([each.assign(np.ones(8)) for each in variables])"]
    else:
        what, setup = "A new op", ["x = tf.placeholder(tf.float32, [])"]
        step = ["session.run([x * number for number in range(32)], {x: 1.0})"]
    title = f"{what} in every step makes the graph grow, and a graph never drops a node."
    return Draft(title, [*setup, *_SESSION, *loop("step", 120, step)], graph_mode=True)


def open_sessions(recorded: RecordedFinding) -> Draft:
    """Write a script that opens a session in every step, and closes none."""
    setup = ["variable = tf.Variable(tf.random.uniform([512, 512]))"]
    step = ["session = tf.InteractiveSession()", "session.run(variable.initializer)"]
    if "Interactive" not in recorded.repeated_calls("session")[0].activity.name:
        setup.append("kept = []")
        step = ["session = tf.Session()", step[1], "kept.append(session)"]
    title = "Each session that is left open keeps its own copy of every variable."
    return Draft(title, [*setup, *loop("step", 60, step)], graph_mode=True)


def open_partial_runs(recorded: RecordedFinding) -> Draft:
    """Write a script that begins a partial run in every step, and finishes none."""
    step = [
        "handle = session.partial_run_setup([first, second], [x, y])",
        "session.partial_run(handle, first, {x: 1.0})  # `second` is never run",
    ]
    body = [
        "x, y = tf.placeholder(tf.float32, []), tf.placeholder(tf.float32, [])",
        "hidden = tf.fill([512, 512], x)",
        "first, second = tf.reduce_sum(hidden), tf.reduce_sum(hidden * y)",
        _SESSION[0],
        *loop("step", 100, step),
    ]
    title = "A session keeps the tensors of every partial run that is not finished."
    return Draft(title, body, graph_mode=True)


# Memory that TensorFlow's native code keeps: kernels, XLA programs and tables


def kernel_cache(recorded: RecordedFinding) -> Draft:
    """Write a script that gives an eager op a new seed in every step."""
    steps = 16_000 if recorded.is_before(2, 5) else 2000  # kernels were far smaller before 2.5
    return Draft(
        "Eager execution caches a kernel for each new value of an op's attribute.",
        loop("step", steps, ["tf.random.uniform([2], seed=step)"]),
    )


def xla_shapes(recorded: RecordedFinding) -> Draft:
    """Write a script that calls an XLA function with a new shape in every step."""
    body = [
        f"@tf.function(input_signature=[tf.TensorSpec([None, 16])], {recorded.jit_compile}=True)",
        "def compute(x):",
        "    for _ in range(8):",
        "        x = tf.nn.softmax(tf.matmul(tf.matmul(x, x, transpose_b=True), x))",
        "    return x",
        "",
        "",
        *loop("step", 80, ["compute(tf.ones([step + 1, 16]))"]),
    ]
    return Draft("XLA compiles a function for each new shape, and keeps every program.", body)


def onednn_cache(recorded: RecordedFinding) -> Draft:
    """Write a script that runs convolutions on a new shape in every step."""
    body = [
        "kernels = [tf.ones([3, 3, width, width + 1]) for width in range(1, 7)]",
        "",
        "",
        "@tf.function(input_signature=[tf.TensorSpec([1, None, None, 1])])",
        "def compute(image):",
        "    for kernel in kernels:",
        '        image = tf.nn.conv2d(image, kernel, 1, "SAME")',
        "    return image",
        "",
        "",
        *loop("step", 240, ["compute(tf.ones([1, 3 + step % 20, 3 + step // 20, 1]))"]),
    ]
    title = "oneDNN prepares a kernel for each new input shape, and keeps it."
    return Draft(title, body, environment={"TF_ENABLE_ONEDNN_OPTS": "1"})


def lookup_tables(recorded: RecordedFinding) -> Draft:
    """Write a script that makes a lookup table in every step."""
    if not any(repeated.kind == "table" for repeated in recorded.process.repeated_calls):
        raise CannotRebuild("the recording does not say what sort of resource it is")
    body = [
        'keys = tf.constant(["word %d" % number for number in range(20000)])',
        "values = tf.range(20000, dtype=tf.int64)",
        *loop(
            "step",
            60,
            [
                "tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), -1)",
                "gc.collect()",
            ],
        ),
    ]
    return Draft("TensorFlow keeps each lookup table after its Python object has gone.", body)


# Memory that Keras leaves behind when it is called in a loop


def keras_models(recorded: RecordedFinding) -> Draft:
    """Write a script that builds and trains a new Keras model in every trial."""
    trial = [*_BUILD_MODEL, _COMPILE_MODEL, "model.fit(data, data, verbose=0)"]
    if OWN_CODE in recorded.signature.holders:
        body = [_KERAS_DATA, "kept = []", *loop("trial", 12, [*trial, "kept.append(model)"])]
    else:
        body = [_KERAS_DATA, *loop("trial", 20, [*trial, "gc.collect()"])]
    return Draft(
        "Each Keras model that is built in a loop leaves memory behind.",
        body,
        graph_mode=recorded.has_one_graph,
    )


def compile_in_loop(recorded: RecordedFinding) -> Draft:
    """Write a script that compiles one Keras model again in every trial."""
    trial = [_COMPILE_MODEL, "model.train_on_batch(data, data)", "gc.collect()"]
    return Draft(
        "Each time that a Keras model is compiled, some of its old step is left behind.",
        [_KERAS_DATA, *_BUILD_MODEL, *loop("trial", 50, trial)],
        graph_mode=recorded.has_one_graph,
    )


def keras_call_in_loop(recorded: RecordedFinding) -> Draft:
    """Write a script that calls `fit`, `evaluate` or `predict` on a Sequence in a loop."""
    name = recorded.repeated_calls("fit", "evaluate", "predict")[0].kind
    if not any(repeated.kind == "py_function" for repeated in recorded.process.repeated_calls):
        raise CannotRebuild("what the call leaves depends on the model and its data")
    return Draft(
        f"Each call of a Keras model's {name}() on a Sequence registers functions for good.",
        [
            _KERAS_DATA,
            *_BUILD_MODEL,
            _COMPILE_MODEL,
            *_SEQUENCE,
            *loop("call", 150, [f"model.{name}(Batches(), verbose=0)"]),
        ],
    )
