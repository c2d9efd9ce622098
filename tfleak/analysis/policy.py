"""The thresholds that several parts of the analysis share, or that a caller varies.

Any other threshold is a named constant beside its only use.
"""

from dataclasses import dataclass, replace

from tfleak.recording.events.supervisor import MIN_RETAINED_BYTES
from tfleak.report.words import MIB


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Sizes are in bytes, and times in seconds."""

    # How much memory makes a verdict.

    # A leak must gain this much, which is more than tracing and warm caches add to a healthy job.
    least_leak: float = 16 * MIB
    # Steady growth from this size up to `least_leak` makes a run inconclusive.
    least_noticeable: float = 4 * MIB
    # A bounded holder of less than this is no finding. `--min-retained` sets it.
    least_retained: float = MIN_RETAINED_BYTES
    # Every allocator keeps some free memory, so less than this is no finding.
    least_slack: float = 150 * MIB
    # Free memory must also be this share of the process, or returning it would change little.
    slack_share: float = 0.25
    # A GPU's pool doubles as it grows, and so is up to half idle anyway. This share is a finding.
    idle_gpu_share: float = 2 / 3
    # A ceiling of this many times the memory limit was never meant to be reached, and is ignored.
    nominal_ceiling: float = 100

    # How much of a run must be seen.

    # A loop can be judged after this many repetitions: one of warm-up, and then four rises.
    fewest_repetitions: int = 6
    # A first trace, a first validation and a first checkpoint make three rises in a healthy job.
    fewest_rises: int = 4
    # A phase must last this long. Where steps are counted, their number says enough.
    shortest_watch: float = 0
    # A server whose requests cannot be counted is judged by the clock after this long.
    shortest_by_clock: float = 10
    # A thread is at work if it allocates this much between two samples. Polling takes less.
    least_work: float = 64 << 10
    # A job that was ended after this long without progress is inconclusive.
    long_stall: float = 60

    # The shape of growth.

    # Anything may grow in this first share of a phase.
    warm_up: float = 0.15
    # Growth is steady only if no third of it falls below this share of the usual rate.
    slowest_third: float = 0.2
    # Growth is ending if each third's rate is below this share of the previous third's.
    slowing: float = 0.7
    # Growth that begins in this last share of a phase may only be the job winding up.
    shortest_onset: float = 0.05

    # Causes.

    # Whatever explains this share of an account's bytes is taken for the cause of all of them.
    cause_share: float = 0.5
    # A line or keeper with less than this share of a finding is left out of its text.
    mention_share: float = 0.1
    # Growth that outlasts this many full collections is not garbage. Two may both come early.
    fewest_collections: int = 3
    # No kernel in the eager cache is larger. A line that keeps more for each keeps other things.
    largest_kernel: int = 64 << 10
    # Containers that are filled within this many lines of each other hold parts of one record.
    nearby_lines: int = 3
    # A job that is killed at this share of its limit ran out of memory, whoever sent the signal.
    at_the_limit: float = 0.85

    def with_floors_divided(self, factor: float) -> "Policy":
        """Return a policy that names the cause of growth `factor` times too small for a verdict."""
        return replace(
            self,
            least_leak=self.least_leak / factor,
            least_noticeable=self.least_noticeable / factor,
            least_retained=self.least_retained / factor,
        )


DEFAULT = Policy()
# With only a clock to go by, a few quiet seconds may all be one step.
FROM_OUTSIDE = Policy(shortest_watch=10)
