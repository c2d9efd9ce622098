"""A convolutional net in a TF1 session, whose loop keeps every batch's first feature map."""

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()
images = tf.placeholder(tf.float32, [None, 28, 28, 1])
labels = tf.placeholder(tf.int64, [None])


def block(x, name, filters):
    kernel = tf.get_variable(name, [5, 5, x.shape[-1], filters])
    return tf.nn.max_pool2d(tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "SAME")), 2, 2, "SAME")


features = block(images, "first", 8)
flat = tf.reshape(block(features, "second", 32), [-1, 7 * 7 * 32])
loss = tf.losses.sparse_softmax_cross_entropy(labels, flat @ tf.get_variable("out", [1568, 10]))
update = tf.train.AdamOptimizer().minimize(loss)
chance, feature_maps = np.random.default_rng(0), []
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for _ in range(1200):
        feed = {images: chance.random([48, 28, 28, 1]), labels: chance.integers(10, size=48)}
        feature_maps.append(session.run([update, features], feed)[1])
