"""Ways in which plain Python keeps memory. The argument names one. It needs no TensorFlow."""

import collections
import ctypes
import functools
import gc
import logging.handlers
import queue
import sys
import time

import numpy as np

import tfleak

STEPS = 60


def block():
    return np.ones(1 << 18, np.float32)  # block


def repeat(step, count=STEPS):
    for index in range(count):
        tfleak.step()
        step(index)
        time.sleep(0.004)


class Trainer:
    __slots__ = ("history",)

    def __init__(self):
        self.history = {"loss": [], "seen": []}


def attribute():
    trainer = Trainer()
    repeat(lambda index: trainer.history["loss"].append(block()))


def make_logger():
    records = []
    return lambda index: records.append((index, block()))


def closure():
    repeat(make_logger())


def remember(value, past=[]):  # noqa: B006
    past.append(value)


def default_argument():
    repeat(lambda _: remember(block()))


@functools.lru_cache(maxsize=None)
def cached(key):
    return block()


def unbounded_cache():
    repeat(cached)


def check(index):
    shard = block()
    raise ValueError(f"shard {index} has {shard.size} readings")


def exceptions():
    failures = {}

    def step(index):
        try:
            check(index)
        except ValueError as error:
            failures[index] = error

    repeat(step)


def views():
    clips = []
    repeat(lambda _: clips.append(block()[:16]))


def small_objects():
    rows = []
    repeat(lambda index: rows.extend({"at": str(index + n)} for n in range(3000)))  # small


class Link:
    def __init__(self, before):
        self.before, self.state = before, block()


def chain():
    state = {"last": None}
    repeat(lambda _: state.update(last=Link(state["last"])))


def growing_array():
    scores = np.zeros(0, np.float32)
    for _ in range(STEPS):
        tfleak.step()
        scores = np.concatenate([scores, block()])  # joined


def generator():
    def batches():
        served = []
        while True:
            served.append(block())
            yield

    source = batches()
    repeat(lambda _: next(source))


def running_generator():
    def batches():
        served = []
        repeat(lambda _: served.append(block()))
        yield

    next(batches())


def in_a_library():
    logging.getLogger("job").addHandler(logging.handlers.BufferingHandler(10**6))
    repeat(lambda _: logging.getLogger("job").warning("%s", block()))


def native():
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_void_p
    repeat(lambda _: ctypes.memset(malloc(1 << 20), 1, 1 << 20))  # malloc


def two_faults():
    large, small = [], []

    def step(_):
        large.append(np.ones(1 << 19, np.float32))  # larger
        small.append(block())
        gc.collect()

    repeat(step)


def two_phases():
    first, second = [], []
    for _ in range(8):
        for _ in range(8):
            tfleak.step()
            first.append(np.ones(1 << 19, np.float32))  # first phase
    for _ in range(25):
        tfleak.step()
        second.append(block())


def bounded_deque():
    replay = collections.deque(maxlen=500)
    repeat(lambda _: replay.append((block(), 1.0)))


def bounded_cache():
    tile = functools.lru_cache(maxsize=500)(lambda key: block())
    repeat(tile)


def bounded_queue():
    waiting = queue.Queue(500)
    repeat(lambda _: waiting.put(block()))


class Replay:
    def __init__(self, capacity):
        self.capacity, self.items = capacity, []

    def add(self, _):
        self.items.append(block())
        if len(self.items) > self.capacity:
            self.items.pop(0)


def trimmed_by_hand():
    replay = Replay(500)
    repeat(replay.add)


def trimmed_by_a_sibling():
    states, rewards = [], []

    def step(index):
        states.append(block())
        rewards.append(index)
        if len(rewards) > 500:
            del rewards[:1]
            del states[:1]

    repeat(step)


class Counted:
    def __init__(self, capacity):
        self.capacity, self.items, self.count = capacity, [], 0

    def is_full(self):
        return self.count >= self.capacity

    def evict(self):
        del self.items[0]

    def add(self, _):
        if self.is_full():
            self.evict()
        self.items.append(block())
        self.count += 1


def trimmed_by_a_counter():
    repeat(Counted(500).add)


def nominal_limit():
    replay = collections.deque(maxlen=10**9)
    repeat(lambda _: replay.append(block()))


def one_helper_two_callers():
    recent, everything = collections.deque(maxlen=500), []

    def step(_):
        recent.append(block())
        everything.append(block())

    repeat(step)


def ring_of_slots():
    ring = [None] * 500
    repeat(lambda index: ring.__setitem__(index % 500, (block(), index)))


def ring_in_numpy():
    ring = np.zeros(500, object)
    repeat(lambda index: ring.__setitem__(index % 500, {"state": block()}))


def some_are_none():
    results = []
    repeat(lambda index: results.extend([block(), None]))


def length_is_only_looked_at():
    memory, batch_size = [], 500

    def step(_):
        memory.append(block())
        if len(memory) > batch_size:
            print("training")

    repeat(step)


def deque_of_growing_lists():
    episodes = collections.deque([[] for _ in range(4)], maxlen=4)
    repeat(lambda index: episodes[index % 4].append(block()))


def small_deque():
    recent = collections.deque(maxlen=40)
    repeat(lambda _: recent.append(block()), 30)


class Episode:
    def __init__(self):
        self.states, self.scorer = [block(), block()], {"episode": self}


def cycles():
    gc.set_threshold(10**6)
    repeat(lambda _: Episode())


def pinned_once():
    clips = [np.ones(1 << 21, np.float32)[:16] for _ in range(12)]  # whole
    repeat(lambda _: len(clips))


def split_in_use():
    data = np.ones(100 << 18, np.float32)
    train, test = data[: 80 << 18], data[80 << 18 :]
    del data
    repeat(lambda _: (train, test))


def deleted_in_vain():
    table = np.ones(100 << 18, np.float32)  # table
    inputs = {"x": table}
    del table
    repeat(lambda _: inputs)


def deleted_and_freed():
    pages = [(bytearray(40_000), bytearray(600)) for _ in range(2500)]
    survivors = [small for _, small in pages]
    repeat(lambda _: None, 10)
    del pages
    repeat(lambda _: survivors)


def preallocated():
    table = np.empty((400, 1 << 18), np.float32)
    repeat(lambda index: table[index].fill(1))


def fills_once():
    decoded = {}
    repeat(lambda index: index % 100 in decoded or decoded.update({index % 100: block()}), 500)


def grouped_exceptions():
    failures = collections.defaultdict(list)

    def step(index):
        try:
            check(index)
        except ValueError as error:
            failures[index % 4].append(error)

    repeat(step)


def own_and_then_in_a_librarys_object():
    own, inbox = [], queue.SimpleQueue()

    def step(index):
        own.append(block())
        if index >= 25:
            inbox.put(np.ones(1 << 18, np.float32))

    repeat(step)


def native_that_soon_ends():
    malloc = ctypes.CDLL(None).malloc
    repeat(lambda index: index < 6 and malloc(2 << 20), 12)


globals()[sys.argv[1]]()
