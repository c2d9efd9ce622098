"""TF1: a large shuffle behind each kind of iterator."""

import inputs
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()

one_shot = tf.data.make_one_shot_iterator(inputs.mixed(16 * 100))  # one shot
initializable = tf.data.make_initializable_iterator(inputs.mixed(16 * 80))  # initializable
first, second = one_shot.get_next(), initializable.get_next()
operations = len(tf.get_default_graph().get_operations())

with tf.Session() as session:
    for _ in range(3):
        session.run(initializable.initializer)
        for _ in range(40):
            session.run(first)
            session.run(second)
print("operations", operations, len(tf.get_default_graph().get_operations()))
