"""Non-negative matrix factorisation that stops once the reconstruction settles."""

import argparse

import numpy as np
import tensorflow as tf


class Factoriser:
    def __init__(self, ratings, rank):
        self.ratings = tf.constant(ratings)
        self.left = tf.random.stateless_uniform([ratings.shape[0], rank], [1, 2])
        self.right = tf.random.stateless_uniform([rank, ratings.shape[1]], [3, 4])
        self.estimates = []

    def sweep(self):
        left, right, ratings = self.left, self.right, self.ratings
        right *= tf.matmul(left, ratings, True) / (tf.matmul(left, left, True) @ right)
        gram = tf.matmul(right, right, transpose_b=True)
        left *= tf.matmul(ratings, right, transpose_b=True) / (left @ gram)
        self.left, self.right = left, right
        self.estimates.append((left @ right).numpy())

    def movement(self):
        if len(self.estimates) < 2:
            return float("inf")
        return float(np.abs(self.estimates[-1] - self.estimates[-2]).mean())


def main():
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--rank", type=int, default=32)
    cli.add_argument("--max-sweeps", type=int, default=660)
    cli.add_argument("--tolerance", type=float, default=1e-7)
    options, _ = cli.parse_known_args()

    ratings = np.random.default_rng(6).random((600, 560), dtype=np.float32)
    model = Factoriser(ratings, options.rank)
    for sweep in range(options.max_sweeps):
        model.sweep()
        moved = model.movement()
        if sweep % 60 == 59:
            print(f"sweep {sweep + 1}: moved {moved:.6f}")
        if moved < options.tolerance:
            break
    print(f"error {np.square(model.estimates[-1] - ratings).mean():.6f}")


if __name__ == "__main__":
    main()
