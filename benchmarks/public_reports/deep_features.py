"""A deep functional Keras model extracts features from batches of images.

After keras-team/keras#19500, on TensorFlow 2.22.
"""

import keras
import numpy as np

SIDE = 96
CHANNELS = 32


def residual_block(inputs):
    outputs = keras.layers.BatchNormalization()(inputs)
    outputs = keras.layers.ReLU()(outputs)
    outputs = keras.layers.Conv2D(CHANNELS, 1)(outputs)
    return keras.layers.Add()([inputs, outputs])


def build_backbone(blocks):
    images = keras.Input([SIDE, SIDE, 3])
    outputs = keras.layers.Conv2D(CHANNELS, 3, padding="same")(images)
    for _ in range(blocks):
        outputs = residual_block(outputs)
    return keras.Model(images, keras.layers.GlobalAveragePooling2D()(outputs))


def extract(backbone, batches):
    features = []
    for images in batches:
        features.append(np.asarray(backbone(images, training=False)))  # cause
    return np.concatenate(features)


def main():
    rng = np.random.default_rng(0)
    batches = (rng.random([8, SIDE, SIDE, 3], np.float32) for _ in range(8))
    print(extract(build_backbone(20), batches).shape)


if __name__ == "__main__":
    main()
