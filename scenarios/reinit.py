"""A TF1 iterator is rebuilt for new data each epoch."""

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
rng = np.random.RandomState(0)

x = tf.placeholder(tf.float32, [None, 32, 32])
weights = tf.Variable(tf.ones([32, 32]))
loss = tf.reduce_mean(tf.square(x * weights))
train = tf.train.GradientDescentOptimizer(1.0).minimize(loss)

with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for epoch in range(12):
        images = rng.rand(2560, 32, 32).astype(np.float32)  # 10 MiB of new data
        dataset = tf.data.Dataset.from_tensor_slices(images)
        dataset = dataset.shuffle(1000).batch(128)
        iterator = tf.data.make_initializable_iterator(dataset)
        next_batch = iterator.get_next()
        session.run(iterator.initializer)
        for _ in range(20):
            value, _ = session.run([loss, train], {x: session.run(next_batch)})
        print(f"epoch {epoch}: loss {value:.4f}")
