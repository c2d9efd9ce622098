"""A quantized projection is scored at many bit widths, each in a graph and a session of its own.

After tensorflow/tensorflow#27492, on TensorFlow 2.15.
"""

import gc

import numpy as np
import tensorflow.compat.v1 as tf

WIDTH = 2048


@tf.custom_gradient  # cause
def round_through(values):
    """Round, and pass the gradient straight through."""
    return tf.round(values), lambda upstream: upstream


def quantize(weights, levels):
    return round_through(weights * levels) / levels  # cause


def sensitivity(pretrained, batch, levels):
    with tf.Graph().as_default():
        inputs = tf.placeholder(tf.float32, [None, WIDTH])
        steps = tf.placeholder(tf.float32, [])
        weights = tf.constant(pretrained)  # cause
        error = tf.matmul(inputs, quantize(weights, steps) - tf.stop_gradient(weights))  # cause
        loss = tf.reduce_mean(tf.square(error))
        slope = tf.norm(tf.gradients(loss, weights)[0])
        config = tf.ConfigProto()
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        with tf.Session(config=config) as session:
            return session.run([loss, slope], {inputs: batch, steps: levels})


def main():
    rng = np.random.default_rng(0)
    pretrained = rng.standard_normal([WIDTH, WIDTH], np.float32)
    batch = rng.standard_normal([8, WIDTH], np.float32)
    for levels in range(2, 16):
        loss, slope = sensitivity(pretrained, batch, float(levels))
        print(f"{levels} levels: error {loss:.4f}, slope {slope:.4f}")
        gc.collect()


if __name__ == "__main__":
    main()
