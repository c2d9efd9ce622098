"""Leaks that look like another cause, or that grow beside something harmless.

The argument names one.
"""

import ctypes
import sys
import tempfile
import time

import numpy as np
import tensorflow as tf

MIB = 1 << 18  # of float32


def reloaded_tables():
    module = tf.Module()
    ids = tf.range(200_000, dtype=tf.int64)
    module.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(ids, ids), -1)
    module.find = tf.function(
        lambda keys: module.table.lookup(keys), input_signature=[tf.TensorSpec([], tf.int64)]
    )
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder)
        for key in range(10):
            tf.saved_model.load(folder).find(key)
            time.sleep(0.05)


def saved_datasets():
    with tempfile.TemporaryDirectory() as folder:
        for day in range(60):
            rows = np.full((4, MIB // 4), day, "float32")
            heads = tf.data.Dataset.from_tensor_slices(rows).map(lambda row: row[:4])
            heads.save(f"{folder}/{day}")


def export(tensor):
    capsule = tf.experimental.dlpack.to_dlpack(tensor)
    ctypes.pythonapi.PyCapsule_SetDestructor(ctypes.py_object(capsule), None)


def exports_beside_a_queue():
    waiting = tf.queue.FIFOQueue(-1, [tf.int32])
    for step in range(60):
        waiting.enqueue(step)
        waiting.dequeue()
        export(tf.random.normal([MIB]))
        time.sleep(0.01)


def staging_beside_predict():
    model = tf.keras.Sequential([tf.keras.Input([4]), tf.keras.layers.Dense(1)])
    names = tf.constant([b"x" * 1000] * 2000)
    for _ in range(30):
        model.predict(np.zeros((2, 4)), verbose=0)
        tf.raw_ops.Stage(values=[tf.strings.upper(names)], shared_name="names")


def retraced_library_function():
    exponential = tf.function(tf.linalg.expm)
    for order in range(2, 30):
        exponential(tf.eye(order))


def new_lambdas():
    @tf.function
    def apply(transform, parts):
        return transform(tf.add_n(parts) + tf.constant(np.ones(MIB, "float32")))

    one = tf.ones([])
    for step in range(30):
        apply(lambda x: x + 1, [one] * (1 + step % 2))


globals()[sys.argv[1]]()
