"""A two-stage classifier runs its second stage only when the first is unsure.

After tensorflow/tensorflow#21953, on TensorFlow 2.22.
"""

import numpy as np
import tensorflow.compat.v1 as tf

FRAMES = 256
BANDS = 40


class Cascade:
    def __init__(self):
        graph = tf.Graph()
        with graph.as_default():
            self.clip = tf.placeholder(tf.float32, [FRAMES, BANDS])
            self.context = tf.placeholder(tf.float32, [512])
            encoder = tf.Variable(tf.random.normal([BANDS, 512], seed=1))
            features = tf.tanh(tf.matmul(self.clip, encoder))
            self.quick = tf.reduce_mean(features)
            self.careful = tf.reduce_max(tf.reduce_sum(features * self.context, axis=1))
            initializer = tf.global_variables_initializer()
        graph.finalize()
        self.session = tf.Session(graph=graph)
        self.session.run(initializer)

    def classify(self, clip, load_context):
        fetches = [self.quick, self.careful]
        run = self.session.partial_run_setup(fetches, [self.clip, self.context])  # cause
        score = self.session.partial_run(run, self.quick, {self.clip: clip})  # cause
        if abs(score) > 0.001:
            return score > 0  # cause
        return self.session.partial_run(run, self.careful, {self.context: load_context()}) > 40


def main():
    rng = np.random.default_rng(0)
    cascade = Cascade()
    positives = 0
    for _ in range(1500):
        clip = rng.standard_normal([FRAMES, BANDS], np.float32)
        positives += cascade.classify(clip, lambda: rng.standard_normal(512, np.float32))
    print("positives:", positives)


if __name__ == "__main__":
    main()
