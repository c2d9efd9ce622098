"""Generates jobs that mix a loop, a leak and some habits, to be run with and without tfleak.

The tests use a few seeds. For more:   python tests/generated_jobs.py FIRST_SEED LAST_SEED
"""

import random
import re
import sys
import tempfile
from pathlib import Path

from jobs.habits import HABITS
from support import JOBS, run, script, watch

LEAK = "kept.append(bytearray(b'x') * (1 << 20))"
PLAIN_LOOP = "for step in range(60):"
LOOPS = {
    "eager": "for step in tf.data.Dataset.range(120).shuffle(50, seed=1).batch(2).prefetch(2):",
    "generator": "for step in tf.data.Dataset.from_generator(lambda: range(60), tf.int64):",
    "function": "for step in map(tf.function(lambda x: x * 2), tf.data.Dataset.range(60)):",
    "keras": "for step in map(lambda x: model().train_on_batch(x, x), tf.ones([40, 4, 2])):",
}
TENSORFLOW = """
import functools
import tensorflow as tf

@functools.lru_cache(None)
def model():
    built = tf.keras.Sequential([tf.keras.Input([2]), tf.keras.layers.Dense(2, None, True, "ones")])
    built.compile("sgd", "mse")
    data = tf.data.Dataset.from_tensors((tf.ones([4, 2]),) * 2).repeat(9)
    print(built.fit(data, verbose=0).history)
    return built
"""
GREEN_THREADS = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}
ENDINGS = ("pass", "sys.exit(3)", "raise KeyError", "os._exit(4)", "os.kill(os.getpid(), 15)")
TEMPLATE = """{first}
import os, sys, time
import habits
{imports}
def train(rate=1.0):
    saved = locals()
    kept, total = [], 0.0
    with {habits}:
        {loop}
            {leak}
            total += rate * sum(getattr(step, "numpy", lambda: step)().flat) if {is_array} else rate
            rate *= 0.9
            time.sleep(0.025)
    print(total, sorted(saved), saved["rate"], flush=True)

train()
{ending}
"""
_TRACERS = {"slow_tracer", "debugger"}  # one would replace the other
_WITH_TENSORFLOW = sorted(set(HABITS) - {"closing_descriptors"})  # it has descriptors of its own


def job(habits, loop=None, first="", ending="pass"):
    return TEMPLATE.format(
        first=first,
        imports=TENSORFLOW if loop else "",
        habits=", ".join(f"habits.{name}(kept)" for name in habits),
        loop=LOOPS.get(loop, PLAIN_LOOP),
        leak=LEAK,
        is_array=loop not in (None, "keras"),
        ending=ending,
    )


def seeded_job(seed):
    chance = random.Random(seed)
    left_out = chance.choice(sorted(_TRACERS))
    habits = chance.sample([name for name in _WITH_TENSORFLOW if name != left_out], 4)
    first = chance.choice(["", "", *GREEN_THREADS.values()])
    return job(habits, sorted(LOOPS)[seed % len(LOOPS)], first, chance.choice(ENDINGS))


def both_ways(text, folder, python=sys.executable):
    """What it printed and how it ended, alone and watched, and the report."""
    options = {"cwd": folder, "env": {"PYTHONPATH": str(JOBS), "PYTHONUNBUFFERED": "1"}}
    alone = run([python, script(folder, text).name], **options)
    assert re.search(r"\['.*rate.*'\]", alone.stdout), alone.stderr
    watched = watch(folder, "--python", python, "job.py", **options)
    code = alone.returncode if alone.returncode >= 0 else 128 - alone.returncode
    return (code, alone.stdout), (watched.done.returncode, watched.done.stdout), watched.report


if __name__ == "__main__":
    seeds, changed = range(int(sys.argv[1]), int(sys.argv[2]) + 1), 0
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            alone, watched, report = both_ways(seeded_job(seed), Path(folder))
        changed += alone != watched
        print(seed, report["verdict"], "same" if alone == watched else f"{alone} became {watched}")
    sys.exit(changed and f"{changed} of {len(seeds)} changed")
