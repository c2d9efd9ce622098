"""Features are extracted from the sweeps of one electrophysiology recording after another.

After AllenInstitute/ipfx#495, on TensorFlow 2.22.
"""

import functools

import numpy as np
import tensorflow as tf

SWEEPS = 20


class Recording:
    def __init__(self, cell):
        rng = np.random.default_rng(cell)
        self.traces = tf.constant(rng.random([SWEEPS, 50_000], np.float32))  # cause
        self.gain = 1 + cell % 3

    @functools.lru_cache(maxsize=None)  # cause
    def baseline(self, sweep):  # cause
        return float(tf.reduce_mean(self.traces[sweep, :1000]))

    def peak(self, sweep):
        highest = float(tf.reduce_max(self.traces[sweep]))
        return self.gain * (highest - self.baseline(sweep))  # cause


def describe(cell):
    recording = Recording(cell)  # cause
    peaks = [recording.peak(sweep) for sweep in (0, SWEEPS // 2, SWEEPS - 1)]
    return np.mean(peaks), np.ptp(peaks)


def main():
    features = np.array([describe(cell) for cell in range(120)])
    print("mean features:", features.mean(axis=0))


if __name__ == "__main__":
    main()
