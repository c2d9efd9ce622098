"""A large embedding table is trained with each microbatch's gradient clipped on its own.

After tensorflow/privacy#126, on TensorFlow 2.22.
"""

import numpy as np
import tensorflow as tf

VOCABULARY = 200_000
DIMENSIONS = 64
MICROBATCHES = 12


def microbatch_gradient(table, ids, labels):
    with tf.GradientTape() as tape:
        logits = tf.reduce_sum(tf.gather(table, ids), axis=[1, 2])
        loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))
    gradient = tf.clip_by_norm(tape.gradient(loss, table), 1.0)
    return tf.convert_to_tensor(gradient)  # cause


def train_step(table, ids, labels):
    gradients = [microbatch_gradient(table, *part) for part in zip(ids, labels)]  # cause
    table.assign_sub(0.1 / MICROBATCHES * tf.add_n(gradients))


def main():
    rng = np.random.default_rng(0)
    table = tf.Variable(tf.fill([VOCABULARY, DIMENSIONS], 0.001))
    for _ in range(5):
        ids = rng.integers(VOCABULARY, size=[MICROBATCHES, 4, 20])
        train_step(table, ids, (ids[..., 0] % 2).astype("float32"))
    print("mean weight:", float(tf.reduce_mean(table)))


if __name__ == "__main__":
    main()
