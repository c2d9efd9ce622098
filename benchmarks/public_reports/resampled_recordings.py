"""Long recordings are resampled with SciPy, and then turned into spectrogram features.

After scipy/scipy#12297, on TensorFlow 2.22.
"""

import numpy as np
import tensorflow as tf
from scipy import signal

SOURCE_RATE = 48_000
MODEL_RATE = 16_000


def recordings(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        yield rng.standard_normal(int(rng.integers(450_000, 550_000)))


def to_model_rate(samples):
    length = len(samples) * MODEL_RATE // SOURCE_RATE
    return signal.resample(samples, length)  # cause


@tf.function(input_signature=[tf.TensorSpec([None])])
def mean_spectrum(samples):
    return tf.reduce_mean(tf.abs(tf.signal.stft(samples, 512, 512)), axis=0)


def main():
    spectra = []
    for samples in recordings(24):
        spectra.append(mean_spectrum(to_model_rate(samples).astype("float32")).numpy())
    print("loudest band:", np.mean(spectra, axis=0).argmax())


if __name__ == "__main__":
    main()
