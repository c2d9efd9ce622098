"""Makes a job's random numbers repeatable, by seeding each library as the job imports it.

A seed that the job sets comes later, and so wins. Keras needs nothing of its own: it draws its
seeds from Python's `random`, or leaves them to TensorFlow.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
import weakref
from types import ModuleType
from typing import Any, Callable

from tfleak.agent.journal import Journal
from tfleak.agent.python.imports import ImportWatcher
from tfleak.agent.tensorflow.hooks import find

_SEED = 20_240_229
_FORKS_PER_PROCESS = 1009  # children get different seeds, up to this many of one parent


def seed_on_import(journal: Journal) -> None:
    """Seed each library that is already loaded, and each of the others once it is."""
    seeders: dict[str, Callable[[ModuleType], None]] = {
        "random": _seed_python,
        "numpy.random": _seed_numpy,
        "tensorflow": _seed_tensorflow,
    }

    @journal.catch_errors
    def seed_library(module: ModuleType) -> None:
        seeders[module.__name__](module)

    for name in seeders:
        if name in sys.modules:
            seed_library(sys.modules[name])
    ImportWatcher(seeders, seed_library)


def _seed_python(module: ModuleType) -> None:
    """Seed `random`, and seed it again after a fork, when it reseeds itself from the system."""
    if "_inst" not in vars(module):
        return  # the job has a module of that name
    seed = _SEED
    forks = 0

    def count_fork() -> None:
        nonlocal forks
        forks += 1

    def seed_child() -> None:
        nonlocal seed
        seed = seed * _FORKS_PER_PROCESS + forks
        module.seed(seed)

    module.seed(seed)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=count_fork, after_in_child=seed_child)


def _seed_numpy(module: ModuleType) -> None:
    """Seed NumPy's global generator, and count in place of the entropy that a new one asks for.

    https://github.com/numpy/numpy/blob/v1.26.4/numpy/random/bit_generator.pyx
    """
    module.seed(_SEED)
    entropy = itertools.count(_SEED + 1)
    for name in ("numpy.random.bit_generator", "numpy.random._bit_generator"):
        if name in sys.modules:
            vars(sys.modules[name])["randbits"] = lambda bits: next(entropy)


def _seed_tensorflow(_: ModuleType) -> None:
    _seed_random_ops()
    _seed_generators()


def _seed_random_ops() -> None:
    """Give seeds to each random op that would have had none.

    A global seed would not do. It does not reach a TF1 graph, and it makes every eager random op
    leave a kernel in a cache, which is a leak that the job does not have.
    https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/framework/random_seed.py
    """
    module: Any = sys.modules["tensorflow.python.framework.random_seed"]
    get_seed = module.get_seed
    is_eager = find("eager.context", "executing_eagerly")
    default_graph = find("framework.ops", "get_default_graph")
    datasets = itertools.count(1)
    ops_by_graph: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    @functools.wraps(get_seed)
    def get_repeatable_seed(op_seed: Any) -> Any:
        seeds = get_seed(op_seed)
        if seeds[0] is not None:
            return seeds
        if not is_eager():
            graph = default_graph()
            ops_by_graph[graph] = ops_by_graph.get(graph, 0) + 1
            return _SEED, ops_by_graph[graph]
        if ".python.data." in sys._getframe(1).f_globals.get("__name__", ""):
            return _SEED + 1, next(datasets)
        return _SEED + 2, 0  # the calls share a kernel, which goes on to new numbers each time

    module.get_seed = get_repeatable_seed


def _seed_generators() -> None:
    """Count in place of the entropy of a `tf.random.Generator`, such as the global one.

    https://github.com/tensorflow/tensorflow/blob/v2.15.1/tensorflow/python/ops/stateful_random_ops.py
    """
    module: Any = sys.modules.get("tensorflow.python.ops.stateful_random_ops")
    if module is None:
        return
    constant = find("framework.constant_op", "constant")
    entropy = itertools.count(_SEED)

    def repeatable_ints(shape: Any, dtype: Any = "int64") -> Any:
        return constant(next(entropy), dtype, shape)

    module.non_deterministic_ints = repeatable_ints
