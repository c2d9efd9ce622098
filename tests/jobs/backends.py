"""Keras 3 on JAX or PyTorch: 8 epochs of 10 steps, then 10 steps each of `evaluate` and `predict`.

Usage: backends.py BACKEND INPUT [keeps]. INPUT is `arrays`, for which TensorFlow is never
imported, `dataset`, or `generator`, which draws from a dataset. It needs jax or torch.
"""

import os
import sys

BACKEND, INPUT = sys.argv[1:3]
os.environ["KERAS_BACKEND"] = BACKEND
if INPUT == "arrays":
    sys.modules["tensorflow"] = None  # Keras would import it, if it is installed

import keras  # noqa: E402
import numpy as np  # noqa: E402

x = np.random.rand(320, 256).astype("float32")
y = np.random.rand(320, 1).astype("float32")
snapshots = []


class Snapshots(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        snapshots.append(np.ones(1 << 17))


def batches():
    while True:
        for features, labels in dataset:
            yield features.numpy(), labels.numpy()


data, inputs = (x, y), x
if INPUT != "arrays":
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(64).batch(32).prefetch(2)
    data, inputs = (dataset if INPUT == "dataset" else batches(),), dataset

layers = [keras.Input((256,)), keras.layers.Dense(256, "relu"), keras.layers.Dense(1)]
model = keras.Sequential(layers)
model.compile("adam", "mse")
callbacks = [Snapshots()] if "keeps" in sys.argv else []
model.fit(*data, epochs=8, steps_per_epoch=10, callbacks=callbacks, verbose=0)
model.evaluate(*data, steps=10, verbose=0)
model.predict(inputs, verbose=0)
