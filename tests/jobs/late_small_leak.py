"""Keeps nothing for long enough that the ledger's detail goes off, and then keeps small blocks."""

import tensorflow as tf

weights = tf.ones([64, 64])
outputs, names = [], []

for step, x in enumerate(tf.data.Dataset.from_tensors(tf.ones([32, 64])).repeat(600)):
    for _ in range(24):
        x = x * 1.0
    if step >= 300:
        for _ in range(12):
            outputs.append(x @ weights)  # tensors
        names.extend([b"%0207d" % number for number in range(300)])  # objects

for _ in range(400):
    [x * 1.0 for _ in range(24)]

# With detail off, this tensor is seldom recorded. It is still not taken for foreign memory.
table = x * 2.0
rows = tf.data.Dataset.from_tensors(table).repeat(3000).map(lambda row: row + 1)
pairs = tf.data.Dataset.zip((rows, tf.data.Dataset.from_tensors(table).repeat()))
for _ in pairs.shuffle(2500):  # shuffle
    pass
