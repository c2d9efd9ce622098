"""A matrix factorization is fitted at several learning rates, each in an interactive session.

After tensorflow/tensorflow#13202, on TensorFlow 2.22.
"""

import numpy as np
import tensorflow.compat.v1 as tf

USERS = 60_000
RANK = 64


def build_graph():
    users = tf.get_variable("users", [USERS, RANK], initializer=tf.constant_initializer(0.1))
    items = tf.get_variable("items", [500, RANK])
    pairs = tf.placeholder(tf.int32, [None, 2], name="pairs")
    rate = tf.placeholder(tf.float32, [], name="rate")
    scores = tf.reduce_sum(tf.gather(users, pairs[:, 0]) * tf.gather(items, pairs[:, 1]), axis=1)
    loss = tf.reduce_mean(tf.square(scores - 1))
    return loss, tf.train.GradientDescentOptimizer(rate).minimize(loss)


def try_rate(rate, initializer, loss, update, rng):
    session = tf.InteractiveSession()  # cause
    session.run(initializer)  # cause
    for _ in range(30):
        feed = {"pairs:0": rng.integers([USERS, 500], size=[256, 2]), "rate:0": rate}
        update.run(feed)
    return loss.eval(feed)


def main():
    tf.disable_eager_execution()
    rng = np.random.default_rng(0)
    loss, update = build_graph()
    initializer = tf.global_variables_initializer()
    for rate in np.geomspace(0.01, 10, 24):
        print(f"rate {rate:.3f}: loss {try_rate(rate, initializer, loss, update, rng):.4f}")


if __name__ == "__main__":
    main()
