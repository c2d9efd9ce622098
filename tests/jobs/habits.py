"""Things that jobs do around their loops. Each prints what a careless profiler would change."""

import contextlib
import gc
import io
import os
import pdb
import signal
import sys
import tempfile
import threading
import time
import tracemalloc
from unittest import mock

HABITS = []


def habit(function):
    HABITS.append(function.__name__)
    return contextlib.contextmanager(function)


def is_the_jobs(frame):
    return frame.f_code.co_name == "train"


@contextlib.contextmanager
def meanwhile(look):
    """Prints every different answer that another thread gets."""
    answers, is_over = set(), []

    def keep_looking():
        while not (is_over and answers):
            answers.add(look())

    thread = threading.Thread(target=keep_looking)
    thread.start()
    try:
        yield
    finally:
        is_over.append(True)
        thread.join()
    print(look.__name__, sorted(answers))


def interpreter_state():
    return gc.isenabled(), sys.getswitchinterval(), sys.gettrace() is None


@habit
def slow_tracer(kept):
    lines = []

    def trace(frame, event, _):
        if is_the_jobs(frame) and event == "line":
            lines.append(frame.f_lineno)
            time.sleep(0.002)
        return trace if is_the_jobs(frame) else None

    train = sys._getframe(2)
    sys.settrace(trace)
    train.f_trace = trace
    yield
    sys.settrace(None)
    print("traced", len(lines), sum(lines))


@habit
def debugger(kept):
    class SlowTypist(io.StringIO):
        def readline(self):
            time.sleep(0.15)
            return super().readline()

    typed = SlowTypist("next\nnext\n!rate = 8.0\nnext\ncontinue\n")
    pdb.Pdb(stdin=typed, stdout=io.StringIO(), nosigint=True, readrc=False).set_trace(
        sys._getframe(2)
    )
    yield
    print("typed", typed.tell())


@habit
def counting_references(kept):
    kept.append(bytearray(1 << 20))

    def references():
        own = bytearray(64)
        time.sleep(0.0005)
        return sys.getrefcount(own), sys.getrefcount(kept[0]), interpreter_state()

    with meanwhile(references):
        yield


@habit
def forking(kept):
    def child():
        time.sleep(0.03)
        pid = os.fork()
        if not pid:
            is_usual = gc.isenabled() and sys.getswitchinterval() == 0.005
            os._exit(is_usual + 2 * len(signal.pthread_sigmask(signal.SIG_BLOCK, [])))
        return os.waitpid(pid, 0)[1]

    with meanwhile(child):
        yield


@habit
def alarms(kept):
    rung = []
    # Under eventlet, `threading.current_thread` takes a lock, which a handler must not do.
    signal.signal(signal.SIGALRM, lambda *_: rung.append(os.readlink("/proc/thread-self")))
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    print("alarms on the main thread", set(rung) == {f"{os.getpid()}/task/{os.getpid()}"})


@habit
def finalizers(kept):
    class Lease:
        def __del__(self):
            print("released on", threading.current_thread().name)

    place = len(kept)
    kept.append(Lease())
    yield
    kept[place] = None
    print("after the release")


@habit
def garbage(kept):
    cycle = []
    cycle.append(cycle)
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    before = [generation["collections"] for generation in gc.get_stats()]
    del cycle
    yield
    print("collected", [g["collections"] for g in gc.get_stats()] != before, gc.isenabled())
    gc.set_threshold(*thresholds)


@habit
def tracing_memory(kept):
    tracemalloc.start()
    yield
    print("tracemalloc", tracemalloc.is_tracing(), tracemalloc.get_traceback_limit())
    tracemalloc.stop()


@habit
def listing_threads(kept):
    yield
    print([t.name for t in threading.enumerate() if not t.name.startswith(("Thread-", "Dummy-"))])
    print("mask", signal.pthread_sigmask(signal.SIG_BLOCK, []))


@habit
def closing_descriptors(kept):
    """As a daemon does. Its own files then get the same numbers."""
    os.closerange(3, 64)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(12)]
        yield
        print("written to", sum(os.fstat(file.fileno()).st_size for file in files))


@habit
def frozen_clock(kept):
    calls = []

    def monotonic():
        calls.append(sys._getframe(1).f_code.co_filename)
        return real()

    real = time.monotonic
    with mock.patch("time.monotonic", monotonic), mock.patch("time.perf_counter", monotonic):
        yield
    print("asked by a stranger", any("tfleak>" in name for name in calls))
