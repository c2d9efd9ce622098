"""Keeps nothing for long enough that the ledger's detail goes off, and then keeps small tensors."""

import tensorflow as tf

weights = tf.ones([64, 64])
outputs = []

for step, x in enumerate(tf.data.Dataset.from_tensors(tf.ones([32, 64])).repeat(900)):
    for _ in range(24):
        x = x * 1.0
    if step >= 300:
        for _ in range(12):
            outputs.append(x @ weights)
