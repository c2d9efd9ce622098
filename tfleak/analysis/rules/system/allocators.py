"""Rules about memory that is free, but that an allocator has not given back to the system."""

from collections.abc import Mapping, Sequence
from statistics import median

from tfleak.analysis.accounts.account import Holder
from tfleak.analysis.model import remedies
from tfleak.analysis.model.devices import DevicePool
from tfleak.analysis.model.process import Process
from tfleak.analysis.rules.deletions import freed_but_resident
from tfleak.analysis.rules.rule import (
    AcrossRules,
    Case,
    Description,
    Explanation,
    Footprint,
    Strength,
    rule,
)
from tfleak.report import Kind
from tfleak.report.fixes import Advice, Effect, Fix, InsertCall, NewCall, SetVariable, either
from tfleak.report.words import size

# Host allocators

_FORCED_POOL = "TF_CPU_ALLOCATOR_USE_BFC"
_LAST_RESORT = Advice("lower the job's earlier peak, or run that phase in a process of its own.")
_MIN_OPTIONS = 2  # With fewer settings left to try, the last resort is offered too.


@rule(
    Kind.BFC_POOL,
    cause="TensorFlow's host pool keeps freed memory.",
    fix="Turn the pool off.",
)
def bfc_pool(case: Case) -> Explanation | None:
    if _allocator_kind(case) is not Kind.BFC_POOL:
        return None
    process = case.process
    if remedies.has_set(process, _FORCED_POOL):
        fixes: list[Fix] = [SetVariable(name=_FORCED_POOL, value=None, tunes_allocator=True)]
    else:
        settings: list[Fix] = []
        if not remedies.has_set(process, "TF_ENABLE_ONEDNN_OPTS", "0"):
            settings.append(_setting("TF_ENABLE_ONEDNN_OPTS", "0", Effect.ROUNDING))
        fixes = _with_last_resort(settings)
    why = "The pool grows to the job's peak and never shrinks."
    return _explain_slack("TensorFlow's memory pool", why, fixes)


@rule(
    Kind.GLIBC_ARENAS,
    cause="glibc's malloc keeps freed memory.",
    fix="Set `MALLOC_MMAP_THRESHOLD_`, or call `malloc_trim`.",
)
def glibc_arenas(case: Case) -> Explanation | None:
    if _allocator_kind(case) is not Kind.GLIBC_ARENAS:
        return None
    fixes = _untried_settings(case.process, {"MALLOC_MMAP_THRESHOLD_": "32768"})
    if not remedies.find_in_source(case.process, "malloc_trim"):
        fixes.append(InsertCall(call=NewCall.MALLOC_TRIM))
    why = (
        "malloc keeps freed blocks, and by default returns only those at the end of a heap to the"
        " system."
    )
    return _explain_slack("glibc's malloc", why, _with_last_resort(fixes))


@rule(
    Kind.TCMALLOC_CACHE,
    cause="tcmalloc keeps freed memory.",
    fix="Set `TCMALLOC_AGGRESSIVE_DECOMMIT`.",
)
def tcmalloc_cache(case: Case) -> Explanation | None:
    if _allocator_kind(case) is not Kind.TCMALLOC_CACHE:
        return None
    settings = {"TCMALLOC_AGGRESSIVE_DECOMMIT": "true", "TCMALLOC_RELEASE_RATE": "10"}
    fixes = _with_last_resort(_untried_settings(case.process, settings))
    return _explain_slack("tcmalloc", "tcmalloc returns free pages only slowly.", fixes)


@rule(
    Kind.JEMALLOC_CACHE,
    cause="jemalloc keeps freed memory.",
    fix="Shorten `dirty_decay_ms` in `MALLOC_CONF`.",
)
def jemalloc_cache(case: Case) -> Explanation | None:
    if _allocator_kind(case) is not Kind.JEMALLOC_CACHE:
        return None
    settings = {"MALLOC_CONF": "background_thread:true,dirty_decay_ms:1000"}
    fixes = _with_last_resort(_untried_settings(case.process, settings))
    why = "jemalloc returns free pages after a delay, and only while it is being called."
    return _explain_slack("jemalloc", why, fixes)


def _explain_slack(allocator: str, why: str, fixes: Sequence[Fix]) -> Explanation:
    """Explain an account as the free memory of the allocator with this name."""

    def describe(footprint: Footprint) -> Description:
        case = footprint.main_case
        peak = max(sample.rss or 0 for sample in case.process.timeline.samples)
        return Description(
            summary=f"{size(footprint.held)} is free, but {allocator} has not given it back",
            evidence=[
                (
                    "This is not a leak: the job can reuse it. It still counts towards the"
                    f" process's {size(peak)} of RAM."
                ),
                why,
                *freed_but_resident(case.breakdown),
            ],
            fixes=fixes,
            states_size=True,
        )

    return Explanation(Strength.PRESUMED, describe, group_keys=[AcrossRules("slack")])


def _setting(name: str, value: str, effect: Effect = Effect.NONE) -> SetVariable:
    return SetVariable(name=name, value=value, tunes_allocator=True, effect=effect)


def _untried_settings(process: Process, values: Mapping[str, str]) -> list[Fix]:
    """Return a fix for each of these environment variables that the job does not set yet."""
    fixes: list[Fix] = []
    for name, value in values.items():
        if not remedies.has_set(process, name):
            fixes.append(_setting(name, value))
    return fixes


def _with_last_resort(fixes: Sequence[Fix]) -> list[Fix]:
    """Return the fixes as alternatives, followed by general advice if there are too few."""
    if len(fixes) < _MIN_OPTIONS:
        return either(*fixes, _LAST_RESORT)
    return either(*fixes)


def _allocator_kind(case: Case) -> Kind | None:
    """Return the kind of finding for the allocator whose free space this account is, if any."""
    if case.on_gpu:
        return None
    if case.account.holder is Holder.FREE_POOL:
        return Kind.BFC_POOL
    if case.account.holder is not Holder.FREE_HEAP:
        return None
    if "tcmalloc" in case.process.malloc:
        return Kind.TCMALLOC_CACHE
    if "jemalloc" in case.process.malloc:
        return Kind.JEMALLOC_CACHE
    return Kind.GLIBC_ARENAS


# The pools of a GPU and of pinned host memory


@rule(None, cause="It is the index of a GPU's pool, which TensorFlow keeps in RAM.")
def pool_index(case: Case) -> Explanation | None:
    if case.account.holder is not Holder.POOL_INDEX:
        return None
    return Explanation(Strength.PURPOSE)


@rule(
    Kind.GPU_POOL,
    cause="A GPU's pool is mostly idle after an earlier peak.",
    fix="Lower that peak.",
)
def gpu_pool(case: Case) -> Explanation | None:
    pool = case.account.space.pool
    if pool is None or case.account.holder is not Holder.FREE_POOL:
        return None
    if not pool.grows_on_demand:
        return Explanation(Strength.PURPOSE)
    if _grew_for_workspace(pool, case.process):
        return Explanation(Strength.PURPOSE)
    evidence = (
        f"The pool grew to {size(pool.states[-1].reserved or 0)} for a peak of {size(pool.peak)},"
        " and never shrinks. `nvidia-smi` shows all of it. This is not a leak: the job can"
        " reuse it."
    )
    fix = Advice("Lower that earlier peak, or run that phase in a process of its own.")
    return Explanation(
        Strength.PRESUMED,
        lambda footprint: Description(
            summary=(
                f"{size(footprint.held)} of GPU memory is free, but TensorFlow's pool has not"
                " given it back"
            ),
            evidence=[evidence],
            states_size=True,
            fixes=[fix],
        ),
    )


def _grew_for_workspace(pool: DevicePool, process: Process) -> bool:
    """Return whether cuDNN's optional workspace was larger than the job's own earlier peak.

    That peak counts by how far it stood above the usual step. The job cannot lower the workspace
    by changing its code, and cuDNN takes it only where there is room.
    """
    in_loops = [pool.states[at].peak for phase in process.phases for at in phase.indices]
    usual_peak = median(in_loops) if in_loops else 0
    return pool.peak_workspace > pool.peak - usual_peak


@rule(
    Kind.PINNED_POOL,
    cause="Pinned host memory is mostly idle after an earlier peak.",
    fix="Send the GPU less at a time.",
)
def pinned_pool(case: Case) -> Explanation | None:
    if case.account.holder is not Holder.FREE_PINNED:
        return None
    fix = Advice(
        "Prefetch fewer batches on the way to the GPU.",
        effect=Effect.POSSIBLE,
        remark="Smaller batches would change results.",
    )
    fixes = [fix]
    if not remedies.has_set(case.process, "TF_GPU_HOST_MEM_LIMIT_IN_MB"):
        fixes.append(Advice("`TF_GPU_HOST_MEM_LIMIT_IN_MB` caps the pool."))
    return Explanation(
        Strength.PRESUMED,
        lambda footprint: Description(
            summary=(
                f"{size(footprint.held)} of pinned host memory is free, but TensorFlow keeps it"
            ),
            evidence=[
                "Data goes to and from a GPU through a pool of pinned pages, which grows to its"
                " peak and never shrinks. They count against the memory limit, and cannot be"
                " swapped."
            ],
            fixes=fixes,
            states_size=True,
        ),
    )
