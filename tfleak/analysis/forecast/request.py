"""Recommends how much RAM to ask a scheduler for."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tfleak.analysis.diagnosis import Diagnosis
from tfleak.report import Verdict
from tfleak.report.forecast import MemoryRequest
from tfleak.report.words import MIB

_GIB = 1024 * MIB
# This covers another machine's threads and libraries, and tfleak itself if it is left on.
_MARGIN = 0.15
_MIN_MARGIN_BYTES = 128 * MIB
_FINE_STEP = 256 * MIB  # requests are rounded up to this, and from `_COARSE_FROM` to whole GiB
_COARSE_FROM = 4 * _GIB


def for_peak(peak: float, has_leak: bool, ranks: int | None = None) -> MemoryRequest:
    """Return the request for a job that needs at most `peak` bytes."""
    needed = peak + max(_MARGIN * peak, _MIN_MARGIN_BYTES)
    step = _GIB if needed > _COARSE_FROM else _FINE_STEP
    size = math.ceil(needed / step) * step
    # Slurm's M and G are binary, like the Mi and Gi of Kubernetes, whose M and G are not.
    slurm = f"{size // MIB}M" if size % _GIB else f"{size // _GIB}G"
    return MemoryRequest(
        bytes=size,
        kubernetes=f"{slurm}i",
        slurm=slurm,
        peak_bytes=round(peak),
        includes_leak=has_leak,
        ranks=ranks,
    )


def recommend(diagnoses: Sequence[Diagnosis]) -> list[Diagnosis]:
    """Return a job's diagnoses, each with the request for the whole job and a remark about it."""
    request = _for_job(diagnoses)
    remarks = [request.summary] if request else []
    result = []
    for diagnosis in diagnoses:
        draft = replace(diagnosis.draft, forecast=replace(diagnosis.forecast, request=request))
        result.append(replace(diagnosis, draft=draft, remarks=[*diagnosis.remarks, *remarks]))
    return result


def _for_job(diagnoses: Sequence[Diagnosis]) -> MemoryRequest | None:
    """Return the request for the fullest node, or None if any rank has no figure."""
    if not all(map(_has_sure_figure, diagnoses)):
        return None
    if len(diagnoses) == 1 and diagnoses[0].draft.run.rank is None:
        return diagnoses[0].forecast.request
    by_host: dict[str | None, list[Diagnosis]] = {}
    for diagnosis in diagnoses:
        by_host.setdefault(diagnosis.draft.run.host, []).append(diagnosis)
    return max(map(_for_node, by_host.values()), key=lambda request: request.peak_bytes)


def _has_sure_figure(diagnosis: Diagnosis) -> bool:
    """Return whether a run has a request, and its peak was measured or its growth was judged."""
    report = diagnosis.draft
    has_finished = (report.run.end, report.run.exit_code) == ("exited", 0)
    is_judged = report.verdict is not Verdict.INCONCLUSIVE
    return diagnosis.forecast.request is not None and (has_finished or is_judged)


def _for_node(members: Sequence[Diagnosis]) -> MemoryRequest:
    """Add up the needs of a node's ranks. One that was not seen is taken to be like the largest.

    Libraries are counted once for each rank, as they are where Slurm adds up the ranks' RSS.
    """
    requests = [member.forecast.request for member in members if member.forecast.request]
    peaks = [request.peak_bytes for request in requests]
    count = max(members[0].draft.run.ranks_on_node or 0, len(members))
    total = sum(peaks) + (count - len(peaks)) * max(peaks)
    return for_peak(total, any(request.includes_leak for request in requests), count)
