"""Memory that is free, but that an allocator has not given back to the system."""

from collections.abc import Mapping

from tfleak.analysis.accounts.account import Holder
from tfleak.analysis.model import remedies
from tfleak.analysis.model.process import Process
from tfleak.analysis.rules.deletions import freed_but_resident
from tfleak.analysis.rules.rule import Case, Explanation, Fault, Rule, Strength, Words
from tfleak.report import Kind
from tfleak.report.words import size

_FORCED_POOL = "TF_CPU_ALLOCATOR_USE_BFC"
_LAST_RESORT = "lower the job's earlier peak, or run that phase in a process of its own"


def _slack_rule(kind: Kind, name: str, reason: str, fixes: Mapping[str, str]) -> Rule:
    """Build the rule for one allocator.

    Each key of `fixes` is the environment variable or call which shows that the job already applies
    that fix.
    """

    def describe(fault: Fault) -> Words:
        case = fault.cases[0]
        peak = max(sample.rss or 0 for sample in case.process.timeline.samples)
        return Words(
            summary=f"{size(fault.held)} is free, but {name} has not given it back",
            evidence=[
                f"The process has up to {size(peak)} in RAM, of which {size(fault.held)} has been"
                " freed. This is not a leak: the job can reuse it.",
                reason,
                *freed_but_resident(case.books),
            ],
            fix=_suggest_fix(case.process, kind, fixes),
        )

    def explain(case: Case) -> Explanation | None:
        if case.on_gpu or _allocator_kind(case) is not kind:
            return None
        return Explanation(Strength.PRESUMED, describe, cause=["slack"])

    return Rule(
        kind, f"Freed memory that {name} keeps.", "The setting that the report names.", explain
    )


def _suggest_fix(process: Process, kind: Kind, fixes: Mapping[str, str]) -> str:
    """Return a sentence with the fixes that the job does not apply yet."""
    if kind is Kind.BFC_POOL and remedies.has_set(process, _FORCED_POOL):
        return f"Unset `{_FORCED_POOL}`, which turns the pool on."
    untried = [fix for marker, fix in fixes.items() if not _is_applied(process, marker)]
    if len(untried) < 2:
        untried.append(_LAST_RESORT)
    text = ", or ".join(untried)
    return f"{text[0].upper()}{text[1:]}."


def _allocator_kind(case: Case) -> Kind | None:
    """Return the kind of finding for the allocator whose free space this account is, if any."""
    if case.account.holder is Holder.FREE_POOL:
        return Kind.BFC_POOL
    if case.account.holder is not Holder.FREE_HEAP:
        return None
    if "tcmalloc" in case.process.malloc:
        return Kind.TCMALLOC_CACHE
    if "jemalloc" in case.process.malloc:
        return Kind.JEMALLOC_CACHE
    return Kind.GLIBC_ARENAS


def _is_applied(process: Process, marker: str) -> bool:
    """Return whether `marker` (NAME or NAME=VALUE) is in the job's environment or its source."""
    variable, _, value = marker.partition("=")
    if remedies.has_set(process, variable, value or None):
        return True
    return bool(remedies.written(process, marker))


bfc_pool = _slack_rule(
    Kind.BFC_POOL,
    "TensorFlow's memory pool",
    "The pool grows to the job's peak and never shrinks.",
    {
        "TF_ENABLE_ONEDNN_OPTS=0": (
            "set `TF_ENABLE_ONEDNN_OPTS=0` so that tensors come straight from malloc (CPU ops may"
            " be slower, and round differently)"
        ),
    },
)
glibc_arenas = _slack_rule(
    Kind.GLIBC_ARENAS,
    "glibc's malloc",
    "malloc cannot return free space that lies between blocks still in use.",
    {
        "MALLOC_MMAP_THRESHOLD_": (
            "set `MALLOC_MMAP_THRESHOLD_=32768` so that larger blocks go back when freed"
        ),
        "malloc_trim": (
            'call `ctypes.CDLL("libc.so.6").malloc_trim(0)` after the phase that frees the memory'
        ),
    },
)
tcmalloc_cache = _slack_rule(
    Kind.TCMALLOC_CACHE,
    "tcmalloc",
    "tcmalloc returns free pages only slowly.",
    {
        "TCMALLOC_AGGRESSIVE_DECOMMIT": "set `TCMALLOC_AGGRESSIVE_DECOMMIT=true`",
        "TCMALLOC_RELEASE_RATE": "set `TCMALLOC_RELEASE_RATE=10`",
    },
)
jemalloc_cache = _slack_rule(
    Kind.JEMALLOC_CACHE,
    "jemalloc",
    "jemalloc returns free pages after a delay, and only while it is being called.",
    {"MALLOC_CONF": "set `MALLOC_CONF=background_thread:true,dirty_decay_ms:1000`"},
)
