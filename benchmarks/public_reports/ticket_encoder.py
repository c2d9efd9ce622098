"""A self-attention encoder embeds support tickets, a few of which are very long.

After tensorflow/text#1203, on TensorFlow 2.22.
"""

import numpy as np
import tensorflow as tf

HEADS = 4
DEPTH = 16


class Encoder(tf.Module):
    def __init__(self):
        super().__init__()
        self.table = tf.Variable(tf.random.normal([5000, HEADS, DEPTH], seed=0))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)])
    def __call__(self, tokens):
        vectors = tf.transpose(tf.gather(self.table, tokens), [1, 0, 2])
        scores = tf.matmul(vectors, vectors, transpose_b=True) / DEPTH**0.5  # cause
        attended = tf.matmul(tf.nn.softmax(scores), vectors)  # cause
        return tf.reshape(tf.reduce_mean(attended, axis=1), [-1])


def tickets(count):
    rng = np.random.default_rng(0)
    for index in range(count):
        has_pasted_log = index % 250 == 170
        yield rng.integers(5000, size=6000 if has_pasted_log else 16 * rng.integers(2, 12))


def main():
    encoder = Encoder()
    centroid = np.zeros(HEADS * DEPTH)
    for count, tokens in enumerate(tickets(750), 1):
        embedding = encoder(tokens).numpy()  # cause
        centroid += (embedding - centroid) / count
    print("norm of the centroid:", np.linalg.norm(centroid))


if __name__ == "__main__":
    main()
