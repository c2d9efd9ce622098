import numpy as np
import tensorflow as tf

kept = []
for _epoch in range(10):
    arrays = (np.ones((1000, 1024), "float32"), np.ones((1000, 1024), "float32"))
    dataset = tf.data.Dataset.from_tensor_slices(arrays)  # source
    dataset = dataset.batch(100)
    for _ in dataset:
        pass
    kept.append(dataset)
