"""Jobs that make no steps, and run until an alarm kills them. Some are stuck, and some are not.

The argument names one.
"""

import itertools
import signal
import sys
import threading
import time

import numpy as np

SECONDS = 5
kept = []


def sleeps():
    while True:
        kept.append(np.ones(50_000))  # sleeps
        time.sleep(0.01)


def poll():
    kept.append(np.ones(50_000))  # helper
    time.sleep(0.01)


def calls_a_helper():
    while True:
        poll()


def slow_rounds():
    while True:
        kept.append(np.ones(500_000))  # slow rounds
        time.sleep(0.3)


def same_object():
    for _ in itertools.repeat(None):
        kept.append(np.ones(50_000))  # same object
        time.sleep(0.01)


def nested():
    for _day in range(3):
        for _camera in range(3):
            while True:
                kept.append(np.ones(50_000))  # nested
                time.sleep(0.01)


def keeps_nothing():
    while True:
        np.ones(50_000).sum()
        time.sleep(0.01)


def polls():
    while not kept:
        time.sleep(0.01)


def spins():
    while not kept:
        pass


def waits_beside_a_busy_thread():
    def churn():
        while True:
            block = np.ones(np.random.randint(100_000, 1_000_000))
            block.sum()

    threading.Thread(target=churn, daemon=True).start()
    threading.Event().wait()


def computes():
    def search(depth):
        block = bytearray(100_000)
        return depth and search(depth - 1) + search(depth - 1) + block.count(1)

    search(100)


def start_tensorflow():
    signal.alarm(0)
    import tensorflow as tf

    tf.ones([1])
    return tf


def traces():
    tf = start_tensorflow()

    @tf.function
    def unrolled(x):
        for _ in range(10**7):
            x = tf.sin(x) + 1
        return x

    signal.alarm(SECONDS)
    unrolled(tf.ones([4]))  # traces


def compiles():
    tf = start_tensorflow()

    def repeated(function):
        def body(x):
            for _ in range(12):
                x = function(x)
            return x

        return tf.function(body, autograph=False, jit_compile=True)

    # Each level is traced once, and XLA compiles all the calls of the innermost.
    nested = repeated(repeated(repeated(repeated(lambda x: tf.tanh(tf.matmul(x, x))))))
    compiled = nested.get_concrete_function(tf.ones([8, 8]))
    signal.alarm(SECONDS)
    compiled(tf.ones([8, 8]))  # compiles


signal.alarm(SECONDS)
globals()[sys.argv[1]]()
