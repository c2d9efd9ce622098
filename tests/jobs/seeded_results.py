"""Uses every unseeded source of random numbers, and every kind of result that a rerun records."""

import random

import numpy as np
import tensorflow as tf

if tf.__version__.startswith("1."):
    tf.compat.v1.enable_eager_execution()


def train():
    x = np.random.default_rng().random((32, 4)).astype("f")
    y = np.random.rand(32, 1).astype("f")
    layers = tf.keras.layers
    model = tf.keras.Sequential([layers.Dense(3, input_shape=(4,)), layers.Dropout(0.5)])
    model.add(layers.Dense(1))
    model.compile("sgd", "mse")
    model.fit(tf.data.Dataset.from_tensor_slices((x, y)).shuffle(32).batch(8), epochs=2, verbose=1)


def iterate():
    total = tf.Variable(0.0)

    @tf.function
    def step(batch):
        total.assign_add(tf.random.uniform([]))
        return tf.reduce_sum(batch["number"])

    data = tf.data.Dataset.range(12).shuffle(12)
    data = data.map(lambda i: {"number": i, "text": tf.strings.as_string(i)}).batch(2)
    for batch in data:
        step(batch)


def run_session():
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        weight = v1.Variable(tf.random.uniform([3]))
        update = v1.assign_add(weight, tf.random.normal([3]))
        batch = v1.data.make_one_shot_iterator(tf.data.Dataset.range(9).shuffle(9)).get_next()
        session.run(v1.global_variables_initializer())
        for _ in range(5):
            session.run(batch)
            session.run(update)


train()
iterate()
run_session()
print(random.random(), list(set("abcdefgh")))
print("distinct draws:", len({float(tf.random.uniform([])) for _ in range(5)}))
