"""What a leaking job pays in all: python benchmarks/whole_run.py [ROUNDS] [SCRIPT...]

For wall time, the runs take turns. CPU time is that of every process, with a plain run and a
watched one sharing one core as in cpu_time.py. Linux only.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cpu_time import PYTHON, TFLEAK, spread

COMMANDS = ([PYTHON], [*TFLEAK, "--fail-on", "leak"])
EXIT_CODES = (0, 10)  # the leak must have been found


def seconds(which, script, prefix=()):
    """Of the wall clock and of the CPU."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        start, command = time.perf_counter(), [*prefix, *COMMANDS[which], script]
        process = subprocess.Popen(command, cwd=scratch, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        wall, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        output.seek(0)
        if process.returncode != EXIT_CODES[which]:
            sys.exit(f"{command} exited with {process.returncode}:\n{output.read()[-2000:]}")
    return wall, usage.ru_utime + usage.ru_stime


def wall_times(script, number):
    order = (0, 1) if number % 2 else (1, 0)
    taken = {which: seconds(which, script)[0] for which in order}
    return taken[0], taken[1]


def cpu_ratio(script, core):
    with ThreadPoolExecutor(2) as pool:
        plain, watched = pool.map(
            lambda which: seconds(which, script, ["taskset", "-c", str(core)])[1], (0, 1)
        )
    return watched / plain


def main(rounds=5, *names):
    own = sorted(Path(__file__).resolve().parent.glob("whole_jobs/*.py"))
    cores = sorted(os.sched_getaffinity(0))[:4]
    print("| job | seconds alone | wall time | CPU time |\n| --- | --- | --- | --- |")
    for script in [Path(name).resolve() for name in names] or own:
        walls = [wall_times(script, number) for number in range(int(rounds))]
        with ThreadPoolExecutor(len(cores)) as pool:
            cpu = list(pool.map(cpu_ratio, [script] * len(cores), cores))
        alone = spread([plain for plain, _ in walls], ".0f")
        wall = spread([watched / plain for plain, watched in walls], ".2f")
        print(f"| {script.stem} | {alone} | {wall} | {spread(cpu, '.2f')} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
