"""Rules about growth that the run was too short to tell from a leak."""

from tfleak.analysis.model.progress import find_progress
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.rule import Case, Explanation, Strength, rule
from tfleak.recording.events import Loop
from tfleak.report.words import size

# Containers that grow in the first epoch, where only a second would show a leak

# If more of the samples than this come before an epoch, it is not the first one.
_UNCOUNTED_SAMPLES_SHARE = 0.1
# A cache that gains more than this share after its first epoch is meeting new keys.
_LATER_GROWTH_SHARE = 0.1


@rule(None, cause="A cache by index or name grows, but only one epoch ran. That is `inconclusive`.")
def first_epoch_cache(case: Case) -> Explanation | None:
    shape, policy = case.shape, case.policy
    if not shape.growth or shape.gained < policy.least_leak or not _grew_in_first_epoch(case):
        return None
    limit = case.account.space.limit
    if limit and max(case.breakdown.total) >= policy.at_the_limit * limit:
        return None  # the job would not live to see the cache stop
    caches = {
        history: share
        for history, share in keepers.shares(case).items()
        if history.keeper.use == "cache" and not keepers.holds_tensorflow_object(history)
    }
    if sum(caches.values()) < policy.cause_share:
        return None
    keeper = next(iter(caches)).keeper
    where = f" from {case.account.name}" if case.account.line else ""
    subject = keepers.describe_as_subject(keeper.reference)
    doubt = (
        f"{subject} is a cache that gains {size(shape.growth.bytes)}"
        f" per {shape.growth.per}{where}, so far {size(shape.gained)}. It stops growing if later"
        " epochs use the same keys, and is a leak if not. Run two epochs to tell."
    )
    return Explanation(Strength.PURPOSE, group_keys=[keeper.id], doubt=doubt)


@rule(
    None,
    cause="Each round makes the container anew, but only one round ran. That is `inconclusive`.",
)
def made_anew_each_round(case: Case) -> Explanation | None:
    shape, policy = case.shape, case.policy
    if not shape.growth or shape.gained < policy.least_leak or case.account.is_worker:
        return None
    for history, share in keepers.shares(case).items():
        name = history.keeper.reference.expression.rpartition(".")[2]
        found = _unfinished_iteration(case, name) if share >= policy.cause_share else None
        if found is None:
            continue
        loop, part_done = found
        at_round_end, limit = shape.gained / part_done, case.account.space.limit
        if limit and max(case.breakdown.total) - shape.gained + at_round_end >= limit:
            return None  # the job would not live to see the round end
        subject = keepers.describe_as_subject(history.keeper.reference)
        doubt = (
            f"{subject} gains {size(shape.growth.bytes)} per {shape.growth.per} from"
            f" {case.account.name}, but the loop at {case.process.locations.line(loop.frame)}"
            f" replaces it on each pass. It will hold about {size(at_round_end)} when this pass"
            " ends. Run two passes to see whether that is freed."
        )
        return Explanation(Strength.PURPOSE, group_keys=[history.keeper.id], doubt=doubt)
    return None


def _unfinished_iteration(case: Case, name: str) -> tuple[Loop, float] | None:
    """Find a loop that resets this variable, and that was stopped in the round in which it grew.

    Return the loop, and the fraction of that round which had been done.
    """
    progress = find_progress(case.process)
    if progress is None or progress.phase is not case.shape.phase:
        return None
    for level, period in zip(progress.levels, progress.periods, strict=False):
        is_same_round = progress.positions[0] // period == progress.now // period
        part_done = progress.now % period / period
        if name in level.loop.resets and is_same_round and part_done:
            return level.loop, part_done
    return None


def _grew_in_first_epoch(case: Case) -> bool:
    """Return whether the job has epochs, and nearly all the growth came in the first."""
    phase = case.shape.phase
    if phase is None:
        return False
    counters = case.breakdown.space.process.counters
    if phase.kind == "fit":
        counter = counters.epochs
    elif phase.kind == "loop" and (phase.unit == "epoch" or phase.is_nested):
        counter = counters.outer_iterations
    else:
        return False
    epochs = [counter.counts[at] for at in phase.indices]
    # The first samples of a `fit` may come before its first epoch is counted.
    first_epoch = epochs[len(epochs) // 2]
    is_counted_late = epochs.index(first_epoch) > _UNCOUNTED_SAMPLES_SHARE * len(epochs)
    if first_epoch - epochs[0] > 1 or is_counted_late:
        return False
    last_of_first = max(at for at, n in zip(phase.indices, epochs, strict=True) if n == first_epoch)
    held = case.account.bytes
    return held[phase.indices[-1]] - held[last_of_first] <= _LATER_GROWTH_SHARE * case.shape.gained


# An array that is replaced by a larger one, which is not built from the last

# Surveys see only a part of the rise, so the variable need grow by only this share of it.
_OWN_GROWTH_SHARE = 0.25


@rule(None, cause="One array is made afresh, larger each time. That is `inconclusive`.")
def replaced(case: Case) -> Explanation | None:
    if not case.shape.growth or not case.account.line:
        return None
    variables = [history for history in keepers.shares(case) if history.is_user_owned]
    if not variables or any(history.keeper.use != "afresh" for history in variables):
        return None
    # A queue, say, may keep the earlier ones. Then the variable itself does not grow.
    grown = variables[0].keeper.bytes - variables[0].sightings[0][1].bytes
    if grown < _OWN_GROWTH_SHARE * case.shape.gained:
        return None
    name = keepers.describe_as_subject(variables[0].keeper.reference)
    return Explanation(
        Strength.PURPOSE,
        doubt=(
            f"{name} is replaced at {case.account.name} by a larger one each"
            f" {case.shape.growth.per}, and has reached {size(case.account.peak)}. No earlier one"
            " was seen to be kept, so this is a fault only if the size has no limit."
        ),
    )


# A line whose memory is filled and emptied, and that keeps more each time


@rule(None, cause="It fills and is emptied, but not as far as before. That is `inconclusive`.")
def rising_floor(case: Case) -> Explanation | None:
    account, left_behind = case.account, case.shape.left_behind
    # Workers that are replaced make a sawtooth too, and overlap by chance.
    if not (account.line or account.library) or account.is_worker:
        return None
    if left_behind < case.policy.least_leak:
        return None
    doubt = (
        f"Memory at {account.name} fills to {size(account.peak)} and is emptied, but its lowest"
        f" point has risen by {size(left_behind)}. A longer run would show whether that is a leak."
    )
    return Explanation(Strength.CONTRADICTION, doubt=doubt)
