"""How much slower a job's loop runs under tfleak: interleaved rounds, as ratios to plain Python.

python benchmarks/overhead.py [ROUNDS]
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WORKLOADS = Path(__file__).with_name("workloads.py")
TFLEAK = [sys.executable, "-m", "tfleak", "run", "--python", sys.executable]
COMMANDS = {"plain": [sys.executable], "tfleak": TFLEAK, "--no-ledger": [*TFLEAK, "--no-ledger"]}


def loop_seconds(command):
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(
            [*command, WORKLOADS.resolve()], cwd=scratch, capture_output=True, text=True, check=True
        )
    return {name: float(seconds) for name, seconds in map(str.split, done.stdout.splitlines())}


def main(rounds=7):
    times = [{name: loop_seconds(c) for name, c in COMMANDS.items()} for _ in range(int(rounds))]
    print(f"{rounds} rounds on {os.cpu_count()} cores: median ratio (lowest to highest)\n")
    print("| workload | tfleak | --no-ledger |\n| --- | --- | --- |")
    for workload in times[0]["plain"]:
        cells = [workload]
        for name in list(COMMANDS)[1:]:
            ratios = [round_[name][workload] / round_["plain"][workload] for round_ in times]
            cells.append(
                f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            )
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
