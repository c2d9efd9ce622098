import os
import tempfile

import tensorflow as tf

with tempfile.TemporaryDirectory() as folder:
    paths = [os.path.join(folder, str(number)) for number in range(6)]
    for path in paths:
        with tf.io.TFRecordWriter(path) as writer:
            for _ in range(200):
                writer.write(bytes(100_000))
    for _ in tf.data.TFRecordDataset(paths, buffer_size=16 << 20, num_parallel_reads=6).batch(8):
        pass
