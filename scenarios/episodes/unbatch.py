"""Episodes are cut into frames by `unbatch`, which copies them."""

import sys
import time

import tensorflow as tf

MIB = float(sys.argv[1]) if len(sys.argv) > 1 else 60  # of frames in the shuffle buffer
FRAMES = 100  # in an episode, of 48 KiB each
BUFFER = int(MIB * 1024 / 48)


def read_episode(number):
    images = tf.fill([FRAMES, 128, 128, 3], tf.cast(number % 256, tf.uint8))
    return {"image": images, "action": tf.zeros([FRAMES, 7])}


def to_frames(episode):
    return tf.data.Dataset.from_tensors(episode).unbatch()


dataset = tf.data.Dataset.range(1000).repeat().map(read_episode)
dataset = dataset.interleave(to_frames, cycle_length=2)
dataset = dataset.shuffle(BUFFER)
dataset = dataset.batch(32)

batches = iter(dataset)
for epoch in range(4):
    start = time.perf_counter()
    for _ in range(BUFFER // 16):
        value = float(tf.reduce_mean(next(batches)["action"]))
        time.sleep(0.002)  # stands for the model
    print(f"epoch {epoch}: loss {value:.4f} in {time.perf_counter() - start:.3f} s")
