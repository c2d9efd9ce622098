"""A worker trains a click model whose embedding rows come from a table outside TensorFlow.

After sql-machine-learning/elasticdl#1144, on TensorFlow 2.22.
"""

import numpy as np
import tensorflow as tf

DIMENSIONS = 64
FIELDS = 16
BATCH = 128


class ExternalEmbedding:
    def __init__(self, rows, tape):
        self.table = np.random.default_rng(0).normal(0, 0.1, [rows, DIMENSIONS]).astype("float32")
        self.tape = tape

    def lookup(self, ids):
        vectors = tf.constant(self.table[ids])  # cause
        self.tape.watch(vectors)  # cause
        return vectors

    def push(self, ids, gradient):
        self.table[ids] -= 0.1 * gradient.numpy()


class Worker:
    def __init__(self):
        self.tape = tf.GradientTape(persistent=True)  # cause
        self.embedding = ExternalEmbedding(20_000, self.tape)
        self.hidden = tf.Variable(tf.random.normal([FIELDS * DIMENSIONS, 32], stddev=0.05))
        self.output = tf.Variable(tf.random.normal([32], stddev=0.05))

    def train(self, ids, clicked):
        with self.tape:  # cause
            vectors = self.embedding.lookup(ids)  # cause
            hidden = tf.nn.relu(tf.reshape(vectors, [BATCH, -1]) @ self.hidden)
            logits = tf.linalg.matvec(hidden, self.output)
            loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(clicked, logits))
        gradients = self.tape.gradient(loss, [vectors, self.hidden, self.output])
        self.embedding.push(ids, gradients[0])
        self.hidden.assign_sub(0.1 * gradients[1])
        self.output.assign_sub(0.1 * gradients[2])
        return float(loss)


def main():
    rng = np.random.default_rng(1)
    worker = Worker()
    for step in range(500):
        ids = rng.integers(20_000, size=[BATCH, FIELDS])
        loss = worker.train(ids, (ids[:, 0] % 2).astype("float32"))
        if step % 200 == 0:
            print(f"step {step}: loss {loss:.3f}")


if __name__ == "__main__":
    main()
