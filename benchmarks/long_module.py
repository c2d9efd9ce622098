"""How long a loop in a module of 30,000 lines is paused: python benchmarks/long_module.py

The job leaks and times its own iterations. Its other lines are functions, half of them before the
loop and half after, or else statements at the top level.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

LINES = 30_000
FUNCTION = """\
def helper_{n}(rows, limit={n}):
    total = 0
    for position, row in enumerate(rows):
        if position > limit:
            break
        total += len(str(row).split("_{n}"))
    while total > limit:
        total -= max(limit, 1)
    return {{"total_{n}": total}}

"""
STATEMENTS = """\
setting_{n} = dict(size={n}, name="layer_{n}")
if setting_{n}["size"] < 0:
    for key in setting_{n}:
        print(key)
"""
LOOP = """\
kept, times = [], [(time.perf_counter(), time.process_time())]
for step in range(300):
    kept.append(bytearray(1 << 18))
    time.sleep(0.01)
    if step % 100 == 99:
        helper(kept[:1])
    times.append((time.perf_counter(), time.process_time()))
for clock in zip(*times):
    print(max(later - earlier for earlier, later in zip(clock, clock[1:])))
print(time.time())
"""


def job_text(filler: str, is_in_function: bool) -> str:
    count = LINES // filler.count("\n")
    pieces = [filler.format(n=n) for n in range(count)]
    loop, call = LOOP, ""
    if is_in_function:
        loop = "def main():\n" + "".join("    " + line for line in LOOP.splitlines(True))
        call = "main()\n"
    start = "import time\ndef helper(rows):\n    return len(rows)\n"
    return "".join([start, *pieces[: count // 2], loop, *pieces[count // 2 :], call])


def measure(text: str) -> list[float]:
    """Return the longest iteration in wall and CPU time, and the wait for the report after it."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "job.py").write_text(text)
        command = [sys.executable, "-m", "tfleak", "run", "--python", sys.executable, "job.py"]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=True)
        wall, cpu, loop_ended = map(float, done.stdout.split()[:3])
        return [wall, cpu, time.time() - loop_ended]


if __name__ == "__main__":
    print("| the other lines | the loop | longest iteration | most CPU in one | report |")
    print("| --- " * 5 + "|")
    for name, filler in (("functions", FUNCTION), ("statements", STATEMENTS)):
        for place, is_in_function in (("at the top level", False), ("in a function", True)):
            wall, cpu, report = measure(job_text(filler, is_in_function))
            print(f"| {name} | {place} | {wall:.2f} s | {cpu:.2f} s | {report:.1f} s |", flush=True)
