"""A recommender keeps a recurrent state for each visitor's session in a TensorFlow hash table.

After tensorflow/tensorflow#11080, on TensorFlow 2.22.
"""

import numpy as np
import tensorflow as tf

STATE = 256
ACTIVE = 256


class SessionModel(tf.Module):
    def __init__(self):
        super().__init__()
        self.states = tf.lookup.experimental.MutableHashTable(  # cause
            tf.int64, tf.float32, tf.zeros([STATE])
        )
        self.items = tf.Variable(tf.random.normal([100, STATE], seed=0))

    @tf.function
    def observe(self, sessions, clicks):
        state = tf.tanh(0.9 * self.states.lookup(sessions) + tf.gather(self.items, clicks))
        self.states.insert(sessions, state)  # cause
        return tf.argmax(tf.matmul(state, self.items, transpose_b=True), axis=1)


def traffic(ticks):
    """Yield the open sessions and their clicks. Half of the sessions end at each tick."""
    rng = np.random.default_rng(0)
    for tick in range(ticks):
        yield np.arange(ACTIVE) + tick * ACTIVE // 2, rng.integers(100, size=ACTIVE)


def main():
    model = SessionModel()
    repeats = 0
    for sessions, clicks in traffic(2200):
        suggestions = model.observe(sessions, clicks)  # cause
        repeats += int((suggestions.numpy() == clicks).sum())
    print("suggested the clicked item", repeats, "times")


if __name__ == "__main__":
    main()
