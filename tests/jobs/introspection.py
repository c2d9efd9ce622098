"""Looks at the methods that tfleak listens to, and uses them in roundabout ways."""

import inspect
import pickle
import subprocess
from unittest import mock

import tensorflow as tf

data = tf.data.Dataset.range(40)
iterator, function, variable = iter(data), tf.function(lambda: 1), tf.Variable(0)
methods = [
    (type(iterator), "__next__"),
    (type(iterator), "get_next"),
    (type(function), "__call__"),
    (type(variable), "assign_add"),
    (tf.data.Dataset, "__init__"),
    (tf.GradientTape, "_push_tape"),
    (tf.keras.callbacks.CallbackList, "on_epoch_begin"),
    (subprocess.Popen, "_execute_child"),
]
for owner, name in methods:
    method = getattr(owner, name)
    print(type(inspect.getattr_static(owner, name)), method.__qualname__, method.__doc__)
    print(inspect.signature(method), inspect.getsource(method), inspect.getsourcelines(method)[1])
    print(sorted(vars(method)), sorted(vars(owner)))
    with mock.patch.object(owner, name, autospec=True) as fake:
        print(inspect.signature(fake))
    print(getattr(owner, name) is method)

print(pickle.loads(pickle.dumps(type(iterator).__next__)) is type(iterator).__next__)
print(int(tf.function(iterator.__next__)()), int(tf.function(iterator.get_next)()))
print(int(tf.function(variable.assign_add)(2)), iterator.__next__ == iterator.__next__)
print(sum(int(element) for element in iterator))
