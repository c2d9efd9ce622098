"""TF1 graphs that grow, each of which has a safe patch. The argument names one."""

import sys

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
weights = tf.Variable(tf.zeros([512, 1024]))
total = tf.reduce_sum(weights)
session = tf.Session()
session.run(weights.initializer)

if sys.argv[1] == "pipeline":
    for day in range(12):
        rows = np.random.default_rng(day).random((1024, 1024), np.float32)
        dataset = tf.data.Dataset.from_tensor_slices(rows).batch(128)
        batch = tf.data.make_one_shot_iterator(dataset).get_next()
        print(sum(session.run(batch).sum() for _ in range(8)))
else:
    for step in range(25):
        value = np.full((512, 1024), step, np.float32)
        session.run(tf.assign(weights, value))
        print(session.run(total))
