"""Runs a command beside a simulated GPU."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # this folder is run as a script

from simulated_gpu import CARD_MIB, environment


def main():
    parser = argparse.ArgumentParser("python tests/simulated_gpu", description=__doc__)
    parser.add_argument("--cards", type=int, default=1, choices=range(1, 9), metavar="N")
    parser.add_argument("--mib", type=int, default=CARD_MIB, metavar="N", help="of each card")
    parser.add_argument("--python", default=sys.executable, metavar="PATH", help="the job's")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    given = parser.parse_args()
    if not given.command:
        parser.error("give a command")
    try:
        added = environment(given.python, cards=given.cards, mib=given.mib)
        job = subprocess.Popen(given.command, env={**os.environ, **added})
    except (LookupError, OSError) as error:
        parser.error(str(error))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the job too
    signal.signal(signal.SIGTERM, lambda *_: job.terminate())
    code = job.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main())
