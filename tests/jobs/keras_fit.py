"""A seeded model, fed by a large shuffle, with validation. Prints its losses exactly."""

import inputs
import tensorflow as tf

tf.keras.utils.set_random_seed(3)


def labelled(dataset):
    return dataset.map(lambda x: (x[:8] / 1000, x[0] / 1000)).batch(50)


train = labelled(inputs.blocks(500, 256).shuffle(400))  # shuffle
validation = labelled(inputs.blocks(100, 1))
model = tf.keras.Sequential([tf.keras.Input([8]), tf.keras.layers.Dense(1)])
model.compile("sgd", "mse")
history = model.fit(train, validation_data=validation, epochs=3, verbose=0)
print([loss.hex() for loss in history.history["loss"]])
print([int(x[0]) for x in inputs.blocks(30, 1).shuffle(30)])
