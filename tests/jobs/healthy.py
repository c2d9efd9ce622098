"""Ordinary jobs that keep nothing they should not. The argument names one."""

import os
import sys
import tempfile

import numpy as np
import tensorflow as tf

Dataset, keras = tf.data.Dataset, tf.keras
rng = np.random.default_rng(0)


def examples(count):
    return rng.random((count, 256), np.float32), rng.integers(10, size=count)


def classifier():
    layers = [keras.layers.Dense(512, "relu"), keras.layers.Dropout(0.1), keras.layers.Dense(10)]
    model = keras.Sequential([keras.Input([256]), *layers])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def fit_with_checkpoints(folder):
    train = Dataset.from_tensor_slices(examples(2048)).shuffle(1024).batch(64).prefetch(2)
    validation = Dataset.from_tensor_slices(examples(512)).batch(64)
    path = os.path.join(folder, "{epoch}.weights.h5")
    callbacks = [
        keras.callbacks.ModelCheckpoint(path, save_weights_only=True),
        keras.callbacks.CSVLogger(os.path.join(folder, "log.csv")),
    ]
    classifier().fit(train, validation_data=validation, epochs=10, callbacks=callbacks, verbose=0)


def custom_loop(folder):
    model, optimizer = classifier(), keras.optimizers.Adam()
    checkpoints = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), folder, 2)
    held_out, held_out_labels = examples(512)

    @tf.function
    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = model.loss(y, model(x, training=True))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
        return loss

    losses = []
    batches = Dataset.from_tensor_slices(examples(2048)).repeat().batch(64)
    for step, (x, y) in enumerate(batches.take(600)):
        losses.append(float(train_step(x, y)))
        if step % 50 == 49:
            print(np.mean(losses[-50:]), float(model.loss(held_out_labels, model(held_out))))
            checkpoints.save()


def batch_inference(folder):
    path = os.path.join(folder, "model.keras")
    classifier().save(path)
    model = keras.models.load_model(path)
    with open(os.path.join(folder, "classes.txt"), "w") as answers:
        for _ in range(300):
            scores = model.predict_on_batch(rng.random((1024, 256), np.float32))
            np.savetxt(answers, scores.argmax(axis=1), fmt="%d")


def load_then_train(folder):
    for number in range(60):
        features, labels = examples(2048)
        np.savez(os.path.join(folder, f"{number}.npz"), features=features, labels=labels)
    shards = {}
    for name in sorted(os.listdir(folder)):
        with np.load(os.path.join(folder, name)) as shard:
            shards[name] = shard["features"], shard["labels"]
    model = classifier()
    for _ in range(7):
        for features, labels in shards.values():
            rows = rng.integers(len(labels), size=64)
            model.train_on_batch(features[rows], labels[rows])


def padded_text(_folder):
    def sentences():
        for _ in range(512):
            yield rng.integers(1, 5000, size=rng.integers(5, 200)), rng.random()

    signature = tf.TensorSpec([None], tf.int64), tf.TensorSpec([])
    batches = Dataset.from_generator(sentences, output_signature=signature).padded_batch(16)
    layers = [keras.layers.Embedding(5000, 64), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input([None], dtype="int64"), *layers, keras.layers.Dense(1)])
    model.compile("adam", "mse", jit_compile=False)
    model.fit(batches, epochs=8, verbose=0)


def augmented_images(_folder):
    def decode(index):
        return tf.random.stateless_uniform([32, 32, 3], seed=[index, 0]), index % 10

    def augment(image, label):
        return tf.image.random_brightness(tf.image.random_flip_left_right(image), 0.1), label

    images = Dataset.range(1024).map(decode).cache().shuffle(512)
    batches = images.map(augment, tf.data.AUTOTUNE).batch(32).prefetch(tf.data.AUTOTUNE)
    layers = [keras.layers.Conv2D(8, 3, activation="relu"), keras.layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input([32, 32, 3]), *layers, keras.layers.Dense(10)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(batches, epochs=8, verbose=0)


with tempfile.TemporaryDirectory() as scratch:
    globals()[sys.argv[1]](scratch)
