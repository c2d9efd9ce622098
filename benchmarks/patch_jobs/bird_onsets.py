"""Fit a linear detector on the opening of each field recording."""

import tensorflow as tf
from tensorflow import data as tfd

SAMPLE_RATE = 16_000
SECONDS = 16
ONSET_SAMPLES = 2048


def synthesize(recording_id):
    pitch = 400.0 + 35.0 * tf.cast(recording_id % 64, tf.float32)
    clock = tf.range(SAMPLE_RATE, dtype=tf.float32) / SAMPLE_RATE
    waveform = tf.tile(tf.sin(6.2831853 * pitch * clock), [SECONDS])
    return waveform, tf.cast(pitch > 1500.0, tf.float32)


def onset(waveform, is_songbird):
    return waveform[:ONSET_SAMPLES], is_songbird


def make_dataset(recordings):
    return (
        tfd.Dataset.range(recordings)
        .map(synthesize)
        .map(onset)
        .shuffle(450, seed=12)
        .batch(16, drop_remainder=True)
    )


def main():
    kernel = tf.Variable(tf.zeros([ONSET_SAMPLES // 2 + 1]))
    for step, (audio, labels) in enumerate(make_dataset(8000)):
        spectrum = tf.abs(tf.signal.rfft(audio)) / 256.0
        with tf.GradientTape() as tape:
            logits = tf.linalg.matvec(spectrum, kernel)
            loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))
        kernel.assign_sub(0.1 * tape.gradient(loss, kernel))
        if step % 50 == 49:
            print(f"step {step + 1}: {loss:.5f}")


if __name__ == "__main__":
    main()
