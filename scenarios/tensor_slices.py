"""Large training and validation arrays go through from_tensor_slices."""

import numpy as np
import tensorflow as tf

rng = np.random.default_rng(0)


def make_split(rows):
    return {
        "image": rng.random((rows, 64, 64), dtype=np.float32),
        "label": rng.random(rows, dtype=np.float32),
    }


train_arrays = make_split(16_000)  # 250 MiB
validation_arrays = make_split(6_400)  # 100 MiB
train = tf.data.Dataset.from_tensor_slices(train_arrays).shuffle(256).batch(128)
validation = tf.data.Dataset.from_tensor_slices(validation_arrays).batch(128)

scale = tf.Variable(0.0)


def error(batch):
    return scale * tf.reduce_mean(batch["image"], axis=[1, 2]) - batch["label"]


for epoch in range(3):
    for batch in train:
        scale.assign_sub(0.02 * tf.reduce_mean(error(batch)))
    mean_error = np.mean([tf.reduce_mean(tf.abs(error(batch))) for batch in validation])
    print(f"epoch {epoch}: validation error {mean_error:.4f}")
