"""A system of springs is integrated while the TensorFlow profiler records it.

After tensorflow/tensorflow#61512, on TensorFlow 2.22.
"""

import tempfile

import tensorflow as tf

MASSES = 32


@tf.function
def advance(position, velocity):
    for _ in tf.range(50):
        force = tf.roll(position, 1, 0) + tf.roll(position, -1, 0) - 2 * position
        velocity = 0.9999 * velocity + 0.01 * force
        position = position + 0.01 * velocity
    return position, velocity


def simulate(frames):
    position = tf.random.normal([MASSES], seed=0)
    velocity = tf.zeros([MASSES])
    for frame in range(frames):
        position, velocity = advance(position, velocity)  # cause
        if frame % 200 == 0:
            print(f"frame {frame}: energy {tf.reduce_sum(velocity**2):.3f}")


def main():
    with tempfile.TemporaryDirectory() as logs:
        options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=3)
        tf.profiler.experimental.start(logs, options)  # cause
        simulate(800)
        tf.profiler.experimental.stop(save=False)


if __name__ == "__main__":
    main()
