"""Prints the spellings in analysis/model/api.py that this Python's TensorFlow has, as JSON.

It runs under every supported version. `make accuracy` compares all of them with the table.
"""

import functools
import inspect
import json
import os
import sys

import tensorflow as tf

keras = tf.keras


def has(root, path):
    try:
        return functools.reduce(getattr, path.split("."), root) is not NotImplemented
    except AttributeError:
        return False


def takes(*functions):
    return lambda name: all(name in inspect.signature(f).parameters for f in functions)


def has_allocator(_):
    from tensorflow.python.platform import sysconfig

    folders = ("tensorflow/core/common_runtime/gpu", "xla/stream_executor/gpu")
    folders += ("tensorflow/compiler/xla/stream_executor/gpu",)
    name = "gpu_cudamallocasync_allocator.h"
    return any(os.path.exists(os.path.join(sysconfig.get_include(), f, name)) for f in folders)


TABLES = (tf.lookup.StaticHashTable, tf.lookup.experimental.DenseHashTable)
PROBES = {
    "reduce_retracing": takes(tf.function),
    "jit_compile": takes(tf.function),
    "Keras's jit_compile": takes(keras.Model.compile),
    "is_anonymous": takes(*(table.__init__ for table in TABLES)),
    "ram_budget": lambda name: has(tf.data.Options(), name),
    "inject_prefetch": lambda name: has(tf.data.Options(), name),
    "cuda_malloc_async": has_allocator,
    "reset_state": lambda name: has(keras.metrics.Metric, name),
    "optimizer.build": lambda name: has(keras.optimizers.Adam, name),
    "Adafactor": lambda name: has(keras.optimizers, name),
}


def exists(feature, name):
    return PROBES.get(feature, functools.partial(has, sys.modules[__name__]))(name)


asked = json.loads(sys.argv[1])
found = {feature: [n for n in names if exists(feature, n)] for feature, names in asked.items()}
print(json.dumps([tf.__version__, hasattr(keras, "ops"), found]))
