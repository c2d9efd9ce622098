"""Ways to fill a GPU's pool. The argument names one."""

import sys
import time

import numpy as np
import tensorflow as tf

import tfleak

MIB = 1 << 18  # of float32


def steps(count=40):
    for step in range(count):
        tfleak.step()
        yield step
        time.sleep(0.01)


def leak():
    outputs = []
    for step in steps():
        outputs.append(tf.fill([4 * MIB], float(step)))  # leak


def slices():
    data = tf.data.Dataset.from_tensor_slices(np.ones((176, MIB), np.float32))  # slices
    rows = iter(data)
    for _ in steps():
        next(rows)


def mirrored():
    # NCCL, the default, is not simulated.
    strategy = tf.distribute.MirroredStrategy(cross_device_ops=tf.distribute.ReductionToOneDevice())
    with strategy.scope():
        weights = tf.Variable(tf.ones([1024, 2048]))

    @tf.function
    def train():
        with tf.GradientTape() as tape:
            output = tf.ones([512, 1024]) @ weights
            loss = tf.reduce_mean(output)
        return output, tape.gradient(loss, weights)

    outputs = []
    for _ in steps():
        output, gradient = strategy.run(train)  # mirrored
        weights.assign_sub(strategy.reduce("MEAN", gradient, axis=None))
        outputs.append(strategy.experimental_local_results(output)[1])


def full():
    weights = tf.fill([600 * MIB], 1.0)  # weights
    for _ in steps(10):
        pass
    try:
        tf.fill([500 * MIB], 2.0)  # request
    except tf.errors.ResourceExhaustedError:
        print("caught", weights.shape)


def fragmented():
    # The first session makes the process's pool. This one does not wait 10 s before it fails.
    config = tf.compat.v1.ConfigProto()
    config.gpu_options.experimental.disallow_retry_on_allocation_failure = True
    tf.compat.v1.Session(config=config).close()
    whole = tf.fill([900 * MIB], 0.0)
    del whole
    blocks = [tf.fill([100 * MIB], float(n)) for n in range(10)]
    del blocks[::2]
    try:
        tf.fill([300 * MIB], 2.0)  # gap
    except tf.errors.ResourceExhaustedError:
        print("caught")


def idle():
    tf.fill([1], 1.0)
    tf.fill([500 * MIB], 1.0)
    for _ in steps(400):
        tf.fill([MIB], 1.0)


def copied_back():
    @tf.function
    def summed_on_the_host(shape):
        on_the_gpu = tf.fill(shape, 1.0)
        with tf.device("CPU"):
            return tf.reduce_sum(on_the_gpu)

    summed_on_the_host(tf.constant([400 * MIB]))
    for _ in steps(600):
        tf.fill([MIB], 1.0)


def absurd():
    try:
        tf.fill([1 << 45], 2.0)  # absurd
    except tf.errors.ResourceExhaustedError:
        print("caught")


def prefetched():
    frames = tf.data.Dataset.range(100).map(lambda _: tf.fill([6 * MIB], 1.0))
    for _ in frames.apply(tf.data.experimental.prefetch_to_device("GPU:0", 25)):
        time.sleep(0.05)


def convolutions():
    images, kernel = tf.ones([16, 64, 64, 8]), tf.Variable(tf.ones([3, 3, 8, 8]))

    @tf.function
    def gradient():
        with tf.GradientTape() as tape:
            output = tf.nn.conv2d(images, kernel, 1, "SAME")
            output = tf.nn.conv2d(output, kernel, 1, "SAME")
        return tape.gradient(output, kernel)

    for _ in steps():
        kernel.assign_sub(gradient())


def with_memory_growth():
    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.experimental.set_memory_growth(gpu, True)
    convolutions()


def with_two_limited_cards():
    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.set_logical_device_configuration(
            gpu, [tf.config.LogicalDeviceConfiguration(8192)]
        )
    with tf.device("GPU:1"):
        tf.fill([MIB], 1.0)
    convolutions()


def leak_on_the_last_card():
    tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[-1], "GPU")
    leak()


globals()[sys.argv[1]]()
