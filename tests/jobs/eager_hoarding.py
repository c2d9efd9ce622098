"""A leak in a loop that has no iterator, tf.function or Keras call."""

import time

import tensorflow as tf


def main():
    kept = []
    for index in range(120):
        kept.append(tf.fill([1 << 18], float(index)))  # hoard
        time.sleep(0.01)


main()
