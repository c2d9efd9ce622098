"""A `fit` with epochs of 20 steps. The argument says what else it does."""

import os
import sys
import tempfile
import time

import numpy as np
import tensorflow as tf

callbacks = tf.keras.callbacks


class Pace(callbacks.Callback):
    """It only logs, apart from keeping `leak` bytes in each step."""

    def __init__(self, leak=0):
        super().__init__()
        self.leak, self.kept = leak, []

    def on_train_batch_end(self, batch, logs=None):
        time.sleep(0.01)
        self.kept.append(b"x" * self.leak)
        if batch == 1000:
            print(logs)


class Sample(callbacks.Callback):
    every = 4

    def on_epoch_end(self, epoch, logs=None):
        if (epoch + 1) % self.every == 0:
            self.model.predict(x, verbose=0)  # samples


class StopAtTarget(callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if logs["loss"] < 1e-12:
            self.model.stop_training = True


def periodic(folder):
    path = os.path.join(folder, "model.weights.h5")
    saving = callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=70)
    return {"callbacks": [Pace(), Sample(), saving], "validation_split": 0.2, "validation_freq": 3}


def early_stopping(_):
    return {"callbacks": [Pace(1 << 20), callbacks.EarlyStopping("loss", patience=30)]}


def own_stopping(_):
    return {"callbacks": [Pace(1 << 20), StopAtTarget()]}


def stops_on_nan(_):
    return {"callbacks": [Pace(1 << 20), callbacks.TerminateOnNaN()]}


with tempfile.TemporaryDirectory() as folder:
    options = globals()[sys.argv[1]](folder)
    x = np.random.rand(100 if "validation_split" in options else 80, 4).astype("float32")
    model = tf.keras.Sequential([tf.keras.Input([4]), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(x, x[:, 0], batch_size=4, epochs=1000, verbose=0, **options)  # fit
