"""Keeps memory of every kind, each from a line of its own. TensorFlow comes late on purpose."""

import ctypes
import time

import numpy as np

MIB = 1 << 20
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


def make_array():
    return np.ones(21 * MIB, "uint8")  # array


kept = [make_array()]  # array caller

import tensorflow as tf  # noqa: E402

tf.compat.v1.enable_eager_execution()
tf.function(lambda x: x + 1)(tf.Variable(1.0))  # TensorFlow starts its context here
kept.append(tf.fill([6 * MIB], 1.0))  # tensor
kept.append(tf.Variable(tf.fill([7 * MIB], 1.0)))  # variable
for _ in range(32 * 1024):
    ctypes.memset(libc.malloc(1024), 1, 1024)  # malloc
kept.append([str(10**30 + i) for i in range(400_000)])  # objects
in_parallel = tf.function(lambda x: (tf.fill([4 * MIB], x), tf.fill([5 * MIB], -x)))
kept.append(in_parallel(tf.constant(1.0)))  # on other threads
table = np.ones(5 * MIB, "float32")
traced = tf.function(lambda x: x + table, autograph=False)  # traced
traced.get_concrete_function(tf.TensorSpec([]))  # tracing
shared = tf.data.Dataset.range(400).map(lambda i: tf.fill([MIB // 32], i)).cache()  # cache
shared = shared.shuffle(401)  # shuffle
iterator = iter(shared)
next(iterator)
time.sleep(0.3)
