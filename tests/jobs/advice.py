"""Applies tfleak's advice word for word, and prints what that does to the results, as JSON."""

import json

import numpy as np
import tensorflow as tf

keras = tf.keras
Dataset = tf.data.Dataset
x = np.random.default_rng(0).random((32, 8), np.float32)


def enlarge(index):
    return tf.fill([64], index)


def jitter(index):
    return index + tf.random.uniform([], 0, 1000, tf.int64)


def in_python(index):
    return tf.numpy_function(np.negative, [index], tf.int64)


def two_epochs(dataset):
    return [[int(np.ravel(element)[0]) for element in dataset] for _ in range(2)]


def pipelines():
    numbers = Dataset.range(20)
    numbers.map(enlarge)  # plain
    numbers.map(jitter)  # random
    numbers.map(in_python)  # unknown
    numbers.filter(lambda _: tf.random.uniform([]) < 0.5)  # random filter
    endless = numbers.shuffle(20, seed=1).repeat().cache()
    cached_first = numbers.cache().shuffle(20, seed=1).repeat()
    return {
        "original": two_epochs(numbers.map(enlarge).cache().shuffle(20, seed=1)),
        "both moved": two_epochs(numbers.cache().shuffle(20, seed=1).map(enlarge)),
        "shuffle moved": two_epochs(numbers.shuffle(20, seed=1).map(enlarge).cache()),
        "endless": [int(each) for each in endless.take(60)],
        "cached first": [int(each) for each in cached_first.take(60)],
    }


def rounds():
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dropout(0), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.1), "mse")

    def train():
        return [float(model.train_on_batch(x, x[:, :1])) for _ in range(5)]

    model.optimizer.build(model.trainable_variables)
    variables = [*model.variables, *model.optimizer.variables]
    saved, weights = [variable.numpy() for variable in variables], model.get_weights()
    losses = {"fresh": train()}
    for variable, value in zip(variables, saved):
        variable.assign(value)
    losses["reset"] = train()
    model.set_weights(weights)
    losses["set_weights"] = train()
    return losses


class Deep(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden = [keras.layers.Dense(8, "tanh") for _ in range(3)]
        self.last = keras.layers.Dense(1, dtype="float32")

    def block(self, values):
        for layer in self.hidden:
            values = layer(values)
        return values

    def call(self, values, recompute=False):
        block = tf.recompute_grad(self.block) if recompute else self.block
        return self.last(block(values))


class WithOwnStep(Deep):
    def train_step(self, data):
        return {}


def gradient(model, scale=1.0, **options):
    with tf.GradientTape() as tape:
        loss = scale * tf.reduce_mean(tf.square(model(x, **options) - x[:, :1]))
    return tape.gradient(loss, model.trainable_variables)[0].numpy().ravel() / scale


def gradients():
    """Return each change's relative error. The loss is small, as late in training."""
    plain = Deep()
    exact = gradient(plain)
    found = {"recompute": gradient(plain, recompute=True)}
    for policy in ("mixed_float16", "mixed_bfloat16"):
        keras.mixed_precision.set_global_policy(policy)
        mixed = WithOwnStep()
        mixed(x)
        mixed.set_weights(plain.get_weights())
        found[policy] = gradient(mixed, scale=1e-8)
    norm = np.linalg.norm
    return {name: float(norm(each - exact) / norm(exact)) for name, each in found.items()}


print(json.dumps({**pipelines(), **rounds(), **gradients()}))
