"""Assembles the full text of a script from a draft: docstring, imports, helpers and main code."""

import re
import textwrap
from collections.abc import Iterable

from tfleak.experiments.repro.draft import Draft, Original
from tfleak.report.words import size

_REPORTS = 12
_MODULES = ("gc", "itertools", "os", "tempfile", "time")
# A helper function is included only if the script calls it.
_HELPERS = {
    "report": """
def report(label):
    with open("/proc/self/statm") as statm:
        resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    print("%s: RSS %d MiB" % (label, resident >> 20), flush=True)
""",
    "fresh": '''
def fresh(shape, dtype=tf.float32):
    """A new tensor on every call. A constant would be shared by all elements."""
    return tf.fill(shape, tf.cast(tf.random.uniform([], 1, 2), dtype))
''',
    "text": '''
def text(shape, length):
    """New strings on every call."""
    digit = tf.strings.as_string(tf.random.uniform([], 0, 10, tf.int32))
    return tf.fill(shape, tf.strings.join(["x" * (length - 1), digit]))
''',
    "record_file": """
def record_file(name, records, length):
    path = os.path.join(folder.name, name)
    with tf.io.TFRecordWriter(path) as writer:
        for _ in range(records):
            writer.write(b"x" * length)
    return path
""",
    "text_file": """
def text_file(name, lines, length):
    path = os.path.join(folder.name, name)
    with open(path, "w") as file:
        file.writelines("x" * length + "\\n" for _ in range(lines))
    return path
""",
}


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def loop(variable: str, count: int, body: Iterable[str]) -> list[str]:
    """Return a loop over `body` that prints the script's memory from time to time."""
    return [
        f"for {variable} in range({count}):",
        *indented([*body, *report_lines(variable, count)]),
    ]


def report_lines(variable: str, count: int) -> list[str]:
    """Return the lines that print memory about a dozen times in a loop of `count` iterations."""
    call = f'report("{variable} %d" % {variable})'
    every = count // _REPORTS
    if every <= 1:
        return [call]
    return [f"if {variable} % {every} == 0:", f"    {call}"]


def write(draft: Draft, original: Original, resized: str | None) -> str:
    body = "\n".join(draft.body)
    helpers = [text.strip() for name, text in _HELPERS.items() if re.search(rf"\b{name}\(", body)]
    start = ['report("start")']
    if "folder.name" in "".join([body, *helpers]):
        start.insert(0, "folder = tempfile.TemporaryDirectory()")
    code = "\n\n\n".join([*helpers, "\n".join([*start, "", body])])
    code = re.sub(r"\n{4,}", "\n\n\n", code)
    docstring = _docstring(draft, original, resized)
    return f"{docstring}\n\n{_imports(code, draft, original)}\n\n\n{code}\n"


def _docstring(draft: Draft, original: Original, resized: str | None) -> str:
    version = " on TensorFlow {}.{}".format(*original.version) if original.version else ""
    verb = "grew by" if original.finding.verdict == "leak" else "held"
    origin = (
        f"Written by `tfleak repro` from the recording of a job that {verb} "
        f"{size(original.held)} this way{version}. The data is synthetic. It prints its resident "
        "memory (RSS, on Linux) as it runs."
    )
    if resized:
        origin += f" {resized}"
    return f'"""{textwrap.fill(draft.title, 88)}\n\n{textwrap.fill(origin, 88)}\n"""'


def _imports(code: str, draft: Draft, original: Original) -> str:
    lines = [f"import {name}" for name in _MODULES if re.search(rf"\b{name}\.\w", code)]
    for name, value in draft.environment.items():
        lines += ["", f'os.environ["{name}"] = "{value}"']
    lines.append("")
    if "np." in code:
        lines.append("import numpy as np")
    if draft.graph_mode:
        lines += ["import tensorflow.compat.v1 as tf", "", "tf.disable_eager_execution()"]
    elif original.is_before(2, 0):
        lines += ["import tensorflow as tf", "", "tf.compat.v1.enable_eager_execution()"]
    else:
        lines.append("import tensorflow as tf")
    return "\n".join(lines)
