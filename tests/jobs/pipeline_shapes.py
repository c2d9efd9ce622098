"""Small pipelines, written in many ways. Each function in CASES returns the datasets to compare."""

import functools
import sys

import numpy as np
import tensorflow as tf

Dataset = tf.data.Dataset
CASES = {}
AUGMENTS = False
BUFFER = 5
offset = tf.Variable(0, dtype=tf.int64)
generator = tf.random.Generator.from_seed(1)
table = tf.lookup.StaticHashTable(
    tf.lookup.KeyValueTensorInitializer(tf.range(3, dtype=tf.int64), [7, 8, 9]), 0
)


def case(function):
    CASES[function.__name__] = function
    return function


def decode(index):
    return tf.fill([4], index)


def double(row):
    return row * 2


def jitter(row):
    return row + tf.random.uniform([], 0, 99, tf.int64)


@tf.function
def traced_jitter(row):
    return tf.cond(row >= 0, lambda: jitter(row), lambda: row)


@tf.function
def traced_decode(index):
    return tf.cond(index > 3, lambda: decode(index), lambda: decode(-index))


def decode_or_augment(index):
    if AUGMENTS:
        index = jitter(index)
    return decode(index)


def scale(row, factor):
    return row * factor


# Moves that keep the elements


@case
def one_line():
    return [Dataset.range(9).map(double).map(decode).shuffle(5).batch(2)]


@case
def reassigned():
    data = Dataset.range(9)
    data = data.map(traced_decode, num_parallel_calls=2)
    data = data.map(functools.partial(scale, factor=3))
    data = data.shuffle(BUFFER, seed=3)
    return [data]


@case
def looked_up():
    return [Dataset.range(9).map(table.lookup).cache()]


@case
def conditional(training=True):
    data = Dataset.range(9).map(decode)
    if training:
        data = data.shuffle(5)
        data = data.map(double)
    return [data]


@case
def own_length():
    data = Dataset.range(9).map(decode)
    data = data.shuffle(len(data))
    return [data]


@case
def late_size():
    data = Dataset.range(9).map(decode)
    size = 2 + 3
    data = data.shuffle(size)
    return [data]


@case
def named_steps():
    numbers = Dataset.range(9)
    rows = numbers.map(decode)
    mixed = rows.shuffle(5)
    return [mixed.batch(2)]


@case
def split_in_two():
    data = Dataset.range(9).map(decode)
    held_out = data.take(3)
    train = data.skip(3).shuffle(5)
    return [train, held_out]


@case
def shuffled_in_loop():
    rows = Dataset.range(9).map(decode)
    epochs = []
    for epoch in range(2):
        epochs.append(rows.shuffle(5, seed=epoch))
    return epochs


@case
def fused_repeat():
    return [Dataset.range(9).map(decode).shuffle(5).repeat(3)]


@case
def cached_batches():
    return [Dataset.range(9).shuffle(4).map(decode).batch(2).cache()]


class Loader:
    def rows(self):
        return Dataset.range(9).map(decode)

    def mixed(self):
        return self.rows().shuffle(BUFFER)


@case
def in_methods():
    return [Loader().mixed()]


def prepare(data, size):
    return data.shuffle(size).batch(2)


@case
def in_callee():
    return [prepare(Dataset.range(9).map(decode), 5)]


# Moves that may not


@case
def random_map():
    return [Dataset.range(9).map(jitter).cache()]


@case
def nested_random():
    return [Dataset.range(9).map(traced_jitter).cache()]


@case
def random_generator():
    return [Dataset.range(9).map(lambda i: i + generator.uniform([], 0, 9, tf.int64)).shuffle(5)]


@case
def reads_variable():
    return [Dataset.range(9).map(lambda i: i + offset).cache()]


@case
def python_map():
    return [Dataset.range(9).map(lambda i: tf.numpy_function(np.abs, [i], tf.int64)).cache()]


@case
def random_in_other_runs():
    return [Dataset.range(9).map(decode_or_augment).cache()]


@case
def stage_in_other_runs():
    data = Dataset.range(9).map(decode)
    if AUGMENTS:
        data = data.map(jitter)
    return [data.cache()]


@case
def cached_files():
    return [Dataset.from_tensor_slices([__file__]).map(tf.io.read_file).cache().take(0)]


@case
def file_cache():
    return [Dataset.range(9).map(decode).cache(sys.argv[0] + ".cache").shuffle(5).take(0)]


@case
def filtered():
    return [Dataset.range(9).map(decode).filter(lambda row: row[0] > 2).shuffle(5)]


@case
def shuffled_batches():
    return [Dataset.range(9).map(decode).batch(2).shuffle(5)]


# Caches to remove


@case
def endless():
    data = Dataset.range(9).shuffle(5).repeat()
    data = data.map(decode).cache()
    return [data.take(30)]


@case
def finite_repeat():
    return [Dataset.range(9).map(decode).repeat(2).cache()]


@case
def frozen_order():
    return [Dataset.range(9).shuffle(5).repeat(2).cache()]


@case
def cut_short():
    return [Dataset.range(9).map(decode).cache().take(4)]


@case
def shuffled_and_cut_short():
    return [Dataset.range(BUFFER * 2).shuffle(5).cache().batch(2).take(3)]


@case
def maybe_cut_short(count=4):
    return [Dataset.range(9).shuffle(5).cache().take(count)]


# Sizes


@case
def prefetched():
    return [Dataset.range(9).shuffle(5).map(decode).prefetch(BUFFER * 2)]


@case
def prefetched_variable():
    return [Dataset.range(9).map(lambda i: i + offset).prefetch(8)]


@case
def parallel():
    return [Dataset.range(9).map(decode, num_parallel_calls=8)]


@case
def interleaved():
    return [Dataset.range(9).interleave(Dataset.range, cycle_length=3, num_parallel_calls=3)]


@case
def interleaved_freely():
    return [Dataset.range(9).interleave(Dataset.range, num_parallel_calls=3)]


# Views


@case
def sliced_by_name():
    return [Dataset.range(3).map(lambda i: {"a": decode(i)}).flat_map(Dataset.from_tensor_slices)]


def to_rows(left, right):
    return tf.data.Dataset.from_tensor_slices((left, right)).skip(1)


@case
def sliced_in_function():
    return [Dataset.range(3).map(lambda i: (decode(i), decode(-i))).interleave(to_rows, 2)]


def crop(index):
    part = decode(index)[:2]
    return part, index


@case
def sliced_in_map():
    return [Dataset.range(3).map(crop)]


# Python code


def load_row(index):
    return np.full(4, index)


@case
def pure_python():
    return [Dataset.range(9).map(lambda i: tf.numpy_function(load_row, [i], tf.int64)).shuffle(5)]


def seeded_rows():
    numbers = np.random.default_rng(0)
    for _ in range(9):
        yield numbers.integers(9)


@case
def pure_generator():
    return [Dataset.from_generator(seeded_rows, tf.int64).prefetch(8)]


def drawn_rows():
    for _ in range(9):
        yield np.random.randint(9)


@case
def random_rows():
    return [Dataset.from_generator(drawn_rows, tf.int64).prefetch(8)]


# Arrays


@case
def constant_arrays():
    images, labels = np.ones((9, 2), np.float32), np.arange(9)
    data = tf.data.Dataset.from_tensor_slices((images, labels)).batch(2)
    return [data.take(len(data) - 1)]


@case
def named_arrays():
    columns = {"image": np.ones((9, 2), np.float32), "label": np.arange(9)}
    return [tf.data.Dataset.from_tensor_slices(columns)]


@case
def cached_and_shuffled(training=True):
    data = Dataset.range(9).map(decode).cache()
    if training:
        data = data.shuffle(5)
    return [data]


@case
def changed_array():
    images = np.ones((9, 2), np.float32)
    data = Dataset.from_tensor_slices(tf.exp(images))
    later = Dataset.from_tensor_slices(images)
    images[0] = 0
    return [data, later]


@case
def restarted():
    data = Dataset.range(9).shuffle(9).repeat().prefetch(50)
    for _ in range(2):
        list(data.take(3))
    return [data.take(3)]


@case
def started_once():
    data = Dataset.range(9).shuffle(9).repeat().prefetch(50)
    for _ in data.take(3):
        pass
    return [Dataset.range(9)]


@case
def cached_by_reading_ahead():
    data = Dataset.range(9).shuffle(9).cache().prefetch(50).take(3)
    list(data)
    list(data)
    return [data]


def read_twice(build):
    tf.random.set_seed(1)
    return [str(list(data.as_numpy_iterator())) for data in build() for _ in range(2)]


if __name__ == "__main__":
    for build in CASES.values():
        build()
