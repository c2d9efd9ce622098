"""Several datasets are joined and saved to disk as one compressed dataset.

After tensorflow/tensorflow#77359, on TensorFlow 2.22.
"""

import tempfile

import tensorflow as tf

ROWS_PER_PART = 1000


def load_part(part):
    def make_row(index):
        return {
            "part": tf.cast(part, tf.int64),
            "counts": tf.range(32_768, dtype=tf.int64) // 512 + index,
        }

    return tf.data.Dataset.range(ROWS_PER_PART).map(make_row)


def join(parts):
    joined = parts[0]
    for part in parts[1:]:
        joined = joined.concatenate(part)
    return joined


def export(rows, folder):
    rows.save(folder, compression="GZIP", shard_func=lambda row: row["part"])  # cause


def main():
    with tempfile.TemporaryDirectory() as folder:
        export(join([load_part(part) for part in range(3)]), folder)
        print(int(tf.data.Dataset.load(folder, compression="GZIP").cardinality()), "rows saved")


if __name__ == "__main__":
    main()
