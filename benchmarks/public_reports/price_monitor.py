"""A running estimate of the mean and the variance follows a stream of prices.

After tensorflow/tensorflow#109357, on TensorFlow 2.15.
"""

import random

import tensorflow as tf


def windows(count, length):
    rng = random.Random(0)
    price = 100.0
    for _ in range(count):
        window = []
        for _ in range(length):
            price += rng.gauss(0, 0.05)
            window.append(price)
        yield window


class DriftMonitor(tf.Module):
    def __init__(self):
        super().__init__()
        self.mean = tf.Variable(100.0)
        self.variance = tf.Variable(1.0)

    @tf.function
    def update(self, prices):
        mean, variance = tf.nn.moments(prices, [0])
        self.mean.assign(0.99 * self.mean + 0.01 * mean)
        self.variance.assign(0.99 * self.variance + 0.01 * variance)
        return tf.abs(mean - self.mean) > 3 * tf.sqrt(self.variance)


def encode(window):
    ticks = [tf.constant(price, tf.float32) for price in window]  # cause
    return tf.stack(ticks)


def main():
    monitor = DriftMonitor()
    alarms = 0
    for window in windows(2000, 200):
        alarms += int(monitor.update(encode(window)))
    print("alarms:", alarms)


if __name__ == "__main__":
    main()
