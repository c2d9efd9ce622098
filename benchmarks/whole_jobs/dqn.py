"""A Keras agent that keeps every transition: small predictions, small updates and a leak."""

import random

import numpy as np
import tensorflow as tf

random.seed(0)
world = np.random.default_rng(0)
model = tf.keras.Sequential(
    [
        tf.keras.Input([42, 42, 4]),
        tf.keras.layers.Conv2D(16, 6, 3, activation="relu"),
        tf.keras.layers.Conv2D(32, 3, 2, activation="relu"),
        tf.keras.layers.Flatten(),
        tf.keras.layers.Dense(128, activation="relu"),
        tf.keras.layers.Dense(4),
    ]
)
model.compile("adam", "huber")
transitions = []
for _episode in range(20):
    state = world.random([42, 42, 4], "float32")
    for move in range(60):
        action = int(np.argmax(model(state[None])))
        after = world.random([42, 42, 4], "float32")
        transitions.append((state.copy(), action, float(after[0, 0, action]), after))
        state = after
        if move % 4 == 0 and len(transitions) > 32:
            states, actions, rewards, afters = map(
                np.array, zip(*random.sample(transitions, 32), strict=True)
            )
            targets = model.predict_on_batch(states)
            targets[range(32), actions] = rewards + 0.9 * model.predict_on_batch(afters).max(1)
            model.train_on_batch(states, targets)
