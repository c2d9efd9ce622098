"""Train a user tower, and track how its top recommendations move."""

import zlib

import numpy as np
import tensorflow as tf

tf1 = tf.compat.v1
tf1.disable_eager_execution()

DIM = 64
STEPS = 120
REPORT_EVERY = 4

rs = np.random.RandomState(2)
catalogue = rs.normal(size=(12_000, DIM)).astype(np.float32)
taste = rs.normal(size=(32, DIM)).astype(np.float32)

users = tf1.placeholder(tf.float32, [None, 32], name="users")
clicked = tf1.placeholder(tf.float32, [None, DIM], name="clicked")
tower = tf1.get_variable("tower", [32, DIM], initializer=tf1.zeros_initializer())
query = tf.matmul(users, tower)
cost = tf.reduce_mean(tf.square(query - clicked))
train_op = tf1.train.MomentumOptimizer(0.5, 0.9).minimize(cost)

sess = tf1.Session()
sess.run(tf1.global_variables_initializer())
crc = 0
for it in range(1, STEPS + 1):
    profile = rs.normal(size=(48, 32)).astype(np.float32)
    feed = {users: profile, clicked: profile @ taste}
    _, current = sess.run([train_op, cost], feed_dict=feed)
    if it % REPORT_EVERY == 0:
        affinity = tf.matmul(query, catalogue, transpose_b=True)
        shortlist = tf.nn.top_k(affinity, k=5).indices
        crc = zlib.crc32(sess.run(shortlist, feed_dict=feed).tobytes(), crc)
        print(f"iter {it} cost {current:.5f} shortlist {crc:08x}")
sess.close()
