"""Jobs whose memory is kept by one of TensorFlow's stateful resources or caches.

The argument names a function, which returns the step to repeat.
"""

import sys
import time

import numpy as np
import tensorflow as tf

STEPS = 400
ROWS, WIDTH = 256, 256


def string_table():
    counts = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)

    @tf.function
    def count(step):
        words = tf.strings.as_string(step * ROWS + tf.range(ROWS), width=1000)
        counts.insert(words, counts.lookup(words) + 1)

    return lambda step: count(tf.constant(step))


def table():
    rows = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, tf.zeros(WIDTH))

    @tf.function
    def store(keys):
        rows.insert(keys, tf.ones([ROWS, WIDTH]))

    return lambda step: store(np.arange(ROWS) + step * ROWS)


def trimmed_table():
    recent = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, tf.zeros(WIDTH))

    @tf.function
    def replace(keys):
        recent.insert(keys, tf.ones([ROWS, WIDTH]))
        recent.remove(keys - 4 * ROWS)

    return lambda step: replace(np.arange(ROWS) + step * ROWS)


def queue():
    pending = tf.queue.FIFOQueue(-1, tf.float32, shapes=[WIDTH])

    @tf.function
    def exchange():
        pending.enqueue_many(tf.random.uniform([ROWS, WIDTH]))
        return pending.dequeue_many(ROWS // 8)

    return lambda step: exchange()


def single_queue():
    singles = tf.queue.FIFOQueue(-1, tf.float32)

    @tf.function
    def push():
        singles.enqueue(tf.random.uniform([ROWS, WIDTH]))

    return lambda step: push()


def staging_area():
    @tf.function
    def stage():
        tf.raw_ops.Stage(values=[tf.random.uniform([ROWS, WIDTH])], shared_name="area")

    return lambda step: stage()


def tensor_arrays():
    def scatter(step):
        handle, flow = tf.raw_ops.TensorArrayV3(size=ROWS, dtype=tf.float32)
        rows = tf.ones([ROWS, WIDTH])
        tf.raw_ops.TensorArrayScatterV3(
            handle=handle, indices=tf.range(ROWS), value=rows, flow_in=flow
        )

    return scatter


def scalars(convert=float):
    signal = tf.ones([2])

    def scale(step):
        for row in range(ROWS):
            signal * convert(step + row / ROWS)

    return scale


def numpy_scalars():
    return scalars(lambda number: np.array(number, "float32"))


def kept_constants():
    kept = []
    return lambda step: kept.extend(tf.constant([step, row]) for row in range(ROWS))


run = globals()[sys.argv[1]]()
for number in range(STEPS):
    run(number)
    time.sleep(0.01)
