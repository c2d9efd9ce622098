"""Defines the input and output of a recipe, which writes the script for one kind of finding."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from tfleak.analysis.accounts.segmenter import is_climbing
from tfleak.analysis.model.activities import Repeat
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import Usage
from tfleak.experiments.repro.signature import Signature, signature_of
from tfleak.report import Finding

_VERSION = re.compile(r"([0-9]{1,2})\.([0-9]{1,3})")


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
class Original:
    """The finding to reproduce, and the recorded process in which it was found."""

    finding: Finding
    process: Process
    stages: Mapping[int, Usage]
    budget: int  # the most bytes that the script's finding may hold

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

    def is_filling(self, usage: Usage) -> bool:
        """Return whether a stage is still growing and has not neared its ceiling."""
        policy = self.process.policy
        is_below_ceiling = usage.ceiling is None or usage.peak < policy.nearly_all * usage.ceiling
        return is_below_ceiling and is_climbing(usage.bytes, policy)

    def repeats(self, *kinds: str) -> list[Repeat]:
        """Return the repeated calls of these kinds on the finding's line, most frequent first."""
        of_kind = (repeat for repeat in self.process.repeats if repeat.activity.kind in kinds)
        found = [repeat for repeat in of_kind if repeat.frame.line == self.finding.line]
        if not found:
            raise CannotRebuild("the recording does not say what its line did")
        return found
