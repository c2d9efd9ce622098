"""Train a probe on leaf thumbnails, scaled up to the resolution of the field camera."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf


@dataclass(frozen=True)
class Experiment:
    samples: int = 1400
    resolution: int = 160
    batch_size: int = 20
    epochs: int = 5
    learning_rate: float = 0.05


class LeafData:
    def __init__(self, experiment):
        self.experiment = experiment
        rng = np.random.default_rng(21)
        self.labels = rng.integers(0, 2, experiment.samples).astype(np.float32)
        self.thumbnails = rng.integers(0, 200, (experiment.samples, 20, 20, 3), dtype=np.uint8)
        self.thumbnails[self.labels == 1, :, :, 1] += 40

    def _prepare(self, image, label):
        side = self.experiment.resolution
        return tf.image.resize(image, (side, side)) / 127.5 - 1.0, label

    def training(self):
        leaves = tf.data.Dataset.from_tensor_slices((self.thumbnails, self.labels))
        return leaves.map(self._prepare).cache().batch(self.experiment.batch_size)


def train(experiment):
    weights = tf.Variable(tf.zeros([3]))

    @tf.function
    def update(images, labels):
        colours = tf.reduce_mean(images, axis=(1, 2))
        with tf.GradientTape() as tape:
            logits = tf.linalg.matvec(colours, weights)
            loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))
        weights.assign_sub(experiment.learning_rate * tape.gradient(loss, weights))
        return loss

    dataset = LeafData(experiment).training()
    for epoch in range(experiment.epochs):
        losses = [float(update(images, labels)) for images, labels in dataset]
        print(f"epoch {epoch}: {np.mean(losses):.5f}")


if __name__ == "__main__":
    train(Experiment())
