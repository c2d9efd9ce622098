"""What a leaking job pays in all: python benchmarks/whole_run.py [ROUNDS] [SCRIPT...]

It prints the CPU time of all processes, from start-up to the report, as a ratio to plain Python's.
The two runs share one core at the same time, as in cpu_time.py. Linux only.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cpu_time import PYTHON, TFLEAK, spread

COMMANDS = ([PYTHON], [*TFLEAK, "--fail-on", "leak"])
EXIT_CODES = (0, 10)  # the leak must have been found


def cpu_seconds(which, script, core):
    """Return the CPU time of a command and all its processes, from start-up to the report."""
    command = ["taskset", "-c", str(core), *COMMANDS[which], script]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, cwd=scratch, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        if process.returncode != EXIT_CODES[which]:
            sys.exit(f"{command} exited with {process.returncode}:\n{output.read()[-2000:]}")
    return usage.ru_utime + usage.ru_stime


def one_round(script, core):
    """Return the CPU time of the plain run and of the watched one."""
    with ThreadPoolExecutor(2) as pool:
        return tuple(pool.map(lambda which: cpu_seconds(which, script, core), (0, 1)))


def main(count=4, *names):
    own = sorted(Path(__file__).resolve().parent.glob("whole_jobs/*.py"))
    cores = sorted(os.sched_getaffinity(0))
    for script in [Path(name).resolve() for name in names] or own:
        rounds = []
        while len(rounds) < int(count):
            free = cores[: int(count) - len(rounds)]
            with ThreadPoolExecutor(len(free)) as pool:
                rounds += pool.map(one_round, [script] * len(free), free)
        alone = spread([plain for plain, _ in rounds], ".0f")
        ratio = spread([watched / plain for plain, watched in rounds], ".3f")
        print(f"{script.name}: {ratio}, of {alone} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
