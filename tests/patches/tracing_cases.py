"""Small programs for the patches in `tfleak.patches.tracing`, and a way to patch each of them.

A comment `# site` marks the line that a finding would name. Each program prints its results, so
that `test_tracing_patches.py` can compare them before and after its patch.
"""

import textwrap
from dataclasses import dataclass

import libcst as cst

from tfleak.patches.program import Program
from tfleak.patches.tracing import constants, feeds, functions, graphs, loads, numbers, shapes
from tfleak.patches.tracing.traced import Traced, functions_behind, wrapped_by
from tfleak.recording.events import Argument, Component
from tfleak.source import index
from tfleak.source.uses import Use

PATH = "/job/train.py"
EAGER = """\
import numpy as np
import tensorflow as tf

w = tf.Variable([1.0, 2.0, 3.0])
x = tf.constant([0.3, 0.7, 1.1])
"""
GRAPH = """\
import numpy as np
import tensorflow.compat.v1 as tf

def fresh(day):
    rng = np.random.RandomState(day)
    return rng.rand(12 + day, 3).astype("float32"), rng.randint(9, size=12 + day)

w = tf.Variable([1.0, 2.0, 3.0])
v = tf.Variable([4.0, 5.0, 6.0])
sess = tf.Session()
sess.run(tf.global_variables_initializer())
"""
GRAPH_KINDS = ("graph", "constant")
ROWS, LABELS = Component("float32", 4, [3]), Component("int64", 8, [])


@dataclass
class Case:
    kind: str
    text: str
    facts: dict

    def patch(self, text=None, others=None):
        program = Program("/job", {PATH: text or self.text, **(others or {})})
        document = program.document(PATH)
        lines = document.text.splitlines()
        line = next(number for number, code in enumerate(lines, 1) if "# site" in code)
        calls = [Use(document, node) for node in document.nodes_at(line, cst.Call)]
        return _PATCHERS[self.kind](program, document, line, calls, **self.facts)


def case(kind, body, **facts):
    header = GRAPH if kind in GRAPH_KINDS else EAGER
    return Case(kind, header + textwrap.dedent(body).removeprefix("\n"), facts)


def _traced(program, calls, **facts):
    """Return the function that the first call of a `tf.function` among `calls` runs."""
    for call in calls:
        for function in functions_behind(program, call.at(call.node.func)):
            if isinstance(function.node, cst.FunctionDef | cst.Lambda):
                return Traced(program, function, [call], **{"has_random_ops": False, **facts})
    raise AssertionError("The site calls no function.")


def _number(program, document, line, calls, names=("rate",), example="0.5", **facts):
    arguments = [Argument(name, "number", 9, [example]) for name in names]
    return numbers.pass_tensors(_traced(program, calls, arguments=arguments, **facts), names)


def _shape(program, document, line, calls):
    return shapes.relax_shapes(_traced(program, calls), "reduce_retracing")


def _number_and_shape(program, document, line, calls):
    patch = _number(program, document, line, calls)
    return shapes.relax_shapes_too(patch, _traced(program, calls), "reduce_retracing")


def _function(program, document, line, calls, **facts):
    wrapper = next(filter(wrapped_by, calls), None)
    if wrapper:
        function = functions_behind(program, wrapper)[0]
    else:
        function = Use(document, document.nodes_at(line, cst.FunctionDef)[-1])
    traced = Traced(program, function, has_random_ops=False, **facts)
    return functions.hoist_function(traced, wrapper)


def _graph(program, document, line, calls, element=(ROWS, LABELS)):
    sources = [
        call for call in document.find_all(cst.Call) if index.called_name(call) in feeds.SOURCES
    ]
    elements = {Use(document, call): element for call in sources}
    statement = graphs.statement_at(document, line)
    return graphs.hoist_ops(graphs.Rebuilt(program, statement, [statement.line], elements))


def _constant(program, document, line, calls):
    source = next(call for call in calls if index.called_name(call.node) in feeds.SOURCES)
    return constants.feed_arrays(program, source, {source: (ROWS, LABELS)}, is_tensorflow_1=False)


def _dataset(program, document, line, calls):
    return graphs.hoist_ops(graphs.Rebuilt(program, graphs.statement_at(document, line)))


def _load(program, document, line, calls):
    return loads.load_once(
        program, next(one for one in calls if "load" in index.called_name(one.node))
    )


_PATCHERS = {
    "number": _number,
    "shape": _shape,
    "number and shape": _number_and_shape,
    "function": _function,
    "graph": _graph,
    "constant": _constant,
    "dataset": _dataset,
    "load": _load,
}

# The patch of each of these is safe.
SAFE = {
    "keyword_of_a_method": case(
        "number",
        """
        class Trainer:
            def __init__(self):
                self.weights = [tf.Variable([1.0, 2.0, 3.0]) for _ in range(2)]
            @tf.function
            def step(self, x, rate):
                with tf.GradientTape() as tape:
                    loss = tf.add_n([tf.reduce_sum(x * one) for one in self.weights])
                for weight, gradient in zip(self.weights, tape.gradient(loss, self.weights)):
                    weight.assign_sub(rate * gradient)
                return loss
        trainer = Trainer()
        for step in range(4):
            loss = trainer.step(x, rate=0.1 * step)  # site
            print(loss.numpy(), trainer.weights[0].numpy())
        """,
    ),
    "two_numbers_and_a_wrapping_call": case(
        "number",
        """
        def update(x, rate, decay):
            return w.assign_sub(rate * x + decay * w)
        def main():
            fast = tf.function(update)
            for step in range(4):
                print(fast(x, 0.9**step, 0.01 * step).numpy())  # site
        main()
        """,
        names=("rate", "decay"),
    ),
    "float64_tensors": case(
        "number",
        """
        table = np.arange(3) / 7
        @tf.function
        def scale(rate):
            return tf.constant(table) * rate
        for step in range(4):
            print(scale(0.1 * step).numpy().tolist())  # site
        """,
        varying_dtypes=["float64"],
    ),
    "integer_times_floats": case(
        "number",
        """
        @tf.function
        def scale(x, step):
            return x * step
        for step in range(4):
            print(scale(x, step).numpy())  # site
        """,
        names=["step"],
        example="1",
        varying_dtypes=["float32"],
    ),
    "integer_that_is_cast": case(
        "number",
        """
        @tf.function
        def scale(x, step):
            step = tf.cast(step, tf.float32)
            return x * tf.minimum(1.0, step * 0.3)
        for step in range(4):
            print(scale(x, step).numpy())  # site
        """,
        names=["step"],
        example="1",
        varying_dtypes=["int32"],
    ),
    "product_too_large_for_int32": case(
        "number",
        """
        @tf.function
        def scale(x, step):
            return x / tf.sqrt(tf.cast(step * 512 * 4096, tf.float32))
        for step in (1024, 4096):
            print(scale(x, step).numpy())  # site
        """,
        names=["step"],
        example="1",
        varying_dtypes=["int32"],
    ),
    "integer_that_seeds_and_schedules": case(
        "number",
        """
        schedule = tf.keras.optimizers.schedules.CosineDecay(0.1, 9)
        @tf.function
        def update(step):
            noise = tf.random.stateless_normal([3], seed=[step, 0]) + tf.one_hot(step, 3)
            w.assign_sub(schedule(step) * noise)
            return tf.keras.backend.mean(tf.keras.metrics.binary_accuracy(x, w)) + w
        for step in range(4):
            print(update(step).numpy())  # site
        """,
        names=["step"],
        example="1",
        varying_dtypes=["int32"],
    ),
    "helper_with_a_default_and_a_starred_call": case(
        "graph",
        """
        def first_batch(features, labels, size=4):
            dataset = tf.data.Dataset.from_tensor_slices((features, labels)).batch(size)  # site
            iterator = tf.data.make_initializable_iterator(dataset)
            batch = iterator.get_next()
            sess.run(iterator.initializer)
            return sess.run(batch)
        def main():
            for day in range(3):
                print(first_batch(*fresh(day), 5))
        main()
        """,
    ),
    "number_and_shape": case(
        "number and shape",
        """
        @tf.function
        def score(rows, rate):
            return tf.reduce_max(rows * w) * rate
        for count in range(1, 5):
            print(score(tf.fill([count, 3], 0.3), 1 / count).numpy())  # site
        """,
    ),
    "integer_that_indexes": case(
        "number",
        """
        @tf.function
        def window(step):
            return tf.reduce_sum(x[step : step + 2])
        for step in range(3):
            print(window(step).numpy())  # site
        """,
        names=["step"],
        example="1",
        varying_dtypes=["int32"],
    ),
    "arithmetic_in_python": case(
        "number",
        """
        @tf.function
        def average(x, rate):
            return w.assign(rate * w + (1 - rate) * x)
        for step in range(4):
            print(average(x, 1 - 0.1**step).numpy().tolist())  # site
        """,
    ),
    "schedule_in_a_helper": case(
        "number",
        """
        import math
        from dataclasses import dataclass
        @dataclass
        class Config:
            base: float = 0.1
            warmup: int = 3
        config = Config()
        def schedule(step):
            return config.base * min(1.0, step / config.warmup) * math.cos(step / 10)
        @tf.function
        def update(step):
            rate = schedule(step)
            return w.assign_sub(rate * x)
        for step in range(5):
            print(update(step).numpy().tolist())  # site
        """,
        names=["step"],
        example="1",
        varying_dtypes=["float32"],
    ),
    "keras_model_and_optimizer": case(
        "number",
        """
        def build():
            model = tf.keras.Sequential([tf.keras.Input((3,))])
            model.add(tf.keras.layers.Dense(2, kernel_initializer="ones"))
            return model
        def train(model, optimizer):
            @tf.function
            def step(batch, rate):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(model(batch, training=True) ** 2)
                    loss += rate * tf.add_n([tf.nn.l2_loss(one) for one in model.weights])
                gradients = tape.gradient(loss, model.trainable_variables)
                optimizer.apply_gradients(zip(gradients, model.trainable_variables))
                return loss
            losses = []
            for number in range(3):
                losses.append(float(step(x[None], 0.1 * number)))  # site
            model.trainable = False
            return losses
        print(train(build(), tf.keras.optimizers.SGD()))
        """,
    ),
    "settings_that_change_only_before_and_after": case(
        "number",
        """
        @tf.function
        def scale(rate):
            return rate * (w * table + SETTINGS["gain"])
        SETTINGS = {"gain": 2.0, "steps": 4}
        table = np.arange(3, dtype="float32")
        table /= 3
        for step in range(SETTINGS["steps"]):
            print(scale(0.1 * step).numpy())  # site
        table[0] = 5
        """,
    ),
    "any_length": case(
        "shape",
        """
        @tf.function
        def total(tokens):
            rows = tf.reshape(tokens, [tokens.shape[0], 1])
            return tf.reduce_sum(rows * w) / rows.shape[-1] / w.shape[0]
        for length in range(1, 5):
            print(total(tf.ones([length])).numpy())  # site
        """,
    ),
    "any_length_with_a_wrapping_call": case(
        "shape",
        """
        total = tf.function(lambda tokens: tf.reduce_sum(tokens) * w, autograph=False)
        for length in range(1, 5):
            print(total(tf.ones([length])).numpy())  # site
        """,
    ),
    "def_in_a_loop": case(
        "function",
        """
        for epoch in range(3):
            # One step of descent.
            @tf.function
            def step(batch):  # site
                return w.assign_sub(0.1 * batch)

            print(step(x).numpy())
        """,
    ),
    "def_that_reads_the_loops_variable": case(
        "function",
        """
        for epoch in range(3):
            rate = 0.9**epoch

            @tf.function
            def step(batch):  # site
                return w.assign_sub(rate * batch)

            for _ in range(2):
                print(step(x).numpy())
        """,
        varying_dtypes=["float32"],
    ),
    "def_in_a_function_that_a_loop_calls": case(
        "function",
        """
        def evaluate(model, batch):
            @tf.function
            def predict(rows):  # site
                return model(rows, training=False)

            return predict(batch).numpy()


        def main():
            model = tf.keras.layers.Dense(2, kernel_initializer="ones")
            model.build((None, 3))
            for epoch in range(3):
                print(evaluate(model, epoch * x[None]))
        main()
        """,
    ),
    "wrapping_call_in_a_function": case(
        "function",
        """
        def forward(batch):
            return batch * w


        def evaluate(batch):
            return tf.function(forward)(batch).numpy()  # site


        print([evaluate(x * epoch) for epoch in range(3)])
        """,
    ),
    "wrapped_lambda_in_a_loop": case(
        "function",
        """
        def main():
            for epoch in range(3):
                double = tf.function(lambda batch: 2 * batch * w)  # site
                print(double(x * epoch).numpy())
        main()
        """,
    ),
    "factory": case(
        "function",
        """
        def make_step(variable):
            @tf.function
            def step(batch):  # site
                return variable.assign_sub(0.1 * batch)
            return step
        for epoch in range(3):
            train_step = make_step(w)
            print(train_step(x).numpy())
        """,
    ),
    "divisor": case(
        "number",
        """
        @tf.function
        def update(rate):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.nn.log_softmax(w * x / rate))
            return w.assign_sub(tape.gradient(loss, w))
        for step in range(6):
            print(update(0.93**step).numpy().tolist())  # site
        """,
    ),
    "wrapped_method": case(
        "function",
        """
        class Agent:
            def _act(self, state):
                return state * w
            def act(self, state):
                return tf.function(self._act)(state).numpy()  # site
        agent = Agent()
        for epoch in range(3):
            print(agent.act(x * epoch))
        """,
    ),
    "dataset_with_a_map": case(
        "dataset",
        """
        rows = np.arange(12, dtype="float32")
        for epoch in range(3):
            dataset = tf.data.Dataset.from_tensor_slices(rows)
            dataset = dataset.map(lambda row: row * x)  # site
            for batch in dataset.batch(6):
                print(w.assign_sub(0.01 * batch[1]).numpy())
        """,
    ),
    "load_in_a_loop": case(
        "load",
        """
        import tempfile
        class Scorer(tf.Module):
            def __init__(self):
                self.w = tf.Variable(2.0)
            @tf.function(input_signature=[tf.TensorSpec([3])])
            def __call__(self, rows):
                return rows * self.w
        folder = tempfile.TemporaryDirectory()
        path = folder.name
        tf.saved_model.save(Scorer(), path)
        for day in range(2):
            model = tf.saved_model.load(path)  # site
            print(model(x * day).numpy())
        """,
    ),
    "load_in_a_function": case(
        "load",
        """
        import tempfile
        class Scorer(tf.Module):
            def __init__(self):
                self.w = tf.Variable(2.0)
            @tf.function(input_signature=[tf.TensorSpec([3])])
            def __call__(self, rows):
                return rows * self.w
        folder = tempfile.TemporaryDirectory()
        path = folder.name
        tf.saved_model.save(Scorer(), path)
        def score(rows):
            model = tf.saved_model.load(path)  # site
            return model.signatures["serving_default"](rows=rows)["output_0"].numpy()
        for day in range(2):
            print(score(x * day))
        """,
    ),
    "pipeline": case(
        "graph",
        """
        for day in range(3):
            features, labels = fresh(day)
            # Another order each day.
            dataset = tf.data.Dataset.from_tensor_slices((features, labels))
            dataset = dataset.shuffle(len(features), seed=day).batch(4)
            iterator = tf.data.make_initializable_iterator(dataset)  # site
            batch = iterator.get_next()
            sess.run(iterator.initializer)
            for _ in range(2):
                print(sess.run(batch))
            del features, dataset, iterator, batch
        """,
    ),
    "pipeline_with_one_seed": case(
        "graph",
        """
        features, labels = fresh(0)
        for day in range(3):
            dataset = tf.data.Dataset.from_tensor_slices((features, labels))
            dataset = dataset.shuffle(9, seed=1).repeat(2)
            iterator = tf.data.make_initializable_iterator(dataset.batch(8))  # site
            sess.run(iterator.initializer)
            for _ in range(2):
                print(sess.run(iterator.get_next())[1])
        """,
    ),
    "one_shot_of_a_dict": case(
        "graph",
        """
        def scale(example):
            return example["x"] * 2, example["y"]
        for day in range(3):
            features, labels = fresh(day)
            dataset = tf.data.Dataset.from_tensor_slices({"y": labels, "x": features}).map(scale)
            rows, targets = dataset.batch(5).make_one_shot_iterator().get_next()  # site
            while True:
                try:
                    print(sess.run([rows, targets]))
                except tf.errors.OutOfRangeError:
                    break
        """,
    ),
    "data_from_a_call": case(
        "graph",
        """
        def consume(session, batch):
            print(session.run(batch))
        for day in range(3):
            dataset = tf.data.Dataset.from_tensor_slices(fresh(day)).batch(4)
            iterator = tf.data.make_one_shot_iterator(dataset)  # site
            batch = iterator.get_next()
            consume(sess, batch)
        """,
    ),
    "helper_that_returns_an_iterator": case(
        "graph",
        """
        def make_input(rows, targets, size):
            dataset = tf.data.Dataset.from_tensor_slices((rows, targets)).batch(size)
            iterator = tf.data.make_initializable_iterator(dataset)  # site
            return iterator.initializer, iterator.get_next()
        for day in range(3):
            features, labels = fresh(day)
            start, batch = make_input(features, labels, 4)
            sess.run(start)
            print(sess.run(batch))
        """,
    ),
    "helper_with_a_one_shot_iterator": case(
        "graph",
        """
        def input_fn(rows, targets):
            dataset = tf.data.Dataset.from_tensor_slices((rows, targets)).batch(4)
            return tf.data.make_one_shot_iterator(dataset).get_next()  # site
        for day in range(3):
            features, labels = fresh(day)
            inputs, outputs = input_fn(features, labels)
            print(sess.run([inputs, outputs]))
        """,
    ),
    "helper_that_also_trains": case(
        "graph",
        """
        def train(session, day, size):
            features, labels = fresh(day)
            dataset = tf.data.Dataset.from_tensor_slices((features, labels)).batch(size)
            iterator = tf.data.make_initializable_iterator(dataset)  # site
            batch = iterator.get_next()
            session.run(iterator.initializer)
            print(session.run(batch))
        def main():
            for day in range(3):
                train(sess, day, 4)
        main()
        """,
    ),
    "assignment": case(
        "graph",
        """
        for step in range(3):
            value = np.full(3, step / 7)
            sess.run(tf.assign(w, value))  # site
            sess.run(v.assign_add(sess.run(w) / 2))
            print(sess.run([w, v]))
        """,
    ),
    "assignment_to_each_variable": case(
        "graph",
        """
        for step in range(3):
            for variable, value in zip([w, v], sess.run([v, w])):
                sess.run(tf.assign(variable, 0.5 * value))  # site
            print(sess.run([w, v]))
        """,
    ),
    "copies_between_variables": case(
        "graph",
        """
        sources, targets = [w], [v]
        for step in range(3):
            for source, target in zip(sources, targets):
                sess.run(target.assign(0.5 * source + 0.5 * target))  # site
            print(sess.run(v))
        """,
    ),
    "list_of_copies_in_a_method": case(
        "graph",
        """
        class Agent:
            def __init__(self):
                self.online, self.target = [w], [v]
            def sync(self, session):
                copies = []
                for source, target in zip(self.online, self.target):
                    copies.append(target.assign(source + target))  # site
                session.run(copies)
        agent = Agent()
        for step in range(3):
            agent.sync(sess)
            print(sess.run(v))
        """,
    ),
    "ops_inside_run": case(
        "graph",
        """
        inputs = tf.placeholder(tf.float32, [3])
        scores = inputs * w
        for step in range(3):
            sess.run(tf.global_variables_initializer())
            print(sess.run([scores[0], tf.argmax(scores)], {inputs: [step, 1, 0]}))  # site
        """,
    ),
    "arrays_in_the_graph": case(
        "constant",
        """
        features, labels = fresh(0)
        dataset = tf.data.Dataset.from_tensor_slices((features, labels))  # site
        dataset = dataset.shuffle(9).batch(4)
        iterator = tf.data.make_initializable_iterator(dataset)
        batch = iterator.get_next()
        for epoch in range(2):
            sess.run([w.initializer, iterator.initializer])
            print(sess.run(batch))
        """,
    ),
    "saver": case(
        "graph",
        """
        import os, tempfile
        folder = tempfile.TemporaryDirectory()
        for step in range(7):
            saver = tf.train.Saver()  # site
            saver.save(sess, os.path.join(folder.name, "model"), global_step=step)
        print(sorted(os.listdir(folder.name)))
        """,
    ),
}
