"""Three loops that stress different hooks. Prints the seconds that each takes after a warm-up."""

import time

import tensorflow as tf

Dataset = tf.data.Dataset
model = tf.keras.Sequential(
    [
        tf.keras.Input([40, 40, 3]),
        tf.keras.layers.Conv2D(24, 3, activation="relu"),
        tf.keras.layers.Conv2D(24, 3, strides=2, activation="relu"),
        tf.keras.layers.Flatten(),
        tf.keras.layers.Dense(1),
    ]
)
model.compile("sgd", "mse")
matrix = tf.Variable(tf.eye(24))


def keras_training(size):
    images = Dataset.range(32 * size).map(lambda i: (tf.random.uniform([40, 40, 3]), i % 2))
    model.fit(images.shuffle(256).batch(32), epochs=2, verbose=0)


def small_eager_ops(size):
    for x in Dataset.from_tensors(tf.ones([8, 24])).repeat(25 * size):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(x @ matrix) @ matrix)
        matrix.assign_sub(1e-6 * tape.gradient(loss, matrix))


def tiny_elements(size):
    for _ in Dataset.range(1000 * size).map(lambda i: [i, i + 1]).shuffle(5000).batch(500):
        pass


for workload in (keras_training, small_eager_ops, tiny_elements):
    workload(3)
    start = time.perf_counter()
    workload(80)
    print(workload.__name__, time.perf_counter() - start)
