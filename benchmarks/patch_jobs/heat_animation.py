"""Render the frames of a heat diffusion animation."""

import zlib

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf

matplotlib.use("Agg")

STENCIL = tf.constant([[0, 1, 0], [1, -4, 1], [0, 1, 0]], tf.float32)[:, :, None, None]


@tf.function
def advance(plate):
    return plate + 0.2 * tf.nn.conv2d(plate, STENCIL, strides=1, padding="SAME")


def render(plate):
    fig, ax = plt.subplots(figsize=(10, 7.5), dpi=100)
    ax.plot(plate[0, 32, :, 0], color="firebrick")
    ax.set_ylim(0, 1)
    ax.set_axis_off()
    fig.canvas.draw()
    return bytes(fig.canvas.buffer_rgba())


def simulate(frames=180):
    start = np.zeros((1, 64, 64, 1), np.float32)
    start[0, 24:40, 20:30] = 1.0
    plate, video_crc = tf.constant(start), 0
    for _ in range(frames):
        plate = advance(plate)
        video_crc = zlib.crc32(render(plate.numpy()), video_crc)
    print(f"hottest point {tf.reduce_max(plate):.5f}, video {video_crc:08x}")


if __name__ == "__main__":
    simulate()
