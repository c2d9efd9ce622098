"""One model and its optimizer are reset in each round, and only scores are kept."""

import sys
import time

import numpy as np
import tensorflow as tf

MIB = float(sys.argv[1]) if len(sys.argv) > 1 else 8  # of weights in a model
WIDTH = int(MIB * 256)
x = np.random.default_rng(0).random((64, 1024), np.float32)


def build():
    layers = [tf.keras.Input((1024,)), tf.keras.layers.Dense(WIDTH), tf.keras.layers.Dense(1)]
    model = tf.keras.Sequential(layers)
    model.compile("sgd", "mse")
    return model


model = build()
# `set_weights` alone would carry the optimizer's state over from one round to the next.
if hasattr(model.optimizer, "build"):  # before Keras 2.11, the state is made by the first step
    model.optimizer.build(model.trainable_variables)
state = model.optimizer.variables
variables = [*model.variables, *(state() if callable(state) else state)]
initial_values = [variable.numpy() for variable in variables]
results = []
for epoch in range(12):  # of a search, with a fresh model in each
    start = time.perf_counter()
    for variable, initial in zip(variables, initial_values):
        variable.assign(initial)
    value = float(model.train_on_batch(x, x[:, :1]))
    results.append(value)
    print(f"epoch {epoch}: loss {value:.4f} in {time.perf_counter() - start:.3f} s")
