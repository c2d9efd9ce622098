import time

import numpy as np
import tensorflow as tf

import tfleak

kept = []
for _ in range(30):
    tfleak.step("trial")
    for _ in tf.data.Dataset.range(3):
        pass
    kept.append(np.ones(1 << 18))
    time.sleep(0.02)
