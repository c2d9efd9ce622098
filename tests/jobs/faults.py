"""Leaks in eager TensorFlow and Keras. The argument names one."""

import gc
import sys
import time

import numpy as np
import tensorflow as tf

TABLE = np.ones((256, 1024), np.float32)


class Options:
    pass


@tf.function
def project(x, scale=1.0, options=None):  # project
    return tf.reduce_sum(x) * scale + TABLE


def python_number():
    for step in range(20):
        project(tf.ones([4]), 0.5**step)  # number


def shape():
    for step in range(20):
        project(tf.ones([step + 1]))  # shape


def new_object():
    kept = []
    for _ in range(20):
        kept.append(Options())
        project(tf.ones([4]), options=kept[-1])  # object


def few_shapes():
    for step in range(300):
        project(tf.ones([step % 6 + 1]))


def function_in_loop():
    functions = []
    for _ in range(20):
        functions.append(tf.function(lambda x: x + TABLE))  # function
        functions[-1](tf.ones([1024]))


def map_in_loop():
    data = tf.data.Dataset.range(2)
    for _ in range(16):
        data = data.map(lambda i: i + tf.cast(tf.reduce_min(TABLE), tf.int64))  # map
        list(data)
        gc.collect()  # or its garbage is sometimes a second finding


def seeds():
    for step in range(2500):
        tf.random.uniform([2], seed=step)  # seed


def global_seed():
    tf.random.set_seed(1)
    for _ in range(24_000):
        tf.random.shuffle([1, 2, 3])


def open_tape():
    weights = tf.Variable(TABLE)
    with tf.GradientTape(persistent=True) as tape:  # tape
        for _ in range(150):
            loss = tf.reduce_sum(tf.tanh(weights))
            with tape.stop_recording():
                weights.assign_sub(tape.gradient(loss, weights))
            sum(range(200_000))


def closed_tapes():
    weights, losses = tf.Variable(TABLE), []
    for _ in range(100):
        with tf.GradientTape() as tape:
            output = tf.tanh(weights)  # output
        weights.assign_sub(tape.gradient(output, weights))
        losses.append(output)
        sum(range(200_000))


def generators():
    def dataset(rows):
        spec = tf.TensorSpec([], tf.float32)
        return tf.data.Dataset.from_generator(lambda: rows[:2], output_signature=spec)  # generator

    for _ in range(16):
        list(dataset(np.ones(1 << 21, np.float32)))
        gc.collect()


def hoarding_generator():
    def rows():
        served = []
        for _ in range(80):
            served.append(np.ones(1 << 18, np.float32))  # served
            yield 1.0

    for _ in tf.data.Dataset.from_generator(rows, output_signature=tf.TensorSpec([], tf.float32)):
        sum(range(200_000))


def build():
    layers = [tf.keras.Input((1000,)), tf.keras.layers.Dense(1000)]
    return tf.keras.Sequential(layers)  # model


def models_kept():
    trials = []
    for _ in range(16):
        tf.keras.backend.clear_session()
        trials.append({"model": build()})
        trials[-1]["model"].predict_on_batch(np.ones((1, 1000), np.float32))


class Wide(tf.keras.Sequential):
    def __init__(self):
        super().__init__([tf.keras.Input((1000,)), tf.keras.layers.Dense(1000)])


def models_dropped():
    for _ in range(14):
        model = Wide()  # subclass
        model.compile("adam", "mse")
        model.train_on_batch(np.ones((1, 1000), np.float32), np.ones((1, 1000), np.float32))
        gc.collect()


class Probe(tf.keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.outputs = []

    def on_train_batch_end(self, batch, logs=None):
        self.outputs.append(tf.fill([1 << 18], 1.0))  # callback


def callback():
    model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(np.ones((80, 4)), np.ones(80), batch_size=1, verbose=0, callbacks=[Probe()])


class Spy(tf.keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.seen = []

    def call(self, inputs):
        self.seen.append(tf.tile(inputs, [256, 1]))  # layer
        return inputs


def layer():
    dense = [tf.keras.layers.Dense(1024) for _ in range(20)]
    model = tf.keras.Sequential([*dense, Spy()])
    for _ in range(60):
        model(tf.ones([1, 1024]))
        time.sleep(0.02)


def variables():
    snapshots = []
    for _ in range(60):
        snapshots.append(tf.Variable(TABLE))  # variable
        time.sleep(0.02)


def tensor_slices():
    rows = []
    for step in range(60):
        rows.append(tf.fill([256, 1024], float(step))[8:9])  # sliced
        time.sleep(0.02)


def strings():
    requests = []
    for step in range(60):
        requests.append({"step": step, "body": tf.io.serialize_tensor(TABLE)})  # strings
        time.sleep(0.02)


def deleted_dataset():
    rows = np.ones((100, 1 << 18), np.float32)
    data = tf.data.Dataset.from_tensor_slices(rows)  # source
    batches = iter(data.batch(1))
    del rows, data
    for _ in range(30):
        next(batches)


globals()[sys.argv[1]]()
