"""Images are cached after they are enlarged, and many whole batches are prefetched."""

import time

import tensorflow as tf


def load(index):
    return tf.random.stateless_uniform([32, 32, 3], seed=[index, 0])


def enlarge(image):
    return tf.image.resize(image, [128, 128])


dataset = tf.data.Dataset.range(1600)
dataset = dataset.map(load)
dataset = dataset.map(enlarge)
dataset = dataset.cache()
dataset = dataset.batch(16)
dataset = dataset.prefetch(40)

for epoch in range(3):
    total = 0.0
    for images in dataset:
        total += float(tf.reduce_mean(images))
        time.sleep(0.01)  # stands for a model that is slower than its input
    print(f"epoch {epoch}: mean brightness {total / 100:.4f}")
