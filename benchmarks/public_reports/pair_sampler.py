"""A similarity model is trained for a few steps on a Sequence of all pairs of items.

After keras-team/keras#13226, on TensorFlow 2.15.
"""

import numpy as np
import tensorflow as tf

ITEMS = 20_000
BATCH = 32


class Pairs(tf.keras.utils.Sequence):
    def __init__(self):
        rng = np.random.default_rng(0)
        self.vectors = rng.random([ITEMS, 16], np.float32)
        self.groups = rng.integers(10, size=ITEMS)

    def __len__(self):  # cause
        return ITEMS * ITEMS // BATCH  # cause

    def __getitem__(self, index):
        left, right = np.divmod(np.arange(index * BATCH, (index + 1) * BATCH), ITEMS)
        same = self.groups[left] == self.groups[right]
        return np.abs(self.vectors[left] - self.vectors[right]), same.astype("float32")


def build_model():
    model = tf.keras.Sequential([tf.keras.layers.Dense(1, "sigmoid", input_shape=[16])])
    model.compile("sgd", "binary_crossentropy")
    return model


def main():
    model = build_model()
    history = model.fit(Pairs(), steps_per_epoch=1000, shuffle=False, workers=2, verbose=0)  # cause
    print(history.history)


if __name__ == "__main__":
    main()
