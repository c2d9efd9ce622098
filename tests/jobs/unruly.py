"""Forks, spawns, execs and leaves threads running, while other threads allocate and iterate."""

import multiprocessing
import os
import subprocess
import sys
import threading


def churn():
    while True:
        blocks = [bytearray(size) for size in range(1, 40_000, 997)]
        del blocks


def square(number):
    return len([bytearray(5000) for _ in range(number)]) ** 2


def main():
    import tensorflow as tf

    def read():
        for _ in tf.data.Dataset.range(10**9).map(lambda i: i + 1, 2).shuffle(50).take(300):
            pass

    for _ in range(2):
        threading.Thread(target=churn, daemon=True).start()
    reader = threading.Thread(target=read)
    reader.start()
    for _ in range(30):
        child = os.fork()
        if child == 0:
            os._exit(0 if square(200) == 40_000 else 1)
        assert os.waitpid(child, 0)[1] == 0
    reader.join()
    for method in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context(method).Pool(2) as pool:
            print(method, pool.map(square, range(4)))
    print(subprocess.check_output("echo shell | tr a-z A-Z", shell=True).decode().strip())
    sys.stdout.flush()
    if sys.argv[1:] == ["exec"]:
        os.execv(sys.executable, [sys.executable, "-c", "print('replaced')"])


if __name__ == "__main__":
    main()
