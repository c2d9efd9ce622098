"""Frees most of its heap, but not the small blocks in between. It needs no TensorFlow."""

import time

import tfleak

pages = [(b"x" * (30_000 + n), bytearray(600)) for n in range(9000)]
survivors = [small for _, small in pages]
tfleak.step()
del pages
for _ in range(60):
    tfleak.step()
    time.sleep(0.02)
