"""What a gunicorn server pays: the CPU time of a request, and the longest pause. Linux only.

A plain server and a watched one share one core, as in cpu_time.py, and get the same requests in
turn over the loopback address. Each is charged for all its processes, so the watched one pays for
the supervisor too. The application is server_app.py.

`cost` compares healthy servers. `pauses` makes them leak, in each of the ways that need a further
step of a survey. A pause is measured in CPU time too, so that a busy machine does not add to it.
A hypervisor can, by up to 100 ms in some rounds, so go by the lowest round.
"""

import argparse
import contextlib
import os
import socket
import sys
import tempfile
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import psutil
from cpu_time import PYTHON, spread

WATCHED = [PYTHON, "-m", "tfleak", "run", "--"]
LONGEST_WAIT = 120  # seconds
WARM_UP_REQUESTS = 200
TIMED_REQUESTS = {"predict": 2000, "echo": 10_000}
LEAKS = ("none", "list", "library", "native")
LEAKING_REQUESTS = 400


class Server(NamedTuple):
    process: psutil.Process
    port: int

    def get(self, path):
        client = HTTPConnection("127.0.0.1", self.port, timeout=LONGEST_WAIT)
        with contextlib.closing(client):
            client.request("GET", f"/{path}")
            response = client.getresponse()
            if response.status != 200:
                raise OSError(f"/{path} answered with {response.status}")
            return response.read()

    def cpu_seconds(self):
        processes = [self.process, *self.process.children(recursive=True)]
        return sum(sum(process.cpu_times()[:4]) for process in processes)


@contextlib.contextmanager
def serving(prefix, leak=None):
    """Start gunicorn with one worker, on the last core that this process may use."""
    core = ["taskset", "-c", str(max(os.sched_getaffinity(0)))]
    gunicorn = [PYTHON, "-m", "gunicorn", "--timeout", str(LONGEST_WAIT)]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            arguments = ["--bind", f"fd://{listener.fileno()}", f"server_app:create({leak!r})"]
            process = psutil.Popen(
                [*core, *prefix, *gunicorn, *arguments],
                cwd=scratch,
                env={**os.environ, "PYTHONPATH": str(Path(__file__).resolve().parent)},
                pass_fds=[listener.fileno()],
                stdout=output,
                stderr=output,
            )
        try:
            yield Server(process, port)
        except OSError:
            output.seek(0)
            sys.exit(f"The server did not answer:\n{output.read()[-2000:]}")
        finally:
            process.terminate()
            process.wait()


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
        with serving([]) as plain, serving(WATCHED) as watched:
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
    plain = [longest_pause([], "list") for _ in range(rounds)]
    print(f"plain: {spread(plain, '.0f')} ms", flush=True)
    for leak in leaks:
        longest = [longest_pause(WATCHED, leak) for _ in range(rounds)]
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
