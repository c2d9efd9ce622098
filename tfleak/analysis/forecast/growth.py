"""Works out what each group of accounts will add to its device's memory."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from tfleak.analysis.accounts.account import Account, Holder
from tfleak.analysis.accounts.shapes import Form, Shape, classify
from tfleak.analysis.arbiter import Group, Judgement
from tfleak.analysis.forecast import buffers
from tfleak.analysis.forecast.assumptions import (
    Course,
    General,
    JoinCopies,
    Missing,
    UnknownAboutHolder,
    UnknownAboutJob,
    assume_growth,
)
from tfleak.analysis.forecast.projection import Contribution, Curve, jump
from tfleak.analysis.model.lines import place_of
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.progress import Progress
from tfleak.analysis.rules import keepers
from tfleak.analysis.trend import MISSED_RATE_SHARE, Trend, fit_in_loop
from tfleak.recording.events import Keeper
from tfleak.report import Verdict

_RISING_FORMS = (Form.GROWING, Form.UNEVEN, Form.FILLING)
_CATCH_ALL_HOLDERS = (Holder.UNEXPLAINED, Holder.OTHER_LINES, Holder.OTHER_STAGES)

# The relative errors that a range allows for.
_RATE_ERROR = 0.04
_ACCELERATION_ERROR = 0.25
_FILL_RATE_ERROR = 0.1  # of a holder that is filling towards a known ceiling
_FRAGMENTATION = 0.1  # of an iteration's growth: the next may not fit into all that this one frees
_WORKER_PEAK_ERROR = 0.25  # workers are not all replaced at the same size

# Growth takes no RAM if more than this share of it has never been written.
_UNWRITTEN_SHARE = 0.5
# Growth is certain to recur once it has shown in more iterations than this.
_ITERATIONS_FOR_CERTAINTY = 2
# A holder that is below this share of its peak has been seen to free its memory.
_FALLEN_SHARE = 0.9
# Growth is all in new mappings from this share on. The two figures are sampled separately.
_ALL_NEWLY_MAPPED_SHARE = 0.75
# From this share on, `predict`'s results are in blocks that glibc has mapped one by one.
_SEPARATELY_MAPPED_SHARE = 0.5
# A process has ended if it is silent for this long. A live one is sampled at least twice as often.
_SILENT_SECONDS = 1.0


def project_accounts(
    judgement: Judgement, progress: Progress | None, turnover: "WorkerTurnover"
) -> tuple[list[Contribution], float]:
    """Return each group's future growth, and the rate at which all the groups grow now."""
    named: list[Contribution] = []
    named_rate = 0.0
    catch_alls: list[tuple[Contribution, Trend]] = []
    for group in (*judgement.findings, *judgement.doubts, *judgement.harmless):
        holder = group.account.holder
        if holder.is_slack or holder in (Holder.FILES, Holder.PEERS):
            continue
        projector = _GroupProjector(group, progress)
        contributions = projector.contributions(turnover)
        if group.verdict is Verdict.HEALTHY and holder in _CATCH_ALL_HOLDERS and not group.ends:
            catch_alls.append((contributions[0], projector.trend))
            named += contributions[1:]
            continue
        if group.verdict is Verdict.LEAK or group.footprint.is_filling:
            is_finding = group in judgement.findings
            contributions = [replace(item, is_finding=is_finding) for item in contributions]
        named += contributions
        if any(item.likely.rate or item.assumption for item in contributions):
            named_rate += max(projector.trend.rate, 0)

    found, rate = list(named), named_rate
    for contribution, trend in catch_alls:
        if contribution.likely.rate and trend.rate < named_rate:
            # It is the overhead of the named growth, such as malloc's headers, and ends with it.
            share = trend.rate / named_rate
            found += [item.scaled(share) for item in named if not item.is_host_copy]
        else:
            found.append(contribution)
        if contribution.likely.rate:
            rate += max(trend.rate, 0)
    return found, rate


class _GroupProjector:
    """Projects one group of accounts. `progress` is None if its process is in no loop."""

    def __init__(self, group: Group, progress: Progress | None) -> None:
        self._group = group
        self._account = group.account
        self._footprint = group.footprint
        self._policy = group.lead.case.policy
        self._is_tensors = group.lead.case.has_tensors
        self._progress = progress

    def contributions(self, turnover: "WorkerTurnover") -> list[Contribution]:
        """Return the group's own contribution, followed by any that come with it."""
        progress = self._progress
        has_own_end = progress and progress.left is not None and not self._account.is_worker
        if not has_own_end:
            until_replaced = turnover.contribution(self._group)
            if until_replaced:
                return [until_replaced]

        own = self._bounded_growth() or self._unbounded_growth()
        if progress is None or not own.likely.rate:
            return [own]
        by_mappings = _bound_by_mappings(self._group, own, progress)
        return by_mappings or [own, *self._final_copies(own, progress)]

    @cached_property
    def trend(self) -> Trend:
        """Return how fast the group's resident bytes rise in the current loop."""
        progress, shape, series = self._progress, self._account.shape, self._account.resident
        if progress is None or min(series[progress.indices[0] :]) == max(series):
            return Trend()
        if not (shape.growth and shape.phase is progress.phase):
            return fit_in_loop(series, progress)
        trend = fit_in_loop(series, progress, shape.onset)
        if self._group.verdict is not Verdict.LEAK or trend.acceleration or self._is_unwritten:
            return trend

        # A leak that comes in lumps, or was seen at few samples, can escape the fit above.
        # The forecast then goes by the rate that the finding states.
        stated = shape.growth.bytes * (progress.pace(shape.growth.per) or 0)
        is_in_lumps = shape.growth.per != progress.phase.axes[-1].unit and not trend.periods
        is_missed = trend.rate < MISSED_RATE_SHARE * stated
        if not (stated and (is_in_lumps or is_missed)):
            return trend
        low, high = min(max(trend.low, 0), stated), max(trend.high, stated)
        return replace(trend, rate=stated, mean=stated, low=low, high=high)

    @property
    def _is_unwritten(self) -> bool:
        """Return whether most of what the account gained has never been written."""
        account = self._account
        if not account.untouched or account.is_worker or account.stage:
            return False
        return account.untouched[account.shape.end] > _UNWRITTEN_SHARE * account.shape.gained

    @cached_property
    def _keeper(self) -> Keeper | None:
        """Return the first of the user's own objects that keeps the group's memory."""
        for history in keepers.shares(self._group.lead.case):
            if history.is_user_owned:
                return history.keeper
        return None

    def _bounded_growth(self) -> Contribution | None:
        """Project growth that is known to end. Return None if it must be extrapolated."""
        group, account, footprint = self._group, self._account, self._footprint
        is_cache = account.stage is not None and account.stage.node.op == "Cache"
        # Caches that leak are made again and again, so the size of one is no limit.
        if is_cache and len(group.claims) == 1 and group.verdict is not Verdict.LEAK:
            full_cache = buffers.project_cache(account, self.trend, self._progress)
            if full_cache:
                return full_cache
        if not group.ends:
            return None
        if len(group.claims) == 1:
            shuffled_views = buffers.project_shuffled_views(account, self._progress)
            if shuffled_views:
                return shuffled_views
        if footprint.ceiling is not None:
            return self._growth_to_ceiling(footprint.ceiling)
        if is_cache:
            return None  # it fills for as long as its first pass lasts
        if footprint.is_filling and footprint.held >= self._policy.least_noticeable:
            return self._growth_to_unknown_ceiling(self.trend)
        return Contribution()

    def _growth_to_ceiling(self, ceiling: float) -> Contribution:
        to_come = ceiling - self._footprint.held if self._footprint.is_filling else 0
        if self.trend.rate > 0 and not self._account.stage:
            curve = Curve(self.trend.rate, ceiling=to_come)
        else:
            curve = jump(to_come)
        high = replace(curve, rate=curve.rate * (1 + _FILL_RATE_ERROR))
        assumption = assume_growth(self._account, Course.STOPS_AT_CEILING)
        return Contribution(curve, curve, high, assumption, is_tensors=self._is_tensors)

    def _growth_to_unknown_ceiling(self, trend: Trend) -> Contribution:
        account, progress = self._account, self._progress
        if progress and progress.left is not None and trend.rate > 0:
            return Contribution(
                high=Curve(max(trend.high, trend.rate)),
                assumption=assume_growth(account, Course.STOPS_AT_UNKNOWN_CEILING),
            )
        return Contribution(
            assumption=assume_growth(account, Course.NOT_COUNTED),
            unknown=UnknownAboutHolder(account.name, Missing.FINAL_SIZE),
        )

    def _unbounded_growth(self) -> Contribution:
        """Project a group that no rule has proven to have a ceiling."""
        account, trend, progress = self._account, self.trend, self._progress
        if progress is None:
            if self._footprint.is_filling:
                return Contribution(unknown=UnknownAboutHolder(account.name, Missing.END_OF_GROWTH))
            return Contribution()

        shape = self._footprint.shape
        if shape.phase is not progress.phase and (shape.grows or self._footprint.is_filling):
            # It gained the most in an earlier loop, and may or may not go on in this one.
            shape = classify(account.bytes, [progress.phase], *account.lifetime)
        is_current = shape.phase is progress.phase
        rate = trend.mean if is_current and shape.form is Form.UNEVEN else trend.rate

        noticeable = self._policy.least_noticeable  # anything less may be caches that warm up
        has_rising_shape = is_current and shape.form in _RISING_FORMS and shape.gained >= noticeable
        rises_with_iterations = trend.periods and trend.low > 0 and trend.rise >= noticeable
        if rate <= 0 or not (has_rising_shape or rises_with_iterations):
            return self._no_growth_in_this_loop(progress)

        contribution = self._extrapolate(rate, shape)
        if trend.periods:
            return contribution
        return self._bound_by_iteration(contribution, progress)

    def _extrapolate(self, rate: float, shape: Shape) -> Contribution:
        """Continue growth at `rate`. The low estimate includes it only if it is sure to go on."""
        group, footprint, trend = self._group, self._footprint, self.trend
        likely = Curve(rate, trend.acceleration, math.inf if shape.grows else trend.to_come)

        high_acceleration = trend.acceleration or trend.possible_acceleration
        high = Curve(
            max(trend.high, rate * (1 + _RATE_ERROR)), high_acceleration * (1 + _ACCELERATION_ERROR)
        )

        low = Curve()
        is_leak = shape.grows and shape.gained >= self._policy.least_leak
        is_certain = is_leak or trend.periods > _ITERATIONS_FOR_CERTAINTY
        if is_certain and not group.lead.explanation.doubt and not group.ends:
            low_rate = max(min(trend.low, rate * (1 - _RATE_ERROR)), 0)
            low = Curve(low_rate, trend.acceleration / 2, trend.to_come)

        if group.verdict is Verdict.RETAINED and footprint.ceiling is not None:
            # The finding's ceiling is estimated from how the growth slows, so `high` may pass it.
            to_come = footprint.ceiling - footprint.held
            low, likely = low.capped(to_come), replace(likely, ceiling=to_come)

        course = Course.STEADY
        if likely.ceiling < math.inf:
            course = Course.SLOWS
        elif trend.acceleration:
            course = Course.ACCELERATES
        assumption = assume_growth(self._account, course)
        return Contribution(low, likely, high, assumption, is_tensors=self._is_tensors)

    def _no_growth_in_this_loop(self, progress: Progress) -> Contribution:
        """Project a group that takes no more RAM in this loop. If it is a finding, say why not."""
        account, verdict = self._account, self._group.verdict
        if verdict is Verdict.LEAK and self._is_unwritten:
            return Contribution(
                assumption=assume_growth(account, Course.NOT_RESIDENT),
                unknown=UnknownAboutHolder(account.name, Missing.RESIDENT_SIZE),
            )
        if verdict is Verdict.LEAK and self._footprint.shape.phase is not progress.phase:
            return Contribution(assumption=assume_growth(account, Course.ENDED_WITH_LOOP))
        if verdict is Verdict.LEAK or (verdict is Verdict.RETAINED and self._footprint.is_filling):
            return self._growth_to_unknown_ceiling(Trend())
        if self.trend.low > 0:
            return Contribution(high=Curve(self.trend.rate, ceiling=self.trend.to_come))
        return Contribution()

    def _bound_by_iteration(self, growth: Contribution, progress: Progress) -> Contribution:
        """Allow for growth that is freed at the end of each iteration of an outer loop.

        This applies until enough iterations have been seen to compare them with each other.
        """
        depth = self._depth_of_freeing_loop(progress)
        if depth is not None:
            left = progress.left_of_iteration(depth) or 0
            high = growth.high
            if not self._group.ends:
                high = high.stopped_at(left + _FRAGMENTATION * progress.periods[depth])
            loop = progress.process.locations.line(progress.levels[depth].loop.frame)
            return replace(
                growth,
                low=growth.low.stopped_at(left),
                likely=growth.likely.stopped_at(left),
                high=high,
                assumption=assume_growth(self._account, Course.ENDS_WITH_ITERATION, loop=loop),
            )

        is_in_first_iteration = progress.periods and progress.span < 1
        if not is_in_first_iteration or (self._keeper and self._keeper.reference.scope == "global"):
            return growth
        return replace(growth, low=growth.low.stopped_at(progress.left_of_iteration(0) or 0))

    def _depth_of_freeing_loop(self, progress: Progress) -> int | None:
        """Return the depth of the innermost outer loop whose iterations free the group's memory."""
        sizes = [self._account.resident[index] for index in progress.indices]
        has_fallen = sizes[-1] < _FALLEN_SHARE * max(sizes)
        is_freed = has_fallen or self._group.ends or self._is_prediction(progress)
        variable = self._keeper.reference.expression.rpartition(".")[2] if self._keeper else None
        outer_levels = progress.levels[: len(progress.periods)]
        for depth in reversed(range(len(outer_levels))):
            if is_freed or variable in outer_levels[depth].loop.resets:
                return depth
        return None

    def _final_copies(self, growth: Contribution, progress: Progress) -> list[Contribution]:
        """Project the copies that are made when the accumulated arrays are concatenated."""
        left = progress.left
        if left is None:
            return []
        if self._is_prediction(progress):
            enclosing_loop = len(progress.levels) - 2
            left = min(left, progress.left_of_iteration(enclosing_loop) or left)
            return self._copies_of_predictions(self._copy(growth, progress, left), progress)
        if self._keeper and self._keeper.use == "joined":
            copy = self._copy(growth, progress, left)
            assumption = JoinCopies(self._keeper.reference.expression)
            return [replace(copy, assumption=assumption, is_tensors=growth.is_tensors)]
        return []

    def _copy(self, growth: Contribution, progress: Progress, ahead: float) -> Contribution:
        """Return a copy, made this far ahead, of all that the group holds by then."""
        now = self._account.resident[progress.indices[-1]]
        return Contribution(
            low=jump(now + growth.low.at(ahead), ahead),
            likely=jump(now + growth.likely.at(ahead), ahead),
            high=jump(now + growth.high.at(ahead), ahead),
        )

    def _copies_of_predictions(self, copy: Contribution, progress: Progress) -> list[Contribution]:
        """Return the tensor into which `predict` joins its batches, and the NumPy copy of that."""
        copy = replace(copy, assumption=General.PREDICT_COPIES_RESULTS)
        tensor = replace(copy, is_tensors=True)
        if self._releases_batches_before_copying(progress):
            return [tensor]
        low = copy.low if self._account.space.pool else Curve()
        return [tensor, replace(copy, low=low, is_host_copy=True)]

    def _releases_batches_before_copying(self, progress: Progress) -> bool:
        """Return whether `predict`'s batches go back to the system before its NumPy copy is made.

        Keras 3 frees them first, but only the blocks that glibc mapped one by one then leave the
        process. With oneDNN they are in a pool, which keeps them.
        """
        process, account = progress.process, self._account
        if not process.has_keras_3 or account.space.pool:
            return False
        first, last = progress.indices[0], progress.indices[-1]
        mapped = []
        for sample in process.timeline.samples[first : last + 1]:
            if sample.heap_apart is not None:
                mapped.append(sample.heap_apart - (sample.pool_size or 0))
        gained = account.resident[last] - account.resident[first]
        return bool(mapped) and mapped[-1] - mapped[0] >= _SEPARATELY_MAPPED_SHARE * gained

    def _is_prediction(self, progress: Progress) -> bool:
        """Return whether the group is the results that a running `predict` has collected."""
        lead, line = self._group.lead, self._account.line
        if not progress.levels or lead.kind:
            return False
        loop = progress.levels[-1].loop
        is_at_the_call = line is not None and line.place == place_of(loop.frame)
        return loop.kind == "predict" and (is_at_the_call or lead.case.covers_all_lines)


def _bound_by_mappings(
    group: Group, growth: Contribution, progress: Progress
) -> list[Contribution]:
    """Split growth of unknown origin into the part in new mappings and the part in old ones.

    An array that was allocated before tfleak attached takes RAM as its pages are first written.
    That looks like a leak, except that the job maps nothing new, so it must stop when its mappings
    are full. The result is empty if the job maps memory as fast as it grows, or if that is unknown.
    """
    account = group.account
    if account.holder is Holder.SHARED and group.lead.explanation.doubt:
        return [_growth_in_shared_memory(account)]
    new_share = _share_in_new_mappings(group, progress.process)
    if new_share is None:
        return []

    last = progress.process.timeline.samples[progress.indices[-1]]
    room = (last.mapped or 0) - (last.anonymous or 0)
    if room <= 0 and not new_share:  # it has more resident than its private mappings could hold
        return [_growth_in_shared_memory(account)]
    room = max(room, 0)

    old = growth.scaled(1 - new_share)
    may_run_out = progress.left is None or old.high.at(progress.left) > room
    in_old_mappings = Contribution(
        likely=old.likely.capped(room),
        high=old.high.capped(room),
        assumption=assume_growth(account, Course.FILLS_OLD_MAPPINGS, bytes=room),
        unknown=UnknownAboutJob.LATER_MAPPINGS if may_run_out else None,
    )
    if not new_share:
        return [in_old_mappings]
    assumption = assume_growth(account, Course.PARTLY_IN_NEW_MAPPINGS)
    return [growth.scaled(new_share, assumption), in_old_mappings]


def _share_in_new_mappings(group: Group, process: Process) -> float | None:
    """Return the share of growth that is in new mappings, or None if all of it may be."""
    account = group.account
    if account.holder is not Holder.UNEXPLAINED or account.space.pool or account.is_worker:
        return None
    is_attached = process.launch and process.launch.attached
    is_in_doubt = group.lead.explanation.doubt
    if not (is_attached or is_in_doubt):
        return None
    share = group.lead.case.breakdown.newly_mapped_share(account)
    if share is None or share >= _ALL_NEWLY_MAPPED_SHARE:
        return None
    return 0 if is_in_doubt else share


def _growth_in_shared_memory(account: Account) -> Contribution:
    return Contribution(
        assumption=assume_growth(account, Course.MAY_FILL_OLD_MAPPINGS),
        unknown=UnknownAboutJob.SHARED_MEMORY,
    )


class WorkerTurnover:
    """Caps the growth in workers that are replaced, as with gunicorn's `--max-requests`."""

    def __init__(self, judgements: Sequence[Judgement]) -> None:
        # The accounts in all workers, by device and holder.
        self._accounts: dict[tuple[str, str], list[Account]] = defaultdict(list)
        for judgement in judgements:
            for account in judgement.breakdown.accounts:
                process = account.space.process
                if _is_worker(process) and account.peak >= process.policy.least_noticeable:
                    self._accounts[account.space.device, account.name].append(account)

    def contribution(self, group: Group) -> Contribution | None:
        """Project growth that ends when its worker is replaced. Return None for any other.

        The workers have already been seen at their largest, so the likely peak does not rise. At
        worst they all reach that size at the same moment.
        """
        accounts = [claim.case.account for claim in group.claims]
        if not all(_is_worker(account.space.process) for account in accounts):
            return None
        replaced = self._in_replaced_workers(group.account)
        if not replaced:
            return None

        room = 0.0
        for account in accounts:
            earlier = self._in_replaced_workers(account)
            if not earlier or account in earlier:
                continue
            ceiling = (1 + _WORKER_PEAK_ERROR) * max(other.peak for other in earlier)
            now = account.bytes_at_own_samples[-1]
            if now > ceiling + group.lead.case.policy.least_leak:
                return None  # this worker has outlived the others, and may never be replaced
            room += max(ceiling - now, 0)

        largest = max(account.peak for account in replaced)
        unknown = None
        if len({account.space.process for account in replaced}) == 1:
            unknown = UnknownAboutHolder(group.account.name, Missing.WORKER_LIFETIME)
        return Contribution(
            high=jump(room),
            assumption=assume_growth(group.account, Course.ENDS_WITH_WORKER, bytes=largest),
            unknown=unknown,
            is_finding=group.verdict is not Verdict.HEALTHY,
        )

    def _in_replaced_workers(self, account: Account) -> list[Account]:
        """Return the same holder's accounts in the workers that ended before another began."""
        alike = self._accounts.get((account.space.device, account.name), [])
        processes = [other.space.process for other in alike]
        newest = max((process.stream.opened.time for process in processes), default=0)
        last_seen = max((process.timeline.times[-1] for process in processes), default=0)
        ended_by = min(newest, last_seen - _SILENT_SECONDS)
        return [other for other in alike if other.space.process.timeline.times[-1] < ended_by]


def _is_worker(process: Process) -> bool:
    return process.lead is not None or any(phase.is_served for phase in process.phases)
