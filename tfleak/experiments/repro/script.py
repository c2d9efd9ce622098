"""Defines what a recipe is given and what it returns, and turns its draft into a whole script.

A recipe is a function that writes the main code for one kind of finding. They are in `recipes.py`
and `pipelines.py`.
"""

import re
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from tfleak.analysis import Evidence, Process, RepeatedCall, StageUsage
from tfleak.experiments.repro.signature import Signature, signature_of
from tfleak.recording.events.kinds import ActivityKind
from tfleak.report import Finding
from tfleak.report.words import size

_VERSION = re.compile(r"([0-9]{1,2})\.([0-9]{1,3})")

_FULL_SHARE = 0.9  # of its ceiling. A stage that holds this much has no growth left to show.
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


class CannotRebuild(Exception):
    """Raised when no script can be written. The message is a reason that follows "because"."""


@dataclass
class Draft:
    """The main code of a script, without its docstring, imports and helper functions."""

    title: str
    body: list[str]
    # The bytes that a pipeline should hold. None for other causes, whose size is not controlled.
    expected_bytes: int | None = None
    graph_mode: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class RecordedFinding:
    """The finding to reproduce, and the recorded process in which it was found."""

    finding: Finding
    evidence: Evidence
    budget: int  # the most bytes that the script's finding may hold

    @property
    def process(self) -> Process:
        return self.evidence.process

    @property
    def stages(self) -> Mapping[int, StageUsage]:
        return self.evidence.stages

    @property
    def held(self) -> int:
        return max(int(self.finding.held_bytes or 0), 1)

    @property
    def version(self) -> tuple[int, int] | None:
        """The major and minor version of the job's TensorFlow, if known."""
        tensorflow = self.process.tensorflow
        if not tensorflow:
            return None
        match = _VERSION.match(tensorflow.version)
        if not match:
            return None
        return int(match[1]), int(match[2])

    @cached_property
    def signature(self) -> Signature:
        return signature_of(self.finding, self.process)

    @property
    def has_one_graph(self) -> bool:
        """Whether the job adds its ops to one default graph, as in TF1."""
        return len(set(self.process.timeline.graph_nodes)) > 1

    @property
    def jit_compile(self) -> str:
        """The name of tf.function's `jit_compile` option in the job's TensorFlow."""
        return self.process.api.name("jit_compile") or "jit_compile"

    def is_before(self, major: int, minor: int) -> bool:
        """Return whether the job's TensorFlow is known to be older than this version."""
        return self.version is not None and self.version < (major, minor)

    def is_filling(self, usage: StageUsage) -> bool:
        """Return whether a stage is still growing and has not neared its ceiling."""
        is_below_ceiling = usage.ceiling is None or usage.peak < _FULL_SHARE * usage.ceiling
        return is_below_ceiling and self.evidence.is_climbing(usage)

    def repeated_calls(self, *kinds: ActivityKind) -> list[RepeatedCall]:
        """Return the repeated calls of these kinds on the finding's line, most frequent first."""
        of_kind = (
            repeated for repeated in self.process.repeated_calls if repeated.activity.kind in kinds
        )
        found = []
        for repeated in of_kind:
            if self.finding.line in (repeated.frame.line, repeated.creating_call.frames[0].line):
                found.append(repeated)
        if not found:
            raise CannotRebuild("the recording does not say what its line did")
        return found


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


def full_text(draft: Draft, recorded: RecordedFinding, resized: str | None) -> str:
    """Return the script: a docstring, imports, the helpers that it calls, and the draft's code."""
    body = "\n".join(draft.body)
    helpers = [text.strip() for name, text in _HELPERS.items() if re.search(rf"\b{name}\(", body)]
    start = ['report("start")']
    if "folder.name" in "".join([body, *helpers]):
        start.insert(0, "folder = tempfile.TemporaryDirectory()")
    code = "\n\n\n".join([*helpers, "\n".join([*start, "", body])])
    code = re.sub(r"\n{4,}", "\n\n\n", code)
    docstring = _docstring(draft, recorded, resized)
    return f"{docstring}\n\n{_imports(code, draft, recorded)}\n\n\n{code}\n"


def _docstring(draft: Draft, recorded: RecordedFinding, resized: str | None) -> str:
    version = " on TensorFlow {}.{}".format(*recorded.version) if recorded.version else ""
    verb = "grew by" if recorded.finding.verdict == "leak" else "held"
    origin = (
        f"Written by `tfleak repro` from the recording of a job that {verb} "
        f"{size(recorded.held)} this way{version}. The data is synthetic. It prints its resident "
        "memory (RSS, on Linux) as it runs."
    )
    if resized:
        origin += f" {resized}"
    return f'"""{textwrap.fill(draft.title, 88)}\n\n{textwrap.fill(origin, 88)}\n"""'


def _imports(code: str, draft: Draft, recorded: RecordedFinding) -> str:
    """Return the imports that `code` needs, and the lines that set TensorFlow's mode."""
    lines = [f"import {name}" for name in _MODULES if re.search(rf"\b{name}\.\w", code)]
    for name, value in draft.environment.items():
        lines += ["", f'os.environ["{name}"] = "{value}"']
    lines.append("")
    if "np." in code:
        lines.append("import numpy as np")
    if draft.graph_mode:
        lines += ["import tensorflow.compat.v1 as tf", "", "tf.disable_eager_execution()"]
    elif recorded.is_before(2, 0):
        lines += ["import tensorflow as tf", "", "tf.compat.v1.enable_eager_execution()"]
    else:
        lines.append("import tensorflow as tf")
    return "\n".join(lines)
