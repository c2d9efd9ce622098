"""A bigram language model is trained on random windows of a memory-mapped token file.

After numpy/numpy#21292, on TensorFlow 2.22.
"""

import os
import tempfile

import numpy as np
import tensorflow as tf

VOCABULARY = 64
WINDOW = 64


def write_corpus(path):
    chunk = np.random.default_rng(0).integers(VOCABULARY, size=2**20, dtype=np.uint16)
    with open(path, "wb") as file:
        for _ in range(250):
            file.write(chunk)


class Corpus:
    def __init__(self, path):
        self.tokens = np.memmap(path, np.uint16, mode="r")  # cause
        self.rng = np.random.default_rng(1)

    def batch(self, size):
        starts = self.rng.integers(len(self.tokens) - WINDOW, size=size)
        return np.stack([self.tokens[at : at + WINDOW].astype(np.int32) for at in starts])  # cause


@tf.function
def train_step(table, windows):
    with tf.GradientTape() as tape:
        logits = tf.gather(table, windows[:, :-1])
        loss = tf.reduce_mean(
            tf.nn.sparse_softmax_cross_entropy_with_logits(windows[:, 1:], logits)
        )
    table.scatter_sub(tape.gradient(loss, table))
    return loss


def main():
    table = tf.Variable(tf.zeros([VOCABULARY, VOCABULARY]))
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "train.bin")
        write_corpus(path)
        corpus = Corpus(path)
        for _ in range(1200):
            loss = train_step(table, corpus.batch(8))
    print(f"loss {loss:.3f}")


if __name__ == "__main__":
    main()
