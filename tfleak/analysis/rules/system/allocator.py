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


def _slack(kind: Kind, name: str, reason: str, known: Mapping[str, str]) -> Rule:
    """Each remedy is under the variable or call that shows it to be applied already."""

    def describe(fault: Fault) -> Words:
        case = fault.cases[0]
        untried = [text for sign, text in known.items() if not _applied(case.process, sign)]
        fix = ", or ".join(untried if len(untried) > 1 else [*untried, _LAST_RESORT])
        if kind is Kind.BFC_POOL and remedies.has_set(case.process, _FORCED_POOL):
            fix = f"unset `{_FORCED_POOL}`, which turns the pool on"
        peak = max(sample.rss or 0 for sample in case.process.timeline.samples)
        return Words(
            summary=f"{size(fault.held)} is free, but {name} has not given it back",
            evidence=[
                f"The process has up to {size(peak)} in RAM, of which {size(fault.held)} has been"
                " freed. This is not a leak: the job can reuse it.",
                reason,
                *freed_but_resident(case.books),
            ],
            fix=f"{fix[0].upper()}{fix[1:]}.",
        )

    def explain(case: Case) -> Explanation | None:
        is_own = not case.on_gpu and _kind_of(case) is kind
        return Explanation(Strength.PRESUMED, describe, cause=["slack"]) if is_own else None

    return Rule(
        kind, f"Freed memory that {name} keeps.", "The setting that the report names.", explain
    )


def _kind_of(case: Case) -> Kind | None:
    if case.account.holder is not Holder.FREE_HEAP:
        return Kind.BFC_POOL if case.account.holder is Holder.FREE_POOL else None
    others = {"tcmalloc": Kind.TCMALLOC_CACHE, "jemalloc": Kind.JEMALLOC_CACHE}
    return next((others[name] for name in others if name in case.process.malloc), Kind.GLIBC_ARENAS)


def _applied(process: Process, sign: str) -> bool:
    variable, _, value = sign.partition("=")
    return remedies.has_set(process, variable, value or None) or bool(
        remedies.written(process, sign)
    )


bfc_pool = _slack(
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
glibc_arenas = _slack(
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
tcmalloc_cache = _slack(
    Kind.TCMALLOC_CACHE,
    "tcmalloc",
    "tcmalloc returns free pages only slowly.",
    {
        "TCMALLOC_AGGRESSIVE_DECOMMIT": "set `TCMALLOC_AGGRESSIVE_DECOMMIT=true`",
        "TCMALLOC_RELEASE_RATE": "set `TCMALLOC_RELEASE_RATE=10`",
    },
)
jemalloc_cache = _slack(
    Kind.JEMALLOC_CACHE,
    "jemalloc",
    "jemalloc returns free pages after a delay, and only while it is being called.",
    {"MALLOC_CONF": "set `MALLOC_CONF=background_thread:true,dirty_decay_ms:1000`"},
)
