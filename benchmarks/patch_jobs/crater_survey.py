"""Find the strongest edge in each orbital frame and keep a chip of it for review."""

import hashlib
from typing import NamedTuple

import numpy as np
import tensorflow as tf


class Candidate(NamedTuple):
    orbit: int
    strength: float
    chip: np.ndarray


class Survey:
    side = 800
    chip_size = 24

    def __init__(self):
        self.candidates: list[Candidate] = []
        self.camera = np.random.default_rng(77)

    def inspect(self, orbit: int) -> None:
        frame = self.camera.random((self.side, self.side), dtype=np.float32)
        coarse = tf.nn.avg_pool2d(frame[None, :, :, None], 32, 32, "VALID")
        edges = tf.norm(tf.image.sobel_edges(coarse), axis=-1)[0, :, :, 0].numpy()
        row, col = np.unravel_index(edges.argmax(), edges.shape)
        top, left, size = 32 * row, 32 * col, self.chip_size
        self.candidates.append(
            Candidate(
                orbit=orbit,
                strength=float(edges.max()),
                chip=frame[top : top + size, left : left + size],
            )
        )

    def contact_sheet(self) -> np.ndarray:
        ranked = sorted(self.candidates, key=lambda found: -found.strength)
        return np.hstack([found.chip for found in ranked])


survey = Survey()
for number in range(340):
    survey.inspect(number)
sheet = survey.contact_sheet()
print(sheet.shape, hashlib.md5(sheet.tobytes()).hexdigest())
