"""Fails inside each hooked call, prints the tracebacks' frames, and checks what stays alive."""

import gc
import os
import sys
import threading
import time
import traceback
import weakref

import tensorflow as tf


def report(action):
    try:
        action()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        print(type(error).__name__, [(os.path.basename(f.filename), f.name) for f in frames])


@tf.function
def checked(x):
    return tf.debugging.check_numerics(x, "bad")


def raising(x):
    raise ValueError("in my function")


def lifetimes():
    for _ in range(3):
        dataset = tf.data.Dataset.range(5).shuffle(3)
        iterator = iter(dataset)
        next(iterator)
        time.sleep(0.15)  # long enough for the agent to look at this frame
        references = [weakref.ref(dataset), weakref.ref(iterator)]
        del dataset, iterator
        print("alive", [reference() is not None for reference in references])


tf.config.threading.set_inter_op_parallelism_threads(2)  # refused once the context has started
numbers = tf.data.Dataset.from_tensor_slices([1.0, 0.0])
report(lambda: numbers.map(raising))
report(lambda: list(numbers.map(lambda x: checked(1 / x))))
report(lambda: checked(tf.constant(float("nan"))))
report(lambda: numbers.shuffle(-5))
gc.disable()
lifetimes()
print(sys.gettrace(), sys.getprofile(), threading.active_count())
