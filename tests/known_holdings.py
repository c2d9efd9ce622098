"""Generates pipelines whose true holdings are known by arithmetic, and compares tfleak's figures.

The tests use a seeded sample. `make accuracy` prints a row for each TensorFlow, which
docs/accuracy.md sums up, with:

    python tests/known_holdings.py [PYTHON ...]

Each holder runs with large and tiny elements that are dense, strings, ragged and sparse, except as
`HOLDERS` says. A seed picks the consumer, and whether autotuning is on. A parallel map's truth
leaves out the temporaries of the running calls, which the ledger counts. Tiny elements are sampled,
so their figures move by about 1% from run to run.
"""

import itertools
import os
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from support import MIB, run, script, watch

PRELUDE = """
import os, tempfile, time
import numpy as np
import tensorflow as tf

tf.config.threading.set_inter_op_parallelism_threads(8)  # wait_for blocks one
Dataset, AUTOTUNE = tf.data.Dataset, tf.data.experimental.AUTOTUNE
made = []

def dense(i, size):
    return tf.fill([size // 4], tf.cast(i, tf.float32))

# Each kind comes to `size` bytes, with the 24 that a string takes in its tensor.
def string(i, size):
    return tf.io.serialize_tensor(dense(i, size - 24 - 12))

def joined(i, size):
    return tf.strings.join([tf.strings.as_string(i + 10**7), "x" * (size - 24 - 8)])

def ragged(i, size):
    return tf.RaggedTensor.from_row_lengths(dense(i, size - 16), [size // 4 - 4], validate=False)

def sparse(i, size):
    count = size // 12
    indices = tf.reshape(tf.range(count, dtype=tf.int64) + i, [count, 1])
    return tf.SparseTensor(indices, dense(i, 4 * count), [10**9])

def counted(element):
    tf.numpy_function(lambda: made.append(None) or True, [], tf.bool)
    return element

def wait_for(count):
    while len(made) < count:
        time.sleep(0.01)
    time.sleep(0.1)
    return np.zeros((1, 1), "float32")

def finish(data, ahead, autotune):
    def example(*_):
        x = tf.ensure_shape(tf.py_function(lambda: wait_for(ahead), [], tf.float32), [1, 1]) if ahead else tf.zeros([1, 1])
        return x, x
    options = tf.data.Options()
    if hasattr(options, "autotune"):
        options.autotune.enabled = autotune
    else:
        options.experimental_optimization.autotune = autotune
    made.clear()
    return data.map(example).with_options(options)

def eager(data):
    next(iter(data))

def session(data):
    iterator = tf.data.make_initializable_iterator(data)
    with tf.Session(config=tf.ConfigProto(inter_op_parallelism_threads=8)) as running:
        running.run(iterator.initializer)
        running.run(iterator.get_next())

def function(data):
    tf.function(lambda iterator: next(iterator))(iter(data))

def fit(data):
    model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(data, steps_per_epoch=1, verbose=0)

def distribute(data):
    next(iter(tf.distribute.MirroredStrategy(["CPU"]).experimental_distribute_dataset(data)))

def record_files(size):
    folder = tempfile.mkdtemp(dir=".")
    paths = [os.path.join(folder, str(number)) for number in range(4)]
    for path in paths:
        with tf.io.TFRecordWriter(path) as writer:
            for _ in range(size // 4 // 8192 + 9):
                writer.write(bytes(8192))
    return paths

def whole(kind, count, size):
    if kind is dense:
        return np.ones((count, size // 4), "float32")
    if kind is ragged:
        return tf.RaggedTensor.from_row_lengths(np.ones(count * size // 4, "float32"), [size // 4] * count)
    return [b"%8d" % row * (size // 8 - 3) for row in range(count)]

def rows(kind, size):
    value = (lambda i: np.full(size // 4, i, "float32")) if kind is dense else (lambda i: b"%8d" % i * (size // 8 - 3))
    return (lambda: map(value, range(10**7))), tf.float32 if kind is dense else tf.string
"""

ANY = ("dense", "string", "joined", "ragged", "sparse")
CONSUMERS = ("eager", "function", "fit", "distribute")
LARGE, TINY = 256 << 10, 1 << 10
SOURCE = "data = Dataset.range({length}).map(lambda i: {kind}(i, {size}))"
# So that TensorFlow does not merge the map with the stage under test.
APART = "data = data.filter(lambda _: True)"


@dataclass(frozen=True)
class Holder:
    lines: tuple[str, ...]  # the last is the holder's
    kinds: tuple[str, ...] = ANY
    sizes: tuple[int, ...] = (LARGE, TINY)
    length: str = "10**6"
    copies: float = 1  # of count x size
    waits: bool = False


HOLDERS = {
    "shuffle": Holder((SOURCE, "data = data.shuffle({count})")),
    "prefetch": Holder(
        (
            SOURCE.replace("{kind}(i, {size})", "counted({kind}(i, {size}))"),
            "data = data.prefetch({count})",
        ),
        waits=True,
    ),
    "cache": Holder((SOURCE, "data = data.cache().shuffle({count} + 1)"), length="{count}"),
    "parallel map": Holder(
        ("data = Dataset.range(10**6).map(lambda i: counted({kind}(i, {size})), {count})",),
        sizes=(LARGE,),
        waits=True,
    ),
    "interleave, inner shuffles": Holder(
        (
            "inner = Dataset.range(10**6).map(lambda i: {kind}(i, {size}))",
            "data = Dataset.range(4).interleave(lambda _: inner.shuffle({count} // 4), 4).shuffle(4)",
        )
    ),
    # At its peak a batch has its elements and the tensor that it joins them into.
    "batch": Holder(
        (SOURCE, APART, "data = data.batch({count})"), ("dense",), length="{count}", copies=2
    ),
    "padded_batch": Holder(
        (SOURCE, "data = data.padded_batch({count}, [None])"),
        ("dense",),
        length="{count}",
        copies=2,
    ),
    "window": Holder(
        (SOURCE, "data = data.window({count}).flat_map(lambda w: w.take(1))"), length="{count}"
    ),
    "group_by_window": Holder(
        (
            SOURCE,
            "data = data.apply(tf.data.experimental.group_by_window("
            "lambda _: np.int64(0), lambda _, w: w.take(1), {count}))",
        ),
        length="{count}",
    ),
    "bucket_by_sequence_length": Holder(
        (
            SOURCE,
            "data = data.apply(tf.data.experimental.bucket_by_sequence_length("
            "lambda x: tf.cast(x[0], tf.int32) % 4, [1, 2, 3], [{count}] * 4))",
        ),
        ("dense",),
        length="{count}",
        copies=1.25,  # four half-full buckets, and the first of their batches
    ),
    "TFRecordDataset buffers": Holder(
        (
            "paths = record_files({count} * {size})",
            "data = tf.data.TFRecordDataset(paths, None, {count} * {size} // 4, 4).shuffle(8)",
        ),
        ("string",),
        (LARGE,),
    ),
    "from_tensor_slices": Holder(
        ("data = whole({kind}, {count}, {size})", "data = Dataset.from_tensor_slices(data)"),
        ("dense", "string", "ragged"),
    ),
    "from_generator, then shuffle": Holder(
        ("data = Dataset.from_generator(*rows({kind}, {size}))", "data = data.shuffle({count})"),
        ("dense", "string"),
    ),
}


@dataclass(frozen=True)
class Case:
    holder: str
    kind: str
    size: int
    count: int
    consumer: str
    autotune: bool

    @property
    def truth(self):
        return self.count * self.size * HOLDERS[self.holder].copies

    def lines(self):
        holder = HOLDERS[self.holder]
        values = {**vars(self), "length": holder.length.format(count=self.count)}
        ahead = self.count * holder.waits
        finish = f"{self.consumer}(finish(data, {ahead}, {self.autotune}))"
        return [line.format(**values) for line in holder.lines], finish


def every_case(seed, consumers=CONSUMERS):
    """Each holder with each kind and size of element; the rest is chosen by the seed."""
    chance = random.Random(seed)
    return [
        Case(
            name,
            kind,
            size,
            chance.randint(20, 32) * MIB // size,
            chance.choice(consumers),
            chance.random() < 0.5,
        )
        for name, holder in HOLDERS.items()
        for kind, size in itertools.product(holder.kinds, holder.sizes)
    ]


def measure(cases, python, folder):
    """Runs the cases as one job. Returns each one's largest stage on its line, from report.json."""
    text, holder_lines = PRELUDE.splitlines(), []
    for case in cases:
        building, finish = case.lines()
        text += building
        holder_lines.append(len(text))
        text.append(finish)
    watched = watch(folder, "--python", python, script(folder, "\n".join(text)).name, cwd=folder)
    assert watched.done.returncode == 0, watched.done.stderr
    return [
        max(watched.stages("job.py", line), key=lambda stage: stage["peak_bytes"] or 0)
        for line in holder_lines
    ]


def _jobs(version):
    """Before 2.9, pipelines can be told apart only by their stages' types, so each runs alone."""
    if version >= (2, 9):
        return [every_case(seed=0)]
    cases = every_case(0, ["session"] if version < (2, 0) else ["eager", "function"])
    plain = [case for case in cases if case.kind in ("dense", "string")]
    chance = random.Random(0)
    return [[chance.choice([case for case in plain if case.holder == name])] for name in HOLDERS]


def _row(python):
    asked = "import platform, tensorflow as tf; print(tf.__version__, platform.python_version())"
    version, pythons = run([python, "-c", asked]).stdout.split()
    errors, estimated = [], set()
    for cases in _jobs(tuple(map(int, version.split(".")[:2]))):
        with tempfile.TemporaryDirectory() as folder:
            for case, stage in zip(cases, measure(cases, python, folder), strict=True):
                error = (stage["peak_bytes"] or 0) / case.truth - 1
                errors.append((abs(error), f"{error:+.1%}", case.holder))
                if stage["method"] != "measured":
                    estimated.add(case.holder)
                if abs(error) > 0.05:
                    print(version, case, f"{error:+.1%}", stage["method"], file=sys.stderr)
    within = f"{sum(size <= 0.05 for size, *_ in errors)} of {len(errors)}"
    worst = "{1} ({2})".format(*max(errors))
    return version, pythons.rpartition(".")[0], within, worst, ", ".join(sorted(estimated))


if __name__ == "__main__":
    print("| TensorFlow | Python | within 5% | worst error | estimated |\n" + "| --- " * 5 + "|")
    with ThreadPoolExecutor(2) as pool:
        for row in pool.map(_row, map(os.path.abspath, sys.argv[1:] or [sys.executable])):
            print(f"| {' | '.join(row)} |", flush=True)
