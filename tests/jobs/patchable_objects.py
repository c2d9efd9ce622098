"""Python objects that keep 100 MiB or more, and that a safe patch can free.

The argument names one of them. The job needs no TensorFlow.
"""

import collections
import functools
import io
import sys
import time
import zlib

import numpy as np

STEPS = 120
WINDOW = 4


def block(value):
    time.sleep(0.008)
    return np.full((512, 512), value, np.float32)


def slices():
    rows = []
    for step in range(STEPS):
        image = block(step)
        rows.append(image[0])
    print(np.concatenate(rows).sum())


def check(step):
    shard = block(step)
    try:
        int("no header")
    except ValueError as error:
        raise OSError(f"shard {step} of {shard.size} readings is corrupt") from error


def exceptions():
    failures = collections.defaultdict(list)
    for step in range(STEPS):
        try:
            check(step)
        except OSError as error:
            failures[step % 2].append(error)
    print(len(failures[0]), failures[1][-1])


@functools.cache
def tile(key):
    return block(key)


def cache():
    total = 0.0
    for step in range(2 * STEPS):
        total += float(tile(step // 2).mean())
    print(total)


def history():
    masks = []
    for step in range(STEPS):
        masks.append(block(step))
        if step % 40 == 39:
            print(np.mean(masks[-WINDOW:]))


def figures():
    import matplotlib.pyplot as plt

    plt.switch_backend("Agg")
    for step in range(24):
        figure = plt.figure(figsize=(16, 12))
        figure.add_subplot().plot([0, step])
        pixels = io.BytesIO()
        figure.savefig(pixels, format="raw")
    print(zlib.crc32(pixels.getvalue()))


class Episode:
    def __init__(self, step):
        self.frames = block(step)
        self.on_end = self.score

    def score(self):
        return float(self.frames.mean())


def cycles():
    total = 0.0
    for step in range(2 * STEPS):
        total += Episode(step).on_end()
    print(total)


JOBS = (slices, exceptions, cache, history, figures, cycles)
{job.__name__: job for job in JOBS}[sys.argv[1]]()
