"""The progress line, as a terminal emulator shows it."""

import contextlib
import fcntl
import os
import struct
import subprocess
import termios

import pyte
from support import ENVIRONMENT, TFLEAK, script

ROWS, COLUMNS = 12, 100
# Scrolls, and redraws a bar as Keras does, until the test has seen the progress line enough.
JOB = r"""
import itertools, os, sys, time, tfleak
for epoch in itertools.count():
    for done in range(1, 11):
        tfleak.step()
        sys.stdout.write("\b" * 40 + f"\r\x1b[1m{epoch}\x1b[0m [{'=' * done:10}]")
        sys.stdout.flush()
        time.sleep(0.005)
    print(" done")
    if epoch >= 20 and os.path.exists("enough"):  # more epochs than the terminal has rows
        break
"""


def test_progress_stays_on_the_bottom_row_and_leaves_the_jobs_output_whole(tmp_path):
    screen = pyte.HistoryScreen(COLUMNS, ROWS, history=100_000)
    stream = pyte.ByteStream(screen)
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", ROWS, COLUMNS, 0, 0))
    process = subprocess.Popen(
        [*TFLEAK, "run", "--max-seconds", "120", script(tmp_path, JOB)],
        cwd=tmp_path,
        env={**ENVIRONMENT, "TERM": "xterm", "COLUMNS": str(COLUMNS)},
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    os.close(theirs)
    seen = set()
    with contextlib.suppress(OSError):  # how Linux says that the other end has closed
        while data := os.read(ours, 4096):
            stream.feed(data)
            if screen.display[-1].startswith("tfleak  step"):
                seen.add(screen.display[-1])
            if len(seen) >= 4:
                (tmp_path / "enough").touch()
    os.close(ours)
    assert process.wait() == 0

    scrolled = ["".join(line[x].data for x in range(COLUMNS)) for line in screen.history.top]
    lines = [line.rstrip() for line in scrolled + screen.display]
    bars = [line for line in lines if "[" in line]
    assert len(seen) >= 4 and len(bars) > ROWS
    assert lines[: len(bars)] == [f"{epoch} [==========] done" for epoch in range(len(bars))]
    assert not [line for line in lines if "tfleak  step" in line]
    assert screen.margins in (None, (0, ROWS - 1))
