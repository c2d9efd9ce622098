"""Leaks in child processes. The argument names the kind. It needs no TensorFlow."""

import collections
import multiprocessing
import subprocess
import sys
import time

import tfleak

KEPT = []


def load(size):
    KEPT.append(b"x" * size)  # kept
    time.sleep(0.02)


def pool(method, workers=2, size=2 << 20, steps=50):
    with multiprocessing.get_context(method).Pool(workers) as loaders:
        for _ in range(steps):
            tfleak.step()
            loaders.map(load, [size] * workers, 1)


def bounded():
    global KEPT
    KEPT = collections.deque(maxlen=60)
    pool("fork", workers=3, size=400 << 10)


def replaced_every_epoch():
    for _ in range(6):
        pool("fork", size=3 << 20, steps=25)


def program():
    command = [sys.executable, __file__, "serve"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as child:
        for _ in range(60):
            tfleak.step()
            child.stdin.write(b"\n")
            child.stdout.readline()


def serve():
    for _ in sys.stdin:
        load(2 << 20)
        print(flush=True)


def piling_up():
    children = []
    for _ in range(16):
        tfleak.step()
        command = [sys.executable, "-c", "input()"]
        children.append(subprocess.Popen(command, stdin=subprocess.PIPE))  # started
        time.sleep(0.4)
    for child in children:
        child.communicate(b"\n")


if __name__ == "__main__":
    pool(sys.argv[1]) if sys.argv[1] in ("fork", "spawn") else globals()[sys.argv[1]]()
