"""A service scores the pages of each document through a dataset made from a generator.

After tensorflow/tensorflow#37653, on TensorFlow 2.15.
"""

import gc

import numpy as np
import tensorflow as tf

PAGE = (512, 512)


def render(document):
    return np.random.default_rng(document).random([4, *PAGE], np.float32)  # cause


def as_dataset(pages):
    def generate():
        yield from pages

    signature = tf.TensorSpec(PAGE, tf.float32)
    return tf.data.Dataset.from_generator(generate, output_signature=signature).batch(2)  # cause


@tf.function
def ink(batch):
    return tf.reduce_mean(tf.cast(batch < 0.2, tf.float32))


def score(document):
    pages = render(document)  # cause
    return np.mean([ink(batch) for batch in as_dataset(pages)])


def main():
    scores = []
    for document in range(90):
        scores.append(score(document))
        if document % 15 == 0:
            gc.collect()
    print(f"mean ink coverage {np.mean(scores):.3f}")


if __name__ == "__main__":
    main()
