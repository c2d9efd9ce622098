"""Jobs with one large peak, and healthy ones that resemble them. The argument names the job."""

import queue
import sys
import tempfile
import threading
import time

import numpy as np
import tensorflow as tf


def classifier(width=64, inputs=256):
    layers = [tf.keras.layers.Dense(width, activation="relu"), tf.keras.layers.Dense(10)]
    model = tf.keras.Sequential([tf.keras.Input([inputs]), *layers])
    model.compile("adam", tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def examples(count, inputs=256):
    rng = np.random.default_rng(0)
    return rng.random((count, inputs), dtype="float32"), rng.integers(0, 10, count)


def masks(one_batch_at_a_time=False):
    """Only the best class of each row is wanted from a wide output."""
    model = tf.keras.Sequential([tf.keras.Input([8]), tf.keras.layers.Dense(16384)])
    rows = np.ones((4096, 8), np.float32)
    if one_batch_at_a_time:
        return [model.predict_on_batch(part).argmax(axis=1) for part in np.split(rows, 64)]
    return model.predict(rows, batch_size=64, verbose=0).argmax(axis=1)


def masks_fixed():
    masks(one_batch_at_a_time=True)


def histograms(most_values=None):
    """A custom loop logs a histogram of a kernel. It needs TensorBoard."""
    model, (rows, labels) = classifier(width=1024, inputs=2048), examples(32, inputs=2048)
    with tempfile.TemporaryDirectory() as folder:
        writer = tf.summary.create_file_writer(folder)
        for step in range(30):
            model.train_on_batch(rows, labels)
            if step % 10 == 9:
                values = tf.reshape(model.weights[0], [-1])
                if most_values:
                    values = values[:: len(values) // most_values]
                with writer.as_default():
                    tf.summary.histogram("kernel", values, step=step)


def histograms_fixed():
    histograms(most_values=100_000)


def traced_histograms():
    table = tf.Variable(tf.random.normal([2048, 1024]))
    with tempfile.TemporaryDirectory() as folder:
        writer = tf.summary.create_file_writer(folder)

        @tf.function
        def log(step):
            with writer.as_default():
                tf.summary.histogram("table", table, step=step)

        for step in tf.range(8, dtype=tf.int64):
            log(step)


def unrolled(count=range):
    """A Monte Carlo estimate draws its samples in a Python loop inside a `tf.function`."""

    def payoff():
        return tf.reduce_mean(tf.nn.relu(tf.random.normal([64])))

    @tf.function
    def estimate():
        total = 0.0
        for _ in count(1000):
            total += payoff()
        return total

    estimate()


def unrolled_fixed():
    unrolled(count=tf.range)


def distances():
    """After training, NumPy broadcasts every embedding against every other."""
    model, (rows, labels) = classifier(), examples(3072)
    model.fit(rows, labels, verbose=0)
    points = model(rows).numpy()
    return np.linalg.norm(points[:, None] - points[None], axis=2).mean()


def ranking():
    """Now and then, a metric compares every score with every other."""
    model, (rows, labels) = classifier(), examples(32)
    scores = tf.random.uniform([10_000])
    for step in range(40):
        model.train_on_batch(rows, labels)
        if step % 20 == 19:
            tf.reduce_mean(scores[:, None] - scores[None])


def backlog(maxsize=0):
    """A thread makes clips four times as fast as the loop scores them."""
    model, clips = classifier(), queue.Queue(maxsize)

    def record():
        for _ in range(300):
            clips.put(np.ones((2048, 256), "float32"))
            time.sleep(0.005)

    model.predict_on_batch(np.ones((8, 256), "float32"))
    threading.Thread(target=record).start()
    for _ in range(300):
        model.predict_on_batch(clips.get()[:8])
        time.sleep(0.02)


def backlog_fixed():
    backlog(maxsize=8)


def taped_solver(is_on_the_tape=True):
    """Each step relaxes a field to get its target, which needs no gradient."""
    field = tf.Variable(tf.random.normal([384, 384]))
    for _ in range(5):
        with tf.GradientTape() as tape:
            target = field if is_on_the_tape else tf.stop_gradient(field)
            for _ in range(400):
                target = tf.tanh(target + tf.roll(target, 1, axis=0))
                time.sleep(0.003)
            loss = tf.reduce_mean(tf.square(field - tf.stop_gradient(target)))
        field.assign_sub(tape.gradient(loss, field))


def taped_solver_fixed():
    taped_solver(is_on_the_tape=False)


def tensors_as_data():
    """The job's data is a list of many like tensors."""
    model, (_, labels) = classifier(), examples(512)
    batches = [tf.random.normal([512, 256]) for _ in range(600)]
    for _ in range(2):
        for batch in batches:
            model.train_on_batch(batch, labels)


def eager_layers():
    """A deep functional model is called eagerly."""
    inputs = outputs = tf.keras.Input([1024, 64])
    for _ in range(60):
        outputs = tf.keras.layers.Dense(64, activation="tanh")(outputs)
    model, rows = tf.keras.Model(inputs, outputs), tf.ones([32, 1024, 64])
    for _ in range(8):
        model(rows)


def ordinary():
    """It normalises its data in float64, trains, validates and saves a checkpoint."""
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (8000, 2048), dtype="uint8")
    rows = ((pixels - pixels.mean(axis=0)) / pixels.std(axis=0)).astype("float32")
    labels = rng.integers(0, 10, len(rows))
    model = classifier(width=256, inputs=2048)
    with tempfile.TemporaryDirectory() as folder:
        model.fit(rows, labels, batch_size=256, verbose=0)
        model.evaluate(rows[:1000], labels[:1000], batch_size=1000, verbose=0)
        model.save(f"{folder}/model.keras")


def large_validation():
    model, (rows, labels) = classifier(width=8192, inputs=32), examples(12_000, inputs=32)
    model.fit(rows[:1000], labels[:1000], verbose=0)
    model.evaluate(rows, labels, batch_size=len(rows), verbose=0)


def large_checkpoint():
    model, (rows, labels) = classifier(width=6144, inputs=4096), examples(80, inputs=4096)
    model.fit(rows, labels, batch_size=8, verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.keras")
        tf.train.Checkpoint(model=model).save(f"{folder}/checkpoint")


globals()[sys.argv[1]]()
