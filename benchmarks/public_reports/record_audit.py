"""The records of a TFRecord data set are checked, and their labels counted, before training.

After protocolbuffers/protobuf#24257, on TensorFlow 2.22.
"""

import collections
import os
import tempfile

import numpy as np
import tensorflow as tf

SIDE = 128


def write_shard(path, rng, count=200):
    with tf.io.TFRecordWriter(path) as writer:
        for _ in range(count):
            example = tf.train.Example()
            fields = example.features.feature
            fields["pixels"].bytes_list.value.append(rng.bytes(SIDE * SIDE * 3))
            fields["label"].int64_list.value.append(int(rng.integers(10)))
            writer.write(example.SerializeToString())


class Auditor:
    def __init__(self):
        self.example = tf.train.Example()  # cause
        self.labels = collections.Counter()
        self.dark = 0

    def check(self, record):
        self.example.ParseFromString(record)  # cause
        fields = self.example.features.feature
        pixels = np.frombuffer(fields["pixels"].bytes_list.value[0], np.uint8)
        self.dark += int(pixels.mean() < 20)
        self.labels[fields["label"].int64_list.value[0]] += 1


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "train.tfrecord")
        write_shard(path, np.random.default_rng(0))
        auditor = Auditor()
        for record in tf.data.TFRecordDataset([path] * 60):
            auditor.check(record.numpy())
    print(sorted(auditor.labels.items()), "dark:", auditor.dark)


if __name__ == "__main__":
    main()
