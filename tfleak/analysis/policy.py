"""Every threshold that a judgement rests on, each with its reason."""

from dataclasses import dataclass, replace

from tfleak.recording.events.supervisor import MIN_RETAINED_BYTES
from tfleak.report.words import MIB


@dataclass(frozen=True, kw_only=True)
class Policy:
    # The floors of the verdicts.
    least_leak: float = 16 * MIB  # above what tracing and warming caches add to a healthy job
    least_noticeable: float = 4 * MIB  # steady growth from here to least_leak is inconclusive
    least_retained: float = MIN_RETAINED_BYTES  # a smaller bounded holder is no finding
    least_slack: float = 150 * MIB  # every allocator keeps some
    slack_share: float = 0.25  # of the process, or giving it back would change little
    idle_gpu_share: float = 2 / 3  # a pool that doubles is up to half idle by nature
    nominal_ceiling: float = 100  # times the limit: a bound that was never meant to be reached

    # How much of a run must be seen.
    fewest_repetitions: int = 6  # one of warm-up, then four rises
    fewest_rises: int = 4  # a first trace, a first validation and a first checkpoint are three
    again_and_again: int = 3  # twice may be chance
    shortest_watch: float = 0  # seconds. Where steps are counted, they say enough
    shortest_by_clock: float = 10  # seconds, for a server whose requests cannot be counted
    least_work: float = 64 << 10  # allocated between two samples. Polling for work takes less
    long_stall: float = 60  # seconds, or `tolerance` of a shorter run

    # The shape of growth.
    warm_up: float = 0.15  # of a phase, in which anything may grow
    slowest_third: float = 0.2  # of the usual rate. Less is a pause, and growth is not steady
    slowing: float = 0.7  # of the third before. Twice running, and growth is coming to an end
    shortest_onset: float = 0.05  # of a phase. Growth that begins later may be the job's wind-up

    # Shares, where one figure is held against another.
    minor: float = 0.1  # no more than this is a detail of the rest
    tolerance: float = 0.25  # within this, two sampled figures agree
    most: float = 0.5  # enough of an account for its cause to be the account's
    nearly_all: float = 0.9

    # Causes.
    # Whatever explains this share of an account's bytes is taken for the cause of all of them.
    cause_share: float = 0.5
    # A line or keeper with less than this share of a finding is left out of its text.
    mention_share: float = 0.1
    # Growth that outlasts this many full collections is not garbage. Two may both come early.
    fewest_collections: int = 3

    # What single rules go by.
    largest_kernel: int = 64 << 10  # of the eager cache's. Lines that keep more keep other things
    nearby_lines: int = 3  # containers that are filled this close together are one record
    at_the_limit: float = 0.85  # a kill from here up was for memory, whoever sent it

    def with_floors_divided(self, factor: float) -> "Policy":
        """For a test, which must name the cause of growth that is far too small for a verdict."""
        floors = ("least_leak", "least_noticeable", "least_retained")
        return replace(self, **{name: getattr(self, name) / factor for name in floors})


DEFAULT = Policy()
# With only a clock to go by, a few quiet seconds may all be one step.
FROM_OUTSIDE = Policy(shortest_watch=10)
