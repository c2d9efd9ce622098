"""Route support tickets to a queue from their bag of words."""

import argparse

import keras
import numpy as np
import tensorflow as tf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tickets", type=int, default=4800)
parser.add_argument("--vocabulary", type=int, default=30_000)
parser.add_argument("--queues", type=int, default=6)
parser.add_argument("--batch-size", type=int, default=24)
parser.add_argument("--epochs", type=int, default=2)
args, _ = parser.parse_known_args()

rng = np.random.default_rng(5)
queues = rng.integers(args.queues, size=args.tickets)
tokens = rng.integers(args.vocabulary, size=(args.tickets, 40))
tokens[:, 0] = queues


def bag_of_words(words, queue):
    counts = tf.scatter_nd(words[:, None], tf.ones([40]), [args.vocabulary])
    return counts, queue


train_ds = tf.data.Dataset.from_tensor_slices((tokens, queues))
train_ds = train_ds.map(bag_of_words, num_parallel_calls=2)
train_ds = train_ds.shuffle(buffer_size=args.tickets, seed=3)
train_ds = train_ds.batch(args.batch_size).prefetch(1)

model = keras.Sequential([keras.Input((args.vocabulary,)), keras.layers.Dense(args.queues)])
model.compile(
    optimizer=keras.optimizers.SGD(0.2),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
)
history = model.fit(train_ds, epochs=args.epochs, shuffle=False, verbose=0)
for epoch, value in enumerate(history.history["loss"], start=1):
    print(f"epoch {epoch} loss {value:.4f}")
