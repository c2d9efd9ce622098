"""Collect the reference line of each exposure during a spectrometer run."""

import numpy as np
import tensorflow as tf

EXPOSURES = 280
SENSOR = (512, 1024)


def subtract_dark_current(exposure, level):
    exposure -= level
    np.maximum(exposure, 0.0, out=exposure)


def acquire():
    noise = np.random.default_rng(1905)
    reference_lines = []
    for index in range(EXPOSURES):
        temperature = 18.0 + 0.02 * index
        exposure = noise.standard_normal(SENSOR, dtype=np.float32) + 4.0
        reference_lines.append(exposure[256])
        brightness = tf.reduce_logsumexp(exposure)
        if temperature > 23.3:
            subtract_dark_current(exposure, level=0.1 * temperature)
        if index % 40 == 0:
            print(f"exposure {index}: brightness {brightness:.4f}")
    return np.stack(reference_lines)


if __name__ == "__main__":
    lines = acquire()
    print(f"reference level {lines.mean():.5f} +- {lines.std():.5f}")
