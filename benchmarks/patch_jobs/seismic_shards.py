"""Export seismometer traces to shards, read them back and checksum their spectra."""

import hashlib
import os
import tempfile

import numpy as np
import tensorflow as tf

MB = 1024 * 1024
STATIONS = 6
TRACES_PER_STATION = 840
TRACE_LENGTH = 16_384
IO_CHUNK = 64 * MB


def export(folder):
    rng = np.random.default_rng(8)
    paths = []
    for station in range(STATIONS):
        path = os.path.join(folder, f"station-{station:02d}.tfrecord")
        background = rng.standard_normal(TRACE_LENGTH, dtype=np.float32)
        with tf.io.TFRecordWriter(path) as writer:
            for shift in range(TRACES_PER_STATION):
                writer.write(np.roll(background, 7 * shift).tobytes())
        paths.append(path)
    return paths


def read(paths):
    records = tf.data.Dataset.from_tensor_slices(paths).interleave(
        lambda path: tf.data.TFRecordDataset(path, buffer_size=IO_CHUNK),
        cycle_length=STATIONS,
    )
    return records.map(lambda raw: tf.io.decode_raw(raw, tf.float32)).batch(12)


with tempfile.TemporaryDirectory() as workdir:
    shards = export(workdir)
    print("chunks per shard:", -(-os.path.getsize(shards[0]) // IO_CHUNK))
    checksum = hashlib.sha1()
    for traces in read(shards):
        spectra = tf.abs(tf.signal.stft(traces, frame_length=512, frame_step=256))
        checksum.update(tf.argmax(spectra, axis=-1).numpy().tobytes())
    print(checksum.hexdigest())
