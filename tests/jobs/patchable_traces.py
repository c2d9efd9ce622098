"""Functions that are traced again, each of which has a safe patch. The argument names one."""

import sys
import tempfile

import numpy as np
import tensorflow as tf

TABLE = np.random.default_rng(0).random((1024, 1024), np.float32)  # Each trace has a copy.
weights = tf.Variable(tf.ones([1024]))


@tf.function
def descend(rate):
    return weights.assign_sub(rate * tf.reduce_mean(weights * TABLE, axis=0))


@tf.function
def score(tokens):
    return tf.reduce_sum(tf.gather(weights * TABLE, tokens))


class Scorer(tf.Module):
    def __init__(self):
        self.table = tf.Variable(np.tile(TABLE, 3))

    @tf.function(input_signature=[tf.TensorSpec([], tf.int32)])
    def __call__(self, row):
        return tf.reduce_sum(tf.gather(self.table, row))


def number():
    for step in range(20):
        print(descend(0.1 * 0.9**step).numpy()[0])


def shape():
    for length in range(1, 21):
        print(score(tf.range(length)).numpy())


def load():
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(Scorer(), folder)
        for row in range(40):
            scorer = tf.saved_model.load(folder)
            print(scorer(row).numpy())


if sys.argv[1] == "number":
    number()
elif sys.argv[1] == "shape":
    shape()
else:
    load()
