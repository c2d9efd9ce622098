"""Needs 600 MiB of tensors once, and little afterwards."""

import time

import tensorflow as tf

blocks = [tf.fill([1 << 20], float(i)) for i in range(150)]
del blocks
for _ in tf.data.Dataset.range(200):
    time.sleep(0.02)
