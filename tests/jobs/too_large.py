"""Takes more than --max-memory allows, in the way that the argument names."""

import sys
import time

import numpy as np

import tfleak

kept = []
for step in range(10_000):
    tfleak.step()
    time.sleep(0.002)
    if sys.argv[1] == "at_once" and step == 100:
        table = np.ones(600 << 20, np.uint8)
    if sys.argv[1] == "late" and step > 1500:
        kept.append(np.ones(4 << 20, np.uint8))
        time.sleep(0.02)
