"""Pipelines that cut episodes into frames. Each argument names one, and all are read together.

An episode is 32 frames of 32 KiB, or 1 MiB. `--steps=N` sets how many elements each one gives.
"""

import sys
import time

import numpy as np
import tensorflow as tf

Dataset = tf.data.Dataset
FRAMES, WIDTH = 32, 8192


def read_episode(number):
    pixels = tf.fill([FRAMES, WIDTH], tf.cast(number, tf.float32))
    return {"pixels": pixels, "index": tf.range(FRAMES, dtype=tf.int64) + number * FRAMES}


def episodes(count=10**6):
    return Dataset.range(count).map(read_episode)


def is_first(frame):
    return frame["index"] % FRAMES == 0


def shuffled():
    frames = episodes().interleave(
        lambda episode: Dataset.from_tensor_slices(episode),  # slices
        cycle_length=2,
        num_parallel_calls=2,
    )
    return frames.shuffle(1600, seed=1)  # shuffled


def copied():
    frames = episodes().flat_map(lambda episode: Dataset.from_tensors(episode).unbatch())
    return frames.shuffle(1600, seed=1)  # copied


def overridden():
    """This is the remedy for a library's `from_tensor_slices`, as the fix words it."""
    tf.data.Dataset.from_tensor_slices = staticmethod(
        lambda x, name=None: tf.data.Dataset.from_tensors(x).unbatch()
    )
    return shuffled()


def cropped():
    clips = episodes().map(lambda episode: episode["pixels"][:2])  # crops
    return clips.shuffle(150)  # cropped


def cropped_copies():
    clips = episodes().map(lambda episode: tf.raw_ops.DeepCopy(x=episode["pixels"][:2]))
    return clips.shuffle(150)  # cropped_copies


def cached():
    frames = episodes(140).flat_map(Dataset.from_tensor_slices).filter(is_first)
    return frames.cache().repeat()  # cached


def prefetched():
    frames = episodes().flat_map(lambda episode: Dataset.from_tensor_slices(episode).take(1))
    return frames.prefetch(130)  # prefetched


def grouped():
    def key(frame):
        """Give each episode's first frame a key of its own, whose window never fills."""
        return tf.where(is_first(frame), frame["index"] // FRAMES, -1)

    frames = episodes(120).concatenate(episodes().map(lambda e: {n: e[n][1:] for n in e}))
    frames = frames.flat_map(Dataset.from_tensor_slices)
    return frames.group_by_window(key, lambda _, window: window.batch(4), 4)  # grouped


def nested():
    """Each episode has its steps as a dataset, as in RLDS, and its images as strings."""

    def with_steps(number):
        names = tf.strings.as_string(tf.range(FRAMES, dtype=tf.int64) + number)
        return {"steps": Dataset.from_tensor_slices(tf.strings.join([names, "x" * 4 * WIDTH]))}

    steps = Dataset.range(10**6).map(with_steps).flat_map(lambda episode: episode["steps"])
    return steps.shuffle(1200, seed=1)  # nested


def after_cache():
    whole = episodes(20).cache().repeat()  # owns the episodes
    return whole.flat_map(Dataset.from_tensor_slices).shuffle(600)  # after_cache


def constant():
    table = np.random.rand(8 * FRAMES, WIDTH).astype(np.float32)
    rows = Dataset.range(10**6).flat_map(lambda _: Dataset.from_tensor_slices(table))
    return rows.shuffle(600)  # constant


def small():
    """These parents, of 3 KiB, are too small for the ledger to follow."""
    rows = Dataset.range(10**6).map(lambda number: tf.fill([6, 64], number))
    rows = rows.flat_map(lambda part: Dataset.from_tensor_slices(part).take(1))  # small
    return rows.shuffle(35_000)


def chunks():
    chunk = Dataset.range(10**6).map(
        lambda number: tf.fill([5000, WIDTH], tf.cast(number, "float"))
    )
    return chunk.flat_map(Dataset.from_tensor_slices).shuffle(20)  # chunks


names = [word for word in sys.argv[1:] if not word.startswith("--")]
steps = int(sys.argv[-1].partition("=")[2] or 4000)
iterators = [iter(globals()[name]()) for name in names]
for step in range(steps):
    for iterator in iterators:
        next(iterator)
    if step % 100 == 0:
        time.sleep(0.01)
