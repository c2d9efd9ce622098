"""Python objects that own native memory: `native_owners.py FAULT`. None needs TensorFlow."""

import ctypes
import io
import mmap
import sqlite3
import sys
import time
import zlib
from collections import deque

MIB = 1 << 20
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


def work():
    time.sleep(0.02)


def plot(values):
    import matplotlib.pyplot as plt

    figure = plt.figure(figsize=(12, 9))
    figure.add_subplot().plot(values)
    figure.savefig(io.BytesIO(), format="raw")
    return figure


def open_figures():
    for step in range(30):
        work()
        plot([0, step])


class Album:
    def __init__(self):
        self.pages = {}

    def add(self, number):
        from PIL import Image

        photo = Image.new("RGB", (512, 512), "red")
        preview = photo.resize((400, 400))
        self.pages[number] = (photo, preview)


def images():
    album = Album()
    for step in range(90):
        work()
        album.add(step)


def recent_images():
    from PIL import Image

    recent = deque(maxlen=200)
    for _step in range(120):
        work()
        recent.append(Image.new("RGB", (512, 512), "red"))


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table blobs (data)")
    for _step in range(70):
        work()
        connection.execute("insert into blobs values (randomblob(1000000))")  # insert


def compressors():
    streams = []
    for _step in range(70):
        work()
        streams += [zlib.compressobj() for _ in range(4)]  # compress


def reused_message():
    """Parse into one protobuf message, whose arena frees nothing while the message exists."""
    from google.protobuf.wrappers_pb2 import BytesValue

    record = BytesValue(value=bytes(MIB // 16)).SerializeToString()
    message = BytesValue()
    for _step in range(70):
        work()
        for _ in range(16):
            message.ParseFromString(record)  # parse


def wild_pointers():
    """Lose memory, beside pointers to pages that are unreadable or gone."""
    pages = mmap.mmap(-1, 4 * mmap.PAGESIZE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    libc.mprotect(ctypes.c_void_p(start), 4 * mmap.PAGESIZE, 0)
    pointers = [ctypes.c_void_p(address) for address in (start, start + 4096, 1 << 16, 1 << 46)]
    for _step in range(70):
        work()
        ctypes.memset(libc.malloc(MIB), 1, MIB)  # lost
    return pointers


def two_lists():
    """One line allocates for a list that each epoch starts afresh, and for one that only grows."""
    failures = []
    for _epoch in range(6):
        checked = []
        for step in range(60):
            work()
            destination = checked if step % 5 else failures
            destination.append(bytes([step]) * MIB)


def lambdas():
    callbacks = []
    for step in range(70):
        work()
        block = bytes([step]) * MIB
        callbacks.append(lambda block=block: len(block))


globals()[sys.argv[1]]()
