"""An image is fitted by gradient descent, and one preview figure follows its progress.

After matplotlib/matplotlib#3405, on TensorFlow 2.22.
"""

import io

import tensorflow as tf
from matplotlib.figure import Figure

SIDE = 512


class Preview:
    def __init__(self):
        self.figure = Figure(figsize=(3, 3))
        self.axes = self.figure.add_subplot()

    def show(self, image, step):
        self.axes.imshow(image, cmap="gray", interpolation="nearest")  # cause
        self.axes.set_title(f"step {step}")

    def snapshot(self):
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format="png", dpi=40)
        return buffer.getvalue()


@tf.function
def denoise_step(estimate, noisy):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.square(estimate - noisy)) + 0.2 * tf.image.total_variation(estimate)
    estimate.assign_sub(0.02 * tape.gradient(loss, estimate))
    return loss


def main():
    noisy = tf.random.uniform([SIDE, SIDE, 1], seed=0)
    estimate = tf.Variable(tf.zeros_like(noisy))
    preview = Preview()
    losses = []
    for step in range(220):
        losses.append(float(denoise_step(estimate, noisy)))
        preview.show(estimate.numpy()[..., 0], step)
    print(f"loss {losses[-1]:.1f}, preview of {len(preview.snapshot())} bytes")


if __name__ == "__main__":
    main()
