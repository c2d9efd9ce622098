"""Jobs that import neither TensorFlow nor tfleak. The argument names one."""

import collections
import ctypes
import mmap
import os
import sys
import tempfile
import time

import numpy as np

MIB = 1 << 20
PAGE = b"x" * MIB


def views():
    corners = []
    for _ in range(80):
        corners.append(np.ones((512, 512))[:4, :4])  # views
        time.sleep(0.02)


def stacked():
    tiles = []
    for _ in range(100):
        tiles.append(np.ones(MIB, np.uint8))
        time.sleep(0.02)
    print(np.stack(tiles).mean())


def million_dicts():
    rows = []
    for batch in range(100):
        for number in range(10_000):
            name = f"row {batch} of the table, number {number}"
            weights = [number / 7, number / 9]

            # The three lines are apart, so that only their keeper joins them.

            rows.append({"name": name, "weights": weights})  # dicts


def mappings():
    frames = []
    for _ in range(100):
        frames.append(mmap.mmap(-1, 4 * MIB))  # mapped
        frames[-1].write(PAGE)
        time.sleep(0.02)


def remapped():
    log = mmap.mmap(-1, MIB, flags=mmap.MAP_PRIVATE)
    for step in range(100):
        log.resize((step + 1) * MIB)  # resized
        log.write(PAGE)
        time.sleep(0.02)


def mapped_ring():
    ring = mmap.mmap(-1, 400 * MIB)
    for _ in range(100):
        ring.write(PAGE)
        time.sleep(0.02)


def mapped_file():
    with tempfile.TemporaryFile(dir=os.path.dirname(os.path.abspath(__file__))) as file:
        file.truncate(150 * MIB)
        table = mmap.mmap(file.fileno(), 0)
        for _ in range(150):
            table.write(PAGE)
            time.sleep(0.01)


def segments(close):
    from multiprocessing import shared_memory

    made = []
    for _ in range(50):
        made.append(shared_memory.SharedMemory(create=True, size=MIB))  # segment
        made[-1].buf[:] = PAGE
        if close:
            made[-1].close()
        time.sleep(0.04)
    for segment in made:
        segment.unlink()


def open_segments():
    segments(close=False)


def closed_segments():
    segments(close=True)


def arrow_tables():
    import pyarrow as pa
    import pyarrow.compute as pc

    column = pc.add(pa.array(np.arange(MIB // 4)), 1)
    doubled = []
    for step in range(100):
        doubled.append(pc.multiply(column, step))  # arrow
        time.sleep(0.02)


def arrow_pool():
    import pyarrow as pa

    for _ in range(100):
        buffer = pa.allocate_buffer(2 * MIB)
        ctypes.memset(buffer.address, 1, buffer.size)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(buffer))
        time.sleep(0.02)


def opened_reservation():
    """Reserves 200 GiB of addresses, as an allocator does, and opens them a piece at a time."""
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    start = libc.mmap(None, ctypes.c_size_t(200 << 30), 0, private, -1, ctypes.c_long(0))
    for step in range(100):
        piece = ctypes.c_void_p(start + step * 2 * MIB)
        libc.mprotect(piece, ctypes.c_size_t(2 * MIB), mmap.PROT_READ | mmap.PROT_WRITE)
        ctypes.memset(piece, 1, 2 * MIB)
        time.sleep(0.02)


def freed_at_the_end():
    libc, addresses = ctypes.CDLL(None), np.zeros(100, np.uint64)
    libc.malloc.restype = ctypes.c_void_p
    for index in range(100):
        addresses[index] = ctypes.memset(libc.malloc(MIB), 1, MIB)
        time.sleep(0.02)
    collections.deque(map(libc.free, map(ctypes.c_void_p, addresses.tolist())))


def larger_than_memory():
    rows = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE * 6 // 10 // MIB
    states, next_states = np.empty((rows, MIB), np.uint8), np.empty((rows, MIB), np.uint8)
    for index in range(100):
        states[index] = next_states[index] = 1
        time.sleep(0.02)


def thousands_of_paths():
    lines, variables = "kept.append(bytearray(1 << 14))\n" * 7000, {"kept": []}
    exec(compile(lines, __file__ + ".generated", "exec"), variables)
    flat()


def past_every_hook():
    libc = ctypes.CDLL(None)
    libc.syscall.restype = ctypes.c_void_p
    arguments = [ctypes.c_long(value) for value in (9, 0, MIB, 3, 0x22, -1, 0)]  # mmap, on x86-64
    for _ in range(100):
        ctypes.memset(libc.syscall(*arguments), 1, MIB)
        time.sleep(0.03)


def larger_each_time():
    for side in range(10, 50, 2):
        tiles = np.ones((side, side, 1 << 16), np.uint8)
        time.sleep(0.1)
    print(tiles.shape)


def descend():
    steps = [np.ones(MIB, np.uint8)]
    for _ in range(60):
        steps.append(steps[-1] + 1)  # every step
        time.sleep(0.03)
    return steps


def returned_unread():
    steps = descend()
    for _ in range(100):
        steps[-1].sum()
        time.sleep(0.02)


def slowly():
    kept = []
    for _ in range(150):
        kept.append(b"x" * MIB)
        time.sleep(0.1)


def flat():
    total = 0.0
    for _ in range(100):
        total += np.ones(MIB).sum()
        time.sleep(0.02)


globals()[sys.argv[1]]()
