"""Frames of a video are prepared by a pool of threads and tagged by a Keras model.

After python/cpython#101586, on TensorFlow 2.22.
"""

import collections
from multiprocessing.pool import ThreadPool

import keras
import numpy as np

SIDE = 224


def read_frames(count):
    scene = np.random.default_rng(0).integers(256, size=[SIDE, SIDE, 3], dtype=np.uint8)
    for index in range(count):
        yield np.roll(scene, index, axis=1)


def prepare(frame):
    return frame[np.newaxis].astype(np.float32) / 127.5 - 1  # cause


def build_tagger():
    return keras.Sequential(
        [
            keras.Input([SIDE, SIDE, 3]),
            keras.layers.Conv2D(16, 5, strides=2, activation="relu"),
            keras.layers.Conv2D(32, 3, strides=2, activation="relu"),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(12),
        ]
    )


def main():
    tagger = build_tagger()
    tags = collections.Counter()
    with ThreadPool(2) as pool:
        for frame in pool.imap(prepare, read_frames(1200)):  # cause
            tags[int(tagger.predict_on_batch(frame).argmax())] += 1
    print(tags.most_common(3))


if __name__ == "__main__":
    main()
