"""The parent only imports TensorFlow. A forked child does the work."""

import multiprocessing

import inputs


def train():
    for _ in inputs.mixed(16 * 100).take(300):
        pass


child = multiprocessing.get_context("fork").Process(target=train)
child.start()
child.join()
print(child.pid, child.exitcode)
