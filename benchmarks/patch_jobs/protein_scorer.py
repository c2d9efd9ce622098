"""Assign protein sequences to families with a fixed profile bank."""

import collections

import numpy as np
import tensorflow as tf

RESIDUES, FEATURES, FAMILIES = 20, 128, 1200

generator = np.random.RandomState(33)
residue_table = tf.Variable(generator.randn(RESIDUES, FEATURES).astype("float32"))
profiles = generator.randn(FEATURES, FAMILIES).astype("float32")


@tf.function
def best_family(sequence):
    embedded = tf.nn.embedding_lookup(residue_table, sequence)
    pairs = tf.tanh(embedded[1:] * embedded[:-1])
    scores = tf.reduce_mean(tf.matmul(pairs, profiles), axis=0)
    return tf.argmax(scores), tf.reduce_max(scores)


def proteome(size):
    for length in generator.randint(60, 900, size):
        yield generator.randint(0, RESIDUES, length).astype("int32")


def main():
    census = collections.Counter()
    total = 0.0
    for residues in proteome(170):
        family, score = best_family(tf.constant(residues))
        census[int(family)] += 1
        total += float(score)
    print(sorted(census.items()))
    print(f"mean score {total / census.total():.3f}")


main()
