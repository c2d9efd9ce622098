"""A pool that has grown for an earlier peak, on a GPU or in pinned host memory."""

from statistics import median

from tfleak.analysis.accounts.account import Holder
from tfleak.analysis.model import remedies
from tfleak.analysis.model.devices import DevicePool
from tfleak.analysis.model.process import Process
from tfleak.analysis.rules.rule import Case, Explanation, Strength, Words, rule
from tfleak.report import Kind
from tfleak.report.words import size


@rule(None, "It is the index of a GPU's pool, which TensorFlow keeps in RAM.")
def pool_index(case: Case) -> Explanation | None:
    if case.account.holder is not Holder.POOL_INDEX:
        return None
    return Explanation(Strength.PURPOSE)


@rule(Kind.GPU_POOL, "A GPU's pool is mostly idle after an earlier peak.", "Lower that peak.")
def gpu_pool(case: Case) -> Explanation | None:
    pool = case.account.space.pool
    if pool is None or case.account.holder is not Holder.FREE_POOL:
        return None
    if not pool.grows_on_demand(case.policy):
        return Explanation(Strength.PURPOSE)
    if _grew_for_workspace(pool, case.process):
        return Explanation(Strength.PURPOSE)
    evidence = (
        f"The pool grew to {size(pool.states[-1].reserved or 0)} for a peak of {size(pool.peak)},"
        " and never shrinks. `nvidia-smi` shows all of it. This is not a leak: the job can"
        " reuse it."
    )
    return Explanation(
        Strength.PRESUMED,
        lambda fault: Words(
            summary=(
                f"{size(fault.held)} of GPU memory is free, but TensorFlow's pool has not given it"
                " back"
            ),
            evidence=[evidence],
            fix="Lower that earlier peak, or run that phase in a process of its own.",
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


@rule(Kind.PINNED_POOL, "So is the pool of pinned host memory.", "Send the GPU less at a time.")
def pinned_pool(case: Case) -> Explanation | None:
    if case.account.holder is not Holder.FREE_PINNED:
        return None
    fix = "Prefetch fewer batches on the way to the GPU. Smaller ones would change results."
    if not remedies.has_set(case.process, "TF_GPU_HOST_MEM_LIMIT_IN_MB"):
        fix += " `TF_GPU_HOST_MEM_LIMIT_IN_MB` caps the pool."
    return Explanation(
        Strength.PRESUMED,
        lambda fault: Words(
            summary=f"{size(fault.held)} of pinned host memory is free, but TensorFlow keeps it",
            evidence=[
                "Data goes to and from a GPU through a pool of pinned pages, which grows to its"
                " peak and never shrinks. They count against the memory limit, and cannot be"
                " swapped."
            ],
            fix=fix,
        ),
    )
