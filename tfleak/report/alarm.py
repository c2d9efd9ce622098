"""The early warning of a leak, which is printed while the job runs."""

from dataclasses import dataclass

from tfleak.report.findings import Finding


@dataclass(frozen=True, kw_only=True)
class Alarm:
    """A leak that is certain, and that takes its device to a limit before the job ends."""

    leak: Finding
    limit_bytes: int
    is_max_memory: bool = False  # the limit is the size of --max-memory
    ranks: int = 1  # how many share the limit. They are taken to be alike
    seconds_left: float  # from the end of the recording. It is 0 if the limit has been passed
    is_end_known: bool  # otherwise the job might end first
