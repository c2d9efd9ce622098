"""Measures what a patch did to a job's memory, and judges whether that is enough."""

from tfleak.experiments import compare
from tfleak.experiments.compare import MeasuredSaving
from tfleak.report import Finding, Report, Verdict

_MIN_SHARE_SAVED = 0.25  # of what the finding holds. Less is not worth an edit
# A saving that is within the noise between two runs counts only if it is this share of the finding.
_MIN_SHARE_IN_NOISE = 0.5


def measure(finding: Finding | None, before: Report, after: Report) -> MeasuredSaving:
    """Return the job's memory without a patch and with it, on the device that has the finding."""
    if finding and finding.device != "host":
        return MeasuredSaving("GPU peak", _gpu_peak(before), _gpu_peak(after))
    at_stake = _held(finding, before) if finding else 0
    return compare.measure_saving(before, after, _MIN_SHARE_SAVED * at_stake)


def saves_enough(finding: Finding, before: Report, after: Report) -> bool:
    """Return whether both the finding and the job as a whole have clearly shrunk.

    Neither is enough alone. The memory may only have moved to another line, and a job's peak can
    fall by chance.
    """
    held_before = _held(finding, before)
    if held_before and _held(finding, after) > (1 - _MIN_SHARE_SAVED) * held_before:
        return False
    saved = measure(finding, before, after).bytes
    if held_before == 0:  # the rerun was too short to show the finding
        return saved >= max(compare.NOISE_BYTES, _MIN_SHARE_SAVED * (finding.held_bytes or 0))
    above_noise = min(compare.NOISE_BYTES, _MIN_SHARE_IN_NOISE * held_before)
    if saved >= max(_MIN_SHARE_SAVED * held_before, above_noise):
        return True

    # A slow leak hardly shows in a short run's peak, so it is judged by the growth that is left.
    if finding.verdict is not Verdict.LEAK or after.verdict is Verdict.INCONCLUSIVE:
        return False
    is_no_larger = saved > -compare.NOISE_BYTES
    stopped = _all_held(before) - _all_held(after)
    return is_no_larger and stopped >= _MIN_SHARE_IN_NOISE * held_before


def growth_rates(before: Report, after: Report) -> tuple[str, int, int] | None:
    """Return a unit of repetition, and the bytes that all leaks add in each, before and after.

    Return None if nothing leaked before, or if the second run's rate cannot be given in that unit.
    """
    units = {one.growth.per for one in (*before.findings, *after.findings) if one.growth}
    if len(units) != 1 or not _growth(before) or after.verdict is Verdict.INCONCLUSIVE:
        return None
    return units.pop(), _growth(before), _growth(after)


def _growth(report: Report) -> int:
    return sum(finding.growth.bytes for finding in report.findings if finding.growth)


def _held(finding: Finding, report: Report) -> int:
    """Return what the same finding holds in another run, or 0 if that run does not have it."""
    same = compare.same_findings(finding, report)
    return (same[0].held_bytes or 0) if same else 0


def _all_held(report: Report) -> int:
    return sum(finding.held_bytes or 0 for finding in report.findings)


def _gpu_peak(report: Report) -> int:
    return max((gpu.peak_live_bytes or 0 for gpu in report.gpus), default=0)
