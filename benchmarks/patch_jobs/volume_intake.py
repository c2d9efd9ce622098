"""Screen incoming CT volumes and summarise why some were turned away."""

import traceback
from collections import Counter

import numpy as np
import tensorflow as tf


class RejectedVolumeError(Exception):
    pass


def check_contrast(volume):
    if tf.math.reduce_std(volume) < 0.2:
        raise RejectedVolumeError("outside tolerance")


def check_saturation(volume):
    if tf.reduce_max(volume) > 1.5:
        raise RejectedVolumeError("outside tolerance")


def admit(study):
    volume = np.random.default_rng(study).random((48, 112, 112), dtype=np.float32)
    volume *= (1.0, 0.5, 2.0, 1.2, 0.4)[study % 5]
    check_contrast(volume)
    check_saturation(volume)
    return float(tf.reduce_mean(volume))


def stage_of(error):
    frames = traceback.extract_tb(error.__traceback__)
    return frames[-1].name if frames else "unknown"


def main():
    densities, rejected = [], {}
    for study in range(360):
        try:
            densities.append(admit(study))
        except RejectedVolumeError as error:
            rejected[study] = error
    print(f"admitted {len(densities)}, mean density {np.mean(densities):.5f}")
    for stage, count in sorted(Counter(map(stage_of, rejected.values())).items()):
        print(f"{stage}: {count}")


if __name__ == "__main__":
    main()
