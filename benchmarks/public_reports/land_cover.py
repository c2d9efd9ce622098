"""A per-pixel classifier is trained on small land-cover tiles.

After keras-team/keras#7167, on TensorFlow 2.22.
"""

import keras
import numpy as np

SIDE = 64
CLASSES = 40


def load_tiles(count):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=[count, SIDE, SIDE, 3], dtype=np.uint8)
    return images, images[..., 0] % CLASSES


def build_model():
    model = keras.Sequential(
        [
            keras.Input([SIDE, SIDE, 3]),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Conv2D(CLASSES, 1, activation="softmax"),
        ]
    )
    model.compile("sgd", "categorical_crossentropy")
    return model


def main():
    images, masks = load_tiles(480)
    targets = keras.utils.to_categorical(masks, CLASSES)  # cause
    model = build_model()
    for start in range(0, len(images), 4):
        loss = model.train_on_batch(images[start : start + 4], targets[start : start + 4])
    print(f"loss {loss:.3f}")


if __name__ == "__main__":
    main()
