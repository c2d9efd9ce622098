"""Looks up API names by TensorFlow version, so that a fix uses only what the job has."""

import re
from dataclasses import dataclass

# For each feature, its spellings by the first TensorFlow that has them, the newest first.
# tests/api_probe.py tries each one on a real installation.
SPELLINGS: dict[str, dict[tuple[int, int], str]] = {
    "placeholder": {(2, 0): "tf.compat.v1.placeholder", (1, 15): "tf.placeholder"},
    "Session": {(2, 0): "tf.compat.v1.Session", (1, 15): "tf.Session"},
    "set_seed": {(2, 0): "tf.random.set_seed", (1, 15): "tf.set_random_seed"},
    "Generator": {(2, 2): "tf.random.Generator", (1, 15): "tf.random.experimental.Generator"},
    "reduce_retracing": {(2, 9): "reduce_retracing", (1, 15): "experimental_relax_shapes"},
    "jit_compile": {(2, 5): "jit_compile", (1, 15): "experimental_compile"},
    "Keras's jit_compile": {(2, 8): "jit_compile"},
    "is_anonymous": {(2, 8): "experimental_is_anonymous"},
    "ram_budget": {
        (2, 7): "autotune.ram_budget",
        (2, 4): "experimental_optimization.autotune_ram_budget",
    },
    "inject_prefetch": {(2, 9): "experimental_optimization.inject_prefetch"},
    "cuda_malloc_async": {(2, 5): "cuda_malloc_async"},
    "reset_state": {(2, 5): "reset_state", (1, 15): "reset_states"},
    "mixed_precision": {(2, 4): "keras.mixed_precision.set_global_policy"},
    "optimizer.build": {(2, 11): "build"},
    "Adafactor": {(2, 12): "Adafactor"},
}


@dataclass(frozen=True)
class ApiNames:
    """The names that the job's versions of TensorFlow and Keras have for the features in fixes."""

    version: str | None  # an unknown one is taken for the newest
    has_keras_3: bool

    def is_at_least(self, first_version: tuple[int, int]) -> bool:
        """Return whether the job's TensorFlow has this major and minor version, or a later one."""
        version = tuple(map(int, re.findall(r"\d+", self.version or "")[:2]))
        return not version or version >= first_version

    def name(self, feature: str) -> str | None:
        """Return this version's name for a feature, or None if it does not have the feature."""
        for first_version, name in SPELLINGS[feature].items():
            if self.is_at_least(first_version):
                return name
        return None

    @property
    def batches(self) -> str:
        """Return the name of Keras's class for data that comes a batch at a time."""
        return f"keras.utils.{'PyDataset' if self.has_keras_3 else 'Sequence'}"
