"""Identifies a finding by what holds its memory and where it was allocated, for comparison."""

import re
from dataclasses import dataclass

from tfleak.analysis import Process, RepeatedCall
from tfleak.recording.events.kinds import ActivityKind
from tfleak.report import Finding

OWN_CODE = "a collection in the Python code"
# The analysis reports these kinds of finding only when it has seen the holder.
_HOLDER_BY_FINDING_KIND = {
    "kernel-cache": "TensorFlow's cache of eager kernels",
    "open-tape": "an open gradient tape",
    "graph-growth": "the graph",
    "open-sessions": "open sessions",
    "open-partial-runs": "unfinished partial runs",
    "iterators-kept": "live iterators",
    "datasets-kept": "live datasets",
    "pipeline-rebuilt": "the pipelines in the graph",
}
_HOLDER_BY_ACTIVITY: dict[ActivityKind, str] = {
    "gradient": "the registry of gradients",
    "py_function": "the registry of Python functions",
    "model": "live Keras models",
    "trace": "the graphs of its traces",
}
_ALIVE_SHARE = 0.5  # of the objects that a call made, for them to count as piling up
_STACK_SHARE = 0.5  # of a finding's bytes, for a native function to be part of its signature
# Generic functions that appear in most native stacks, and so do not tell two stacks apart.
_GENERIC_FUNCTIONS = re.compile(
    r"^(0x|_?Py|TFE?_|operator |std::|absl::|google::|pybind11::|Eigen::|tsl::|__|clone)"
    r"|alloc|Eager|Execut|KernelAndDevice|Device::Compute|CustomDeviceOpHandler|Tensor::Tensor"
    r"|start_thread|cfunction_|OpKernel::Compute|::Arena::",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Signature:
    """What keeps a finding's memory and what allocated it, in terms that two programs share."""

    holders: list[str]
    functions: list[str]  # native functions that allocated most of the bytes, innermost first

    def in_common(self, other: "Signature") -> str | None:
        """Say what two signatures share, in words that follow "In both,". None if they differ."""
        if (OWN_CODE in self.holders) != (OWN_CODE in other.holders):
            return None
        for holder in self.holders:
            if holder in other.holders:
                return f"it is kept by {holder}"
        shared = [function for function in self.functions if function in other.functions]
        if 2 * len(shared) > min(len(self.functions), len(other.functions)):
            return f"it is allocated under `{shared[0]}`"
        return None

    def __str__(self) -> str:
        if self.holders:
            return f"kept by {self.holders[0]}"
        if self.functions:
            return f"allocated under `{self.functions[0]}`"
        return "holder unknown"


def signature_of(finding: Finding, process: Process) -> Signature:
    """Return a finding's signature, from the process in which it was found."""
    on_line = [repeated for repeated in process.repeated_calls if finding.line in _lines(repeated)]
    keeper = process.keeper_of({repeated.activity.id for repeated in on_line})
    holders = [OWN_CODE] if finding.kept_by or keeper else []
    if finding.kind in _HOLDER_BY_FINDING_KIND:
        holders.append(_HOLDER_BY_FINDING_KIND[finding.kind])
    elif finding.stage:
        holders.append(f"the stage `{finding.stage}`")
    # A model's gradients are registered where it is trained, and not where it is built.
    gradients = [repeated for repeated in process.repeated_calls if repeated.kind == "gradient"]
    accumulating = {
        repeated.kind for repeated in (*on_line, *gradients) if _accumulates(process, repeated)
    }
    holders += [name for kind, name in _HOLDER_BY_ACTIVITY.items() if kind in accumulating]
    return Signature(holders, _allocating_functions(finding, process))


def _accumulates(process: Process, repeated: RepeatedCall) -> bool:
    """Return whether most of the objects that a repeated call created stayed alive."""
    least_alive = max(process.policy.fewest_rises, _ALIVE_SHARE * repeated.count)
    return max(repeated.alive) >= least_alive


def _lines(repeated: RepeatedCall) -> set[int]:
    return {repeated.frame.line, repeated.written_call.frames[0].line}


def _allocating_functions(finding: Finding, process: Process) -> list[str]:
    """Return the distinctive functions in the finding's stack that most of its bytes came from."""
    native_stack = tuple(finding.native_stack or ())
    stacks = next((group for group in process.stacks.values() if native_stack in group.votes), None)
    if not stacks:
        return []
    functions = []
    for name in dict.fromkeys(frame.function for frame in native_stack):
        if _GENERIC_FUNCTIONS.search(name):
            continue
        if stacks.share(f"^{re.escape(name)}$") >= _STACK_SHARE:
            functions.append(name)
    return functions
