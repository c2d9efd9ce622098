"""Pipelines that other jobs import."""

import tensorflow as tf

KIB = 256  # float32 values


def blocks(count, kib):
    return tf.data.Dataset.range(count).map(lambda i: tf.fill([kib * KIB], tf.cast(i, "float32")))


def mixed(buffer):
    return (
        blocks(2000, 64)
        .map(lambda x: x + 1)  # first map
        .shuffle(  # helper shuffle
            buffer,
            seed=1,
        )
        .map(lambda x: x + 2)  # second map
        .batch(2)
    )
