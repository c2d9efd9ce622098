"""A new graph and session for each trial: `kept_graphs.py CASE`."""

import gc
import sys
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

sys.path.insert(0, str(Path(__file__).parent / "site-packages"))

from framekit import summaries

TABLE = np.ones((1024, 2048), np.float32)


@tf.custom_gradient
def clipped(x):
    return tf.clip_by_value(x, 0.0, 1.0), lambda upstream: upstream


def trial(use):
    with tf.Graph().as_default():
        index = tf.placeholder(tf.int32, [])
        table = tf.constant(TABLE)
        total = tf.reduce_sum(tf.gather(table, index))
        use(total)
        with tf.Session() as session:
            session.run(total, {index: 0})


def custom_gradient(total):
    return clipped(total)


def in_library(total):
    summaries.watch(total)


OUTPUTS = []


def in_own_list(total):
    OUTPUTS.append(total)


def dropped(total):
    pass


for _ in range(20):
    trial(globals()[sys.argv[1]])
    gc.collect()
