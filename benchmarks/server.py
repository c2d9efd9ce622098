"""What a gunicorn server pays: the CPU time of a request, and the longest pause. Linux only.

A plain server and a watched one share one core, as in cpu_time.py, and get the same requests in
turn over the loopback address. Each is charged for all its processes, so the watched one pays for
the supervisor too. The application is server_app.py.

`cost` compares healthy servers. `pauses` makes them leak, in each of the ways that need a further
step of a survey. A pause is measured in CPU time too, so that a busy machine does not add to it.
"""

import argparse
import contextlib
import os
import socket
import subprocess
import tempfile
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import psutil
from cpu_time import PYTHON, TFLEAK, spread

WARM_UP_REQUESTS = 200
TIMED_REQUESTS = {"predict": 2000, "echo": 10_000}
LEAKS = ("none", "list", "library", "native")
LEAKING_REQUESTS = 400


class Server(NamedTuple):
    process: psutil.Process
    port: int

    def get(self, path):
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, timeout=300)) as client:
            client.request("GET", f"/{path}")
            response = client.getresponse()
            if response.status != 200:
                raise RuntimeError(f"/{path} answered with {response.status}")
            return response.read()

    def cpu_seconds(self):
        processes = [self.process, *self.process.children(recursive=True)]
        return sum(sum(process.cpu_times()[:4]) for process in processes)


@contextlib.contextmanager
def serving(prefix, leak=None):
    """Start gunicorn with one worker, on the last core that this process may use."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).resolve().parent)}
    application = f"server_app:create({leak!r})"
    with (
        tempfile.TemporaryDirectory() as scratch,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        core = ["taskset", "-c", str(max(os.sched_getaffinity(0)))]
        options = ["--bind", f"fd://{listener.fileno()}", "--timeout", "300", application]
        with psutil.Popen(
            [*core, *prefix, PYTHON, "-m", "gunicorn", *options],
            cwd=scratch,
            env=environment,
            pass_fds=[listener.fileno()],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as process:
            try:
                yield Server(process, listener.getsockname()[1])
            finally:
                process.terminate()


def cpu_for(servers, path, requests):
    """Return the CPU time that each server takes for this many requests."""
    before = [server.cpu_seconds() for server in servers]
    for _ in range(requests):
        for server in servers:
            server.get(path)
    return [server.cpu_seconds() - start for server, start in zip(servers, before, strict=True)]


def cost(rounds):
    ratios = {path: [] for path in TIMED_REQUESTS}
    alone = {path: [] for path in TIMED_REQUESTS}
    for _ in range(rounds):
        with serving([]) as plain, serving([*TFLEAK, "--"]) as watched:
            for path, requests in TIMED_REQUESTS.items():
                cpu_for([plain, watched], path, WARM_UP_REQUESTS)
                plain_seconds, watched_seconds = cpu_for([plain, watched], path, requests)
                ratios[path].append(watched_seconds / plain_seconds)
                alone[path].append(1000 * plain_seconds / requests)
    for path in TIMED_REQUESTS:
        print(f"/{path}: {spread(ratios[path], '.3f')}, of {spread(alone[path], '.2f')} ms")


def longest_pause(prefix, leak):
    with serving(prefix, leak) as server:
        server.get("predict")
        server.get("longest_pause")  # that of the first request, which loads TensorFlow's kernels
        for _ in range(LEAKING_REQUESTS):
            server.get("predict")
        return 1000 * float(server.get("longest_pause"))


def pauses(rounds, leaks):
    print(f"plain: {longest_pause([], 'list'):.0f} ms", flush=True)
    for leak in leaks:
        longest = [longest_pause([*TFLEAK, "--"], leak) for _ in range(rounds)]
        print(f"watched, leak in {leak}: {spread(longest, '.0f')} ms", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["cost", "pauses"])
    parser.add_argument("rounds", nargs="?", type=int, default=3)
    parser.add_argument("--leak", action="append", choices=LEAKS)
    given = parser.parse_args()
    if given.measure == "cost":
        cost(given.rounds)
    else:
        pauses(given.rounds, given.leak or LEAKS)


if __name__ == "__main__":
    main()
