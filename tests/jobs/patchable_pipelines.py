"""Pipelines that hold 200 MiB or more, and that a safe patch shrinks. The argument names one."""

import sys
import time
import zlib

import numpy as np
import tensorflow as tf

Dataset = tf.data.Dataset


def picture(index):
    return tf.random.stateless_uniform([256, 256], [index, 0])


def recording(index):
    return tf.random.stateless_uniform([64, 2048], [index, 0])


def shuffle():
    return Dataset.range(1000).map(picture).shuffle(900).batch(8)


def cache():
    return Dataset.range(20).repeat().map(picture).cache().batch(8).take(120)


def prefetch():
    return Dataset.range(1600).map(picture).batch(8).prefetch(150)


def episodes():
    frames = Dataset.range(10**6).map(recording).flat_map(Dataset.from_tensor_slices)
    return frames.shuffle(8000).batch(256).take(200)


def clips():
    starts = Dataset.range(1600).map(recording).map(lambda samples: samples[:1])
    return starts.shuffle(500).batch(8)


def arrays():
    pictures = np.random.default_rng(0).random((1000, 256, 256), np.float32)
    return tf.data.Dataset.from_tensor_slices(pictures).batch(8)


JOBS = (shuffle, cache, prefetch, episodes, clips, arrays)
digest = 0
for batch in {job.__name__: job for job in JOBS}[sys.argv[1]]():
    digest = zlib.crc32(batch[:, 0].numpy().tobytes(), digest)
    time.sleep(0.01)
print(digest)
