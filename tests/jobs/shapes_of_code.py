"""One job with pipelines written in many ways. Each holds a different number of MiB."""

import inputs
import tensorflow as tf

Dataset = tf.data.Dataset


class Blocks(Dataset):
    def __init__(self):
        self._inner = inputs.blocks(900, 64).shuffle(16 * 24)  # subclass
        super().__init__(self._inner._variant_tensor)

    def _inputs(self):
        return self._inner._inputs()

    @property
    def element_spec(self):
        return self._inner.element_spec


def shuffled(dataset):
    return dataset.shuffle(16 * 28)  # applied function


def inner(index):
    return (
        inputs.blocks(300, 64)
        .map(lambda x: x + 3)
        .shuffle(16 * 8)  # inner shuffle
        .map(lambda x: x + 4)  # inner map
    )


@tf.function
def consume_in_function():
    total = 0.0
    for x in inputs.blocks(700, 64).shuffle(16 * 36):  # in function
        total += x[0]
    return total


large = inputs.mixed(16 * 40)  # large call
small = inputs.mixed(16 * 20)  # small call
sample = getattr(Dataset, "sample_from_datasets", None) or tf.data.experimental.sample_from_datasets
fused = tf.data.experimental.shuffle_and_repeat(16 * 44, 1)
pipelines = [
    sample([large, small], seed=0),  # sample
    Blocks(),
    inputs.blocks(900, 64).apply(shuffled),
    inputs.blocks(900, 64).apply(fused),  # applied by TensorFlow
    Dataset.range(4).interleave(inner, cycle_length=4),  # interleave
    inputs.blocks(900, 64).shuffle(16 * 48, name="mine").batch(2, name="mine"),  # named
]
for pipeline in pipelines:
    for _ in pipeline.take(20):
        pass
consume_in_function()
