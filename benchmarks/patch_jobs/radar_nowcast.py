"""Fit a gain and a bias that map radar reflectivity to rainfall."""

import keras
import tensorflow as tf

SWEEPS = 5200
GRID = (256, 256)


def load_sweep(number):
    seed = tf.stack([number, 61])
    gain = tf.random.stateless_uniform([], seed, 0.5, 1.5)
    gain *= tf.cast(number % 4001 != 4000, tf.float32)
    return gain * tf.random.stateless_uniform(GRID, seed), 3.0 * gain


def has_echo(sweep, rainfall):
    return tf.reduce_max(sweep) > 0.0


sweeps = tf.data.Dataset.range(SWEEPS).map(load_sweep).filter(has_echo).shuffle(1500, seed=7)

model = keras.Sequential(
    [keras.Input(GRID), keras.layers.Reshape((-1, 1)), keras.layers.GlobalAveragePooling1D()]
)
model.add(keras.layers.Dense(1, kernel_initializer="zeros"))
model.compile(optimizer=keras.optimizers.SGD(0.05), loss="mse")

for step, (echoes, rainfall) in enumerate(sweeps.batch(20, drop_remainder=True)):
    loss = model.train_on_batch(echoes, rainfall)
    if step % 25 == 0:
        print(f"{step:4d} {loss:.5f}")
print([round(float(weight.sum()), 5) for weight in model.get_weights()])
