"""The CPU time that tfleak adds to a loop, as a ratio to plain Python. Linux only.

On a shared machine, one run's time can differ from the next by more than tfleak costs. Here a plain
run and a watched one share one core at the same time, so that whatever slows one slows the other.
The watched one is charged for the supervisor too.

Each script reads `time.perf_counter()` at its top level before and after its loop, and prints
`loop_seconds=S`. The other profilers come from `pip install '.[benchmarks]'`.
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PYTHON = sys.executable
TFLEAK = [PYTHON, "-m", "tfleak", "run", "--python", PYTHON]
TOOLS = {
    "tfleak": TFLEAK,
    "tfleak --no-ledger": [*TFLEAK, "--no-ledger"],
    "memray": [PYTHON, "-m", "memray", "run", "-q", "-o", "capture.bin"],
    "Scalene": [PYTHON, "-m", "scalene", "run", "-o", "profile.json"],
    "plain": [PYTHON],  # shows the method's own error
}
LONGEST_SECONDS = 900  # of a run, apart from --after

# This runs a script with a stopwatch that reads CPU time, and starts when the other run is ready
# too. For --after, it then repeats the script's timed part, and times the last repetition.
JOB = """
import ast, os, sys, time, tensorflow
script, own, other, after = os.environ["BENCHMARK"].split(":")
wall_clock = time.perf_counter

def stopwatch():
    if sys._getframe(1).f_code.co_filename != script:
        return wall_clock()
    with open(f"/proc/{os.getppid()}/stat") as file:  # its own time, and its ended children's
        ticks = sum(map(int, file.read().rpartition(")")[2].split()[11:15]))
    return time.process_time() + ticks / os.sysconf("SC_CLK_TCK")

def wait_for_other(occasion):
    open(own + occasion, "w").close()
    while not (os.path.exists(other + occasion) or os.path.exists(other + "-ended")):
        time.sleep(0.01)

with open(script) as file:
    statements = ast.parse(file.read()).body
first = next(at for at, node in enumerate(statements) if "perf_counter" in ast.dump(node))
parts = statements[:first], statements[first:]
setup, timed = (compile(ast.Module(part, []), script, "exec") for part in parts)
variables = {"__name__": "__main__", "__file__": script}
time.perf_counter = stopwatch
exec(setup, variables)
wait_for_other("-first")
began = wall_clock()
exec(timed, variables)
if float(after):
    while wall_clock() - began < float(after):
        exec(timed, variables)
    wait_for_other("-last")
    exec(timed, variables)
"""


def spread(values, form):
    """Return the median, with the lowest and the highest."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def loop_seconds(command, script, names, after, core):
    """Run the script in its folder, and return the CPU time of each repetition of its loop."""
    limits = ["timeout", str(LONGEST_SECONDS + after), "taskset", "-c", str(core)]
    settings = ":".join([str(script), *names, str(after)])
    done = subprocess.run(
        [*limits, *command, "job.py"],
        cwd=script.parent,
        env={**os.environ, "BENCHMARK": settings},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    (script.parent / f"{names[0]}-ended").touch()
    if done.returncode:
        sys.exit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stdout[-2000:]}")
    return [float(seconds) for seconds in re.findall(r"loop_seconds=([\d.]+)", done.stdout)]


def one_round(tool, script, after, core):
    """Return the ratios for the first repetition of the loop and for the last."""
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        Path(scratch, "job.py").write_text(JOB)
        copy = Path(shutil.copy(script, scratch))  # Scalene profiles only the job's own folder
        runs = [
            pool.submit(loop_seconds, TOOLS[tool], copy, ["watched", "plain"], after, core),
            pool.submit(loop_seconds, [PYTHON], copy, ["plain", "watched"], after, core),
        ]
        watched, plain = (run.result() for run in runs)
    return watched[0] / plain[0], watched[-1] / plain[-1]


def all_rounds(count, tool, script, after):
    """Return each round's ratios. Rounds run at the same time, one on each core."""
    cores = sorted(os.sched_getaffinity(0))
    rounds = []
    while len(rounds) < count:
        free = cores[: count - len(rounds)]
        with ThreadPoolExecutor(len(free)) as pool:
            rounds += pool.map(lambda core: one_round(tool, script, after, core), free)
    return rounds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rounds", nargs="?", type=int, default=6)
    parser.add_argument("scripts", nargs="*", type=lambda text: Path(text).resolve())
    parser.add_argument("--tool", action="append", choices=TOOLS, help="by default, tfleak")
    parser.add_argument(
        "--after",
        type=int,
        default=0,
        metavar="SECONDS",
        help="also time tfleak when the loop has been repeated for this long",
    )
    given = parser.parse_args()
    scripts = given.scripts or sorted(Path(__file__).resolve().parent.glob("workloads/*.py"))
    for script in scripts:
        for tool in given.tool or ["tfleak"]:
            after = given.after if tool == "tfleak" else 0
            first, last = zip(*all_rounds(given.rounds, tool, script, after), strict=True)
            print(f"{script.name}, {tool}: {spread(first, '.3f')}", flush=True)
            if after:
                print(f"{script.name}, {tool} after {after} s: {spread(last, '.3f')}", flush=True)


if __name__ == "__main__":
    main()
