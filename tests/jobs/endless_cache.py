import time

import inputs

dataset = inputs.blocks(10, 64).repeat()  # repeat
dataset = dataset.filter(lambda x: x[0] >= 0)
dataset = dataset.cache()  # cache
for _ in dataset.batch(8).take(200):
    time.sleep(0.005)
