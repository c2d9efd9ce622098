"""The loops that the agent finds in each Python's bytecode are those that LibCST finds."""

import functools
import json
import subprocess
from pathlib import Path

import libcst as cst
import pytest
from support import JOBS, slow

import tfleak
from tfleak.source import index
from tfleak.source.loops import counter_of, find_loop

VERSIONS = [f"3.{minor}" for minor in range(7, 15)]
SOME_MODULES = ["heapq", "netrc", "queue", "sched", "shlex", "socketserver"]
MORE_MODULES = [
    "_pyio", "argparse", "asyncio/base_events", "asyncio/streams", "cmd", "threading",
    "difflib", "ftplib", "http/client", "logging/handlers", "multiprocessing/pool", "random",
    "shutil", "sre_parse", "subprocess", "tarfile", "textwrap", "tokenize",
]  # fmt: skip
SCOPES = (cst.FunctionDef, cst.ClassDef)

AWKWARD = """\
def headers(a, b, x, n):
    for i in range(a if b and x else n): work()
    for i in range(a or b): work()
    for i in range(0, n, 32): work()
    for i in range(*a): work()
    for i in range(3)[::2]: work()
    for i in x if a else range(3): work()
    for i in Dataset.range(3).take(4): work()
    for i in itertools.count(): work()
    for i in trange(n, desc="a", leave=False): work()
    for i in tqdm.tqdm(range(len(x)), desc=f"{a} {b}"): work()
    for i in tqdm(range(0, n, 32)): work()
    for (i, j), k in tqdm(enumerate(zip(a, b, x)), total=len(x)): work()
    for i, j in enumerate([f(y) for y in x if y], start=1): work()
    for self.i in range(3): work()
    for i in (
        range(3)
    ):
        work()
    for first in x:
        work()
        break

def until_the_data_ends(epochs):
    for epoch in range(epochs):
        while True:
            try:
                work()
            except StopIteration:
                break
        evaluate()
    save()

def handlers(stop):
    try:
        while not stop():
            while more():
                try:
                    with tape():
                        work()
                except KeyError:
                    log()
                    continue
                except OSError:
                    break
    except KeyboardInterrupt:
        log()
    with a:
        with b:
            work()
    save()

def counters(n):
    step = bad = 0
    while step < n:
        loss = work()
        if loss > 1:
            bad += 1
        if loss > 2:
            continue
        step += 1
    while True:
        loss = work()
        if loss > 1:
            bad += 1

async def no_loops(source):
    async for message in source:
        await work()
    squares = [y * z for y in source for z in y]
    return all(y for y in squares)
"""


@functools.cache
def source_file(path):
    return index.SourceFile(path, Path(path).read_text())


@functools.cache
def loops_by_line(path):
    """Map each line that is in a loop to its loops, and each line of a way out of one to these."""
    file, around, leaving = source_file(path), {}, {}

    def lines(first, last):
        return range(file.first_line(first), file.last_line(last) + 1)

    for statement in file.statements_matching(r"(?m)^\s*(for|while) "):
        for node in index.walk(statement):
            if isinstance(node, SCOPES):
                around.update({line: [] for line in lines(node.body, node)})
            elif isinstance(node, cst.While | cst.For) and not getattr(node, "asynchronous", None):
                for line in lines(node, node.body):
                    around.setdefault(line, []).append(node)
            elif isinstance(node, cst.BaseSuite) and always_leaves(node):
                for line in lines(file.parent(node), node):
                    leaving[line] = True
    return around, leaving


def always_leaves(suite):
    return isinstance(index.flatten(suite)[-1], cst.Break | cst.Return | cst.Raise)


def disagreements(python, paths):
    """Return the lines on which bytecode and source disagree, and how many lines are in loops."""
    script = Path(__file__).with_name("loops_in_bytecode.py")
    environment = {"PYTHONPATH": str(Path(tfleak.__file__).parents[1])}
    printed = subprocess.check_output([python, "-W", "ignore", script, *paths], env=environment)
    wrong, compared = [], 0
    for path, by_line in json.loads(printed).items():
        around, leaving = loops_by_line(path)
        for line, places in by_line.items():
            expected = around.get(int(line), [])
            compared += bool(expected)
            may_have_left = int(line) in leaving
            if not any(agrees(path, found, expected, may_have_left) for found in places):
                wrong.append((Path(path).name, int(line), places[0]))
    return wrong, compared


def agrees(path, found, expected, may_have_left):
    # Code from which a loop cannot repeat looks like the code after it.
    if len(found) > len(expected) or (len(found) < len(expected) and not may_have_left):
        return False
    for (first, last, is_while, variable, counts), node in zip(found, expected, strict=False):
        if find_loop(source_file(path), first, last, is_while) is not node:
            return False
        # In a `while`, the agent also uses a variable that is assigned under `with` or `try`.
        name, is_counter = counter_of(node)
        if (is_counter or not is_while) and (variable, counts) != (name, is_counter):
            return False
    return True


def standard_modules(bare_python, names):
    """Return files of Python 3.7's library, which every later version can compile too."""
    folder = Path(bare_python("3.7")).resolve().parents[1] / "lib" / "python3.7"
    return [str(folder / f"{name}.py") for name in names]


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    path = tmp_path_factory.mktemp("loops") / "awkward.py"
    path.write_text(AWKWARD)
    return str(path)


@pytest.mark.parametrize(
    ("version", "modules", "tolerance"),
    [
        *((version, SOME_MODULES, 0) for version in VERSIONS),
        # The compiler copies a function's last `return` to each `break`, which is inside the loop.
        *(slow(version, MORE_MODULES, 0.01) for version in VERSIONS),
    ],
)
def test_bytecode_and_source_have_the_same_loops(bare_python, awkward, version, modules, tolerance):
    paths = [awkward, str(JOBS / "loops.py"), *standard_modules(bare_python, modules)]
    wrong, compared = disagreements(bare_python(version), paths)
    assert len(wrong) <= tolerance * compared, wrong
    assert compared > 400
