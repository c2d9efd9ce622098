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
kept, longest, last = [], 0, time.perf_counter()
for step in range(300):
    kept.append(bytearray(1 << 18))
    time.sleep(0.01)
    if step % 100 == 99:
        helper(kept[:1])
    longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
print(longest, time.time())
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


def measure(text: str) -> tuple[float, float]:
    """Return the longest iteration, and the time from the loop's end until tfleak has ended."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "job.py").write_text(text)
        command = [sys.executable, "-m", "tfleak", "run", "--python", sys.executable, "job.py"]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=True)
        longest, loop_ended = map(float, done.stdout.split()[:2])
        return longest, time.time() - loop_ended


if __name__ == "__main__":
    print("| the other lines | the loop | longest iteration | from the loop's end to the report |")
    print("| --- " * 4 + "|")
    for name, filler in (("functions", FUNCTION), ("statements", STATEMENTS)):
        for place, is_in_function in (("at the top level", False), ("in a function", True)):
            longest, report = measure(job_text(filler, is_in_function))
            print(f"| {name} | {place} | {longest:.2f} s | {report:.1f} s |", flush=True)
