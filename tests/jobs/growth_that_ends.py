"""Growth that looks endless in a short look and is not, and its endless twins.

The argument names a job. Each is far from its end when tfleak has seen enough.
"""

import mmap
import multiprocessing
import signal
import sys
import threading
import time

import numpy as np

MIB = 1 << 20
SLOTS = 400
KEPT = []


def fill(ring, leaks=False):
    print("ready", flush=True)
    for step in range(1_000_000):
        ring[step % SLOTS] = 1
        if leaks:
            KEPT.append(np.ones(MIB // 2, np.uint8))
        time.sleep(0.1)


def ring():
    fill(np.zeros((SLOTS, MIB), np.uint8))


def shared_ring():
    fill(np.frombuffer(mmap.mmap(-1, SLOTS * MIB), np.uint8).reshape(SLOTS, MIB))


def ring_beside_a_leak():
    fill(np.zeros((SLOTS, MIB), np.uint8), leaks=True)


def leak_in_a_thread():
    """Small blocks come from the thread's own arena, whose address space is reserved at once."""

    def leak():
        while True:
            KEPT.extend(bytearray(4000) for _ in range(75))
            time.sleep(0.1)

    threading.Thread(target=leak).start()


def leak_of_shared_mappings():
    while True:
        KEPT.append(mmap.mmap(-1, MIB))
        KEPT[-1].write(b"x" * MIB)
        time.sleep(0.1)


def work(_):
    KEPT.append(b"y" * (2 * MIB))
    time.sleep(0.04)


def recycled_loaders():
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=40) as pool:
        for _step in range(100_000):
            pool.map(work, [1, 2], 1)


def recycled_tasks():
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=40) as pool:
        pool.map(work, range(100_000), 1)


def cache_of_tiny_elements():
    """TensorFlow's bookkeeping and malloc's headers take more than the data does."""
    import tensorflow as tf

    data = tf.data.Dataset.range(3_000_000).map(lambda i: (tf.fill([16], i), i))
    data = data.cache()
    for _epoch in range(100):
        for _ in data.batch(1024):
            time.sleep(0.005)


if __name__ == "__main__":
    if "ring" in sys.argv[1] or "leak" in sys.argv[1]:
        signal.alarm(20)  # `tfleak attach` leaves a job running
    globals()[sys.argv[1]]()
