"""Makes cyclic garbage slowly, and prints at which rounds, and where, it is collected.

The first argument says what the garbage is made of. With `steps`, it also marks each round.
"""

import _thread
import gc
import sys
import time

ROUNDS = 500
MAIN_THREAD = _thread.get_ident()
collected_at, elsewhere = [], []


class Batch:
    def method(self):
        pass


def instances(data):
    batch = Batch()
    batch.data, batch.owner = data, batch


def dicts(data):
    batch = {"data": data}
    batch["self"] = batch


def tuples(data):
    batch = [data]
    batch.append((data, batch))


def methods(data):
    batch = Batch()
    batch.data, batch.callback = data, batch.method


def note(phase, _):
    if phase == "start":
        collected_at.append(number)
        if _thread.get_ident() != MAIN_THREAD:
            elsewhere.append(number)


def step():
    pass


def work():
    make(b"x" * 200_000)
    step()
    time.sleep(0.003)


if "steps" in sys.argv and "tfleak" in sys.modules:
    step = sys.modules["tfleak"].step
make = globals()[sys.argv[1]]
number = 0
gc.set_threshold(200)
gc.collect()
gc.callbacks.append(note)
for number in range(ROUNDS):  # noqa: B007, as note() reads it
    work()
gc.callbacks.clear()
print([collected_at, elsewhere])
