"""An autoencoder under an eager tape, whose loop keeps every reconstruction."""

import numpy as np
import tensorflow as tf

layers = tf.keras.layers
encoder = tf.keras.Sequential([tf.keras.Input([784]), layers.Dense(400, "relu"), layers.Dense(40)])
decoder = tf.keras.Sequential([tf.keras.Input([20]), layers.Dense(400, "relu"), layers.Dense(784)])
weights = encoder.trainable_variables + decoder.trainable_variables
optimizer = tf.keras.optimizers.Adam()
images = np.random.default_rng(0).random([6400, 784], "float32")
data = tf.data.Dataset.from_tensor_slices(images).shuffle(2000).batch(128).prefetch(2)
reconstructions = []
for _epoch in range(4):
    for batch in data:
        with tf.GradientTape() as tape:
            mean, log_variance = tf.split(encoder(batch), 2, 1)
            logits = decoder(mean + tf.exp(log_variance / 2) * tf.random.normal(mean.shape))
            error = tf.nn.sigmoid_cross_entropy_with_logits(batch, logits)
            divergence = tf.exp(log_variance) + mean**2 - 1 - log_variance
            loss = tf.reduce_sum(error) + tf.reduce_sum(divergence) / 2
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        reconstructions.append(tf.sigmoid(logits))
