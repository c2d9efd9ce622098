"""A linear model is trained on batches streamed from one large Parquet file.

After apache/arrow#39808, on TensorFlow 2.22.
"""

import os
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import tensorflow as tf

COLUMNS = [f"sensor_{index}" for index in range(16)]


def export_table(path, groups=120, rows=65_536):
    rng = np.random.default_rng(0)
    schema = pa.schema([(name, pa.float32()) for name in COLUMNS])
    with pq.ParquetWriter(path, schema, compression="none", use_dictionary=False) as writer:
        for _ in range(groups):
            writer.write_table(pa.table({name: rng.random(rows, np.float32) for name in COLUMNS}))


def read_batches(path):
    table = ds.dataset(path, format="parquet")
    for batch in table.to_batches(
        batch_size=8192, batch_readahead=0, fragment_readahead=0
    ):  # cause
        values = np.stack([column.to_numpy() for column in batch.columns], axis=1)
        yield values[:, 1:], values[:, 0]


@tf.function
def train_step(weights, features, target):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(tf.linalg.matvec(features, weights) - target))
    weights.assign_sub(0.05 * tape.gradient(loss, weights))
    return loss


def main():
    weights = tf.Variable(tf.zeros([len(COLUMNS) - 1]))
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "readings.parquet")
        export_table(path)
        for features, target in read_batches(path):
            loss = train_step(weights, features, target)
    print(f"loss {loss:.4f}")


if __name__ == "__main__":
    main()
