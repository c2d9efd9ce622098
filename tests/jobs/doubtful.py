"""Growth that one short run cannot tell from a leak, and like growth that it can.

The argument names one.
"""

import ctypes
import functools
import os
import random
import sys
import time

import numpy as np

import tfleak

STEPS = 60


def block():
    return np.ones(1 << 17)  # block


def train(read, epochs=1):
    for epoch in range(epochs):  # noqa: B007
        for index in range(STEPS):
            tfleak.step()
            read(index)
            time.sleep(0.01)


class Images:
    def __init__(self):
        self.decoded = {}

    def read(self, key):
        if key not in self.decoded:
            self.decoded[key] = block()
        return self.decoded[key]

    @functools.lru_cache(maxsize=None)  # noqa: B019
    def read_path(self, path):
        return block()


def cache_by_index():
    train(Images().read)


def cache_by_path():
    images = Images()
    train(lambda index: images.read_path(f"{index}.png"))


def cache_over_two_epochs():
    train(Images().read, epochs=2)


def cache_by_a_random_float():
    images = Images()
    train(lambda index: images.read((index, random.random())))


def cache_by_a_new_name():
    images = Images()
    train(lambda _: images.read(os.urandom(8).hex()), epochs=2)


def history_by_step():
    history = {}

    def record(index):
        history[index] = block()

    train(record)
    print(history[0].sum())


def made_anew_each_epoch(steps=200):
    for _epoch in range(5):
        outputs = []
        for _ in range(steps):
            tfleak.step()
            outputs.append(block())
            time.sleep(0.01)


def made_anew_too_late():
    made_anew_each_epoch(steps=10**8)


def under_a_sawtooth():
    batch, kept = [], []
    for step in range(250):
        tfleak.step()
        part = block()
        (batch if step % 6 else kept).append(part)
        if step % 100 == 99:
            batch.clear()
        time.sleep(0.004)


def garbage():
    class Node:
        def __init__(self):
            self.data, self.itself = block(), self

    train(lambda _: Node())


def native():
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_void_p
    train(lambda _: ctypes.memset(malloc(1 << 20), 1, 1 << 20))


globals()[sys.argv[1]]()
