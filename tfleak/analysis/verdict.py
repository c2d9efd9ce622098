"""Decides the verdict of a run, and collects the facts that support it.

With findings, the verdict is that of the most serious one. Without any, a run is `healthy` only if
enough of it was seen and nothing that grew is in doubt. The result is data: headline.py words it.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tfleak.analysis import trend
from tfleak.analysis.accounts.account import Account, Holder
from tfleak.analysis.accounts.sensitivity import smallest_visible_leak
from tfleak.analysis.arbiter import Group, Judgement
from tfleak.analysis.model.long_calls import LongCall
from tfleak.analysis.model.phases import CLOCKS, SEARCH, Phase
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.timeline import minus
from tfleak.analysis.rules import keepers
from tfleak.analysis.rules.deletions import freed_but_resident
from tfleak.report import Finding, Growth, Run, Stall, Verdict
from tfleak.report.words import format_location

# A pause for this share of a short run matters as much as `Policy.long_stall` does in a long one.
_LONG_PAUSE_SHARE = 0.25
# A job that is stopped before its third epoch has finished only one after its warm-up, at most.
_MIN_EPOCHS_BEGUN = 3
# The first trial of a search warms up, so it takes two more to see the same rise twice.
_MIN_TRIALS = 3
# A loop with more steps than this in each iteration is an outer loop, like one over epochs.
_OUTER_LOOP_STEPS = 3
# Advise a run this many times as long as the shortest that could show the leak.
_ADVISED_MARGIN = 2
# The details must fit on one screen.
_MAX_LISTED_HOLDERS = 3
_MAX_LISTED_PHASES = 5


@dataclass(frozen=True)
class Count:
    """A number of repetitions, such as 40 steps."""

    number: int
    unit: str


@dataclass(frozen=True)
class Length:
    """How long the main loop was watched."""

    seconds: float
    count: Count | None  # None if the loop's repetitions could not be counted


@dataclass(frozen=True)
class NoJobSeen:
    """No Python process was sampled, so there is nothing to judge."""

    peak_bytes: int | None


@dataclass(frozen=True)
class AmbiguousGrowth:
    """Growth that a rule could not tell from a leak."""

    doubt: str  # the rule's reason


@dataclass(frozen=True)
class BriefGrowth:
    """Growth that looks like a leak, but is too small or too recent to be called one."""

    gained_bytes: float
    growth: Growth
    holder: str | None
    began_late: bool
    repetitions_needed: int


@dataclass(frozen=True)
class TooFewTrials:
    """A search has hardly repeated, so what its first trial left may be warm-up or a leak."""

    location: str
    begun: int
    needed: int


@dataclass(frozen=True)
class TooShort:
    """No loop repeated often enough to be judged."""

    run: Run
    has_agent: bool
    fewest_epochs: int


@dataclass(frozen=True)
class EndedInPause:
    """The job was ended during a stall or one long call, which cannot be judged."""

    is_stall: bool


@dataclass(frozen=True)
class TooFewEpochs:
    """The job's steps left nothing behind, but its outer loop has hardly repeated."""

    unit: str  # of the outer loop
    current: int
    planned: int | None
    needed: int
    is_running: bool
    length: Length


@dataclass(frozen=True)
class Sensitivity:
    """The smallest leak that the run would have shown."""

    bytes: float
    per: str
    outer_needed: Count | None  # set if there were too few epochs or trials to show a leak of each


@dataclass(frozen=True)
class NoLeak:
    """Enough of the run was seen, and it is healthy."""

    length: Length
    has_grown: bool
    sensitivity: Sensitivity | None


Doubt = AmbiguousGrowth | BriefGrowth | TooFewTrials
Reason = Finding | NoJobSeen | Doubt | TooShort | EndedInPause | TooFewEpochs | NoLeak


@dataclass(frozen=True)
class WatchedPhase:
    """A loop or Keras call of the job's that was watched."""

    kind: str | None
    location: str


@dataclass(frozen=True)
class HolderSize:
    """The bytes that one holder added to the job's memory."""

    name: str
    on_gpu: bool
    bytes: int


@dataclass(frozen=True)
class LoadedHolder(HolderSize):
    """A holder whose growth was taken for data that the job needs."""

    is_line: bool
    keeper: str | None


@dataclass(frozen=True)
class LoadedData:
    """Memory that grew like a leak, but was taken for data that the job needs."""

    largest: Sequence[LoadedHolder]
    other_bytes: int  # 0 if there are too few to mention


@dataclass(frozen=True, kw_only=True)
class Conclusion:
    """All that the headline and details say, apart from the forecast.

    It does not refer to the recording, because those of hundreds of ranks are held at once.
    """

    reason: Reason
    long_call: str | None = None  # describes the call that the job was in when it ended
    loaded: LoadedData | None = None
    watched: Sequence[WatchedPhase] = ()
    grew_most: Sequence[HolderSize] = ()
    doubt: Doubt | None = None  # beside a finding that is no leak
    remarks: Sequence[str] = ()  # by the rules, on memory that is too small for a finding

    @property
    def verdict(self) -> Verdict:
        if isinstance(self.reason, Finding):
            return self.reason.verdict
        if isinstance(self.reason, NoLeak):
            return Verdict.HEALTHY
        return Verdict.INCONCLUSIVE


def decide(
    findings: Sequence[Finding],
    judgements: Sequence[Judgement],
    run: Run,
    pause: Stall | LongCall | None,
) -> Conclusion:
    """Return the conclusion about a run. `findings` has the most serious first."""
    if findings:
        is_leak = findings[0].verdict is Verdict.LEAK
        conclusion = Conclusion(
            reason=findings[0], doubt=None if is_leak else _largest_doubt(judgements)
        )
    else:
        conclusion = Conclusion(
            reason=_reason_without_findings(judgements, run, pause),
            watched=_watched_phases(judgements),
            grew_most=_largest_harmless_holders(judgements),
        )
    return replace(
        conclusion,
        long_call=pause.description if isinstance(pause, LongCall) else None,
        loaded=_loaded_data(judgements, findings),
        remarks=_remarks(findings, judgements),
    )


def _reason_without_findings(
    judgements: Sequence[Judgement], run: Run, pause: Stall | LongCall | None
) -> Reason:
    """Return why the run is inconclusive, or else `NoLeak`."""
    if not judgements:
        return NoJobSeen(run.peak_host_bytes)
    doubt = _largest_doubt(judgements)
    if doubt:
        return doubt

    processes = _processes(judgements)
    policy = processes[0].policy
    main_phase = _longest_judged_phase(processes)
    if main_phase is None:
        has_agent = any(process.has_agent for process in processes)
        return TooShort(run, has_agent, policy.fewest_repetitions)

    long_pause = min(_LONG_PAUSE_SHARE * (run.seconds or 0), policy.long_stall)
    if pause and pause.seconds >= long_pause:
        return EndedInPause(is_stall=isinstance(pause, Stall))

    length = _length_of(main_phase)
    if (run.end, run.exit_code) != ("exited", 0):
        for process in processes:
            too_few_epochs = _check_outer_loop(process, run, length)
            if too_few_epochs:
                return too_few_epochs

    has_grown = max(map(_growth_since_imports, judgements)) >= policy.least_leak
    has_large_holder = bool(_largest_harmless_holders(judgements))
    return NoLeak(length, has_grown or has_large_holder, _sensitivity(judgements, main_phase))


def _processes(judgements: Sequence[Judgement]) -> list[Process]:
    return list(dict.fromkeys(judgement.breakdown.space.process for judgement in judgements))


def _harmless_groups(judgements: Sequence[Judgement]) -> list[Group]:
    return [group for judgement in judgements for group in judgement.harmless]


def _longest_judged_phase(processes: Iterable[Process]) -> Phase | None:
    judged = []
    for process in processes:
        for phase in process.phases:
            if phase.long_enough and not phase.is_preparation:
                judged.append(phase)
    return max(judged, key=lambda phase: phase.seconds, default=None)


def _length_of(phase: Phase) -> Length:
    finest = phase.reported_axis
    if finest.unit in CLOCKS:
        return Length(phase.seconds, count=None)
    return Length(phase.seconds, Count(finest.repetitions, finest.unit))


def _sensitivity(judgements: Sequence[Judgement], phase: Phase) -> Sensitivity | None:
    """Return the smallest leak that would have shown in a phase, or None if none is certain to."""
    if _could_hide_a_leak(judgements, phase):
        return None
    rates = []
    for judgement in judgements:
        if phase in judgement.breakdown.space.process.phases:
            rate = smallest_visible_leak(judgement.breakdown, phase)
            if rate is None:
                return None
            rates.append(rate)

    finest, policy = phase.reported_axis, phase.policy
    outer = Count(phase.epochs, "epoch")
    if phase.kind == SEARCH:
        outer = Count(phase.iterations, phase.unit)
    outer_needed = None
    if 0 < outer.number < policy.fewest_repetitions and finest.unit != outer.unit:
        outer_needed = Count(policy.fewest_repetitions, outer.unit)
    smallest_leak = max(rates) * phase.axes[-1].repetitions / finest.repetitions
    return Sensitivity(smallest_leak, finest.unit, outer_needed)


def _could_hide_a_leak(judgements: Sequence[Judgement], phase: Phase) -> bool:
    """Return whether growth was excused, as loading or as filling, that a leak could be part of."""
    if _loaded_data(judgements, findings=()):
        return True
    for group in _harmless_groups(judgements):
        shape = group.footprint.shape
        is_rising = shape.growth and shape.gained >= phase.policy.least_noticeable
        if is_rising and shape.phase is phase and not group.account.holder.is_slack:
            return True
    return False


def _largest_doubt(judgements: Sequence[Judgement]) -> Doubt | None:
    """Return the largest growth that may turn out to be a leak, or else a search too short."""
    groups = [group for judgement in judgements for group in judgement.doubts]
    if not groups:
        return _check_searches(_processes(judgements))
    group = max(groups, key=lambda group: group.footprint.shape.gained)
    if group.lead.explanation.doubt:
        return AmbiguousGrowth(group.lead.explanation.doubt)

    shape, account, policy = group.footprint.shape, group.lead.case.account, group.lead.case.policy
    growth = shape.growth
    assert growth  # The arbiter doubts nothing else.
    shortest_run = max(
        policy.least_leak // growth.bytes, growth.repetitions, policy.fewest_repetitions
    )
    began_late = False
    if shape.phase:
        began_late = shape.onset > max(shape.phase.indices[0], account.lifetime[0])
    return BriefGrowth(
        gained_bytes=shape.gained,
        growth=growth,
        holder=account.name if account.stage or account.line else None,
        began_late=began_late,
        repetitions_needed=round(_ADVISED_MARGIN * shortest_run),
    )


def _check_searches(processes: Iterable[Process]) -> TooFewTrials | None:
    """Return `TooFewTrials` if the job has a search, and none has repeated enough."""
    searches = []
    for process in processes:
        for phase in process.phases:
            if phase.code and phase.kind == SEARCH:
                location = process.locations.line(phase.code.frame)
                needed = process.policy.fewest_repetitions
                searches.append(TooFewTrials(location, max(phase.iterations, 1), needed))
    longest = max(searches, key=lambda search: search.begun, default=None)
    return longest if longest and longest.begun < _MIN_TRIALS else None


def _check_outer_loop(process: Process, run: Run, length: Length) -> TooFewEpochs | None:
    """Return `TooFewEpochs` if the process is in one of the first iterations of an outer loop."""
    if not process.phases:
        return None
    phase = process.phases[-1]
    code = phase.code
    if code is None:
        return None
    if code.kind == "fit":
        unit, begun = "epoch", phase.epochs
    elif code.kind == "loop":
        unit, begun = phase.unit, phase.iterations
        # A loop with no counter and no loop inside may have iterated at every step, unseen.
        if unit == "iteration" and not code.planned and not phase.is_nested:
            return None
    else:
        return None

    is_outer = phase.axes[-1].repetitions > _OUTER_LOOP_STEPS * begun
    if not is_outer or begun >= _MIN_EPOCHS_BEGUN or begun == code.planned:
        return None
    return TooFewEpochs(
        unit=unit,
        current=max(begun, 1),
        planned=code.planned,
        needed=process.policy.fewest_repetitions,
        is_running=run.is_running,
        length=length,
    )


def _growth_since_imports(judgement: Judgement) -> float:
    """Return how much a memory space grew, leaving out mapped files and a GPU's idle memory."""
    breakdown = judgement.breakdown
    process = breakdown.space.process
    if breakdown.space.pool:
        in_use = breakdown.in_use[0]
    else:
        files = [account.bytes for account in breakdown.accounts if account.holder is Holder.FILES]
        in_use = minus(breakdown.total, process.timeline.total(files))
    return trend.sustained_level(in_use, process.policy) - in_use[process.timeline.start]


def _watched_phases(judgements: Sequence[Judgement]) -> list[WatchedPhase]:
    phases = [(process, phase) for process in _processes(judgements) for phase in process.phases]
    watched = []
    for process, phase in phases:
        if process.has_agent and phase.code:
            watched.append(WatchedPhase(phase.kind, process.locations.line(phase.code.frame)))
    return list(dict.fromkeys(watched))[:_MAX_LISTED_PHASES]


def _largest_harmless_holders(judgements: Sequence[Judgement]) -> list[HolderSize]:
    sizes: Counter[tuple[str, bool]] = Counter()
    for group in _harmless_groups(judgements):
        account, case = group.account, group.lead.case
        if account.holder in (Holder.FILES, Holder.PEERS) or not case.process.has_agent:
            continue
        if case.on_gpu and account.holder.is_slack:
            continue
        held = _bytes_added_by(account)
        if held >= case.policy.least_leak:
            sizes[account.name, case.on_gpu] += round(held)
    largest = sizes.most_common(_MAX_LISTED_HOLDERS)
    return [HolderSize(name, on_gpu, held) for (name, on_gpu), held in largest]


def _bytes_added_by(account: Account) -> float:
    """Return the bytes that an account added to the job's memory, leaving out temporaries."""
    if account.stage:
        return account.peak
    process = account.space.process
    held = trend.sustained_level(account.resident, process.policy)
    if account.holder is Holder.IMPORTS:
        held -= account.resident[process.timeline.start]
    return held


def _loaded_data(judgements: Sequence[Judgement], findings: Sequence[Finding]) -> LoadedData | None:
    """Return the growth that was excused as loaded data, unless there is too little to matter."""
    # A line that is a finding for its size has been explained already.
    explained = set()
    for finding in findings:
        if finding.file and not finding.growth:
            explained.add(format_location(finding.file, finding.line))
    groups = []
    for group in _harmless_groups(judgements):
        if group.lead.explanation.is_loaded and group.account.name not in explained:
            groups.append(group)
    if not groups:
        return None
    policy = groups[0].lead.case.policy
    total = sum(group.footprint.held for group in groups)
    threshold = policy.least_retained if findings else policy.least_leak
    if total < threshold:
        return None

    groups.sort(key=lambda group: -group.footprint.held)
    worth_a_mention = policy.mention_share * total
    named = [groups[0]]
    for group in groups[1:_MAX_LISTED_HOLDERS]:
        if group.footprint.held >= worth_a_mention:
            named.append(group)
    other_bytes = total - sum(group.footprint.held for group in named)
    if other_bytes < worth_a_mention:
        other_bytes = 0
    return LoadedData([_loaded_holder(group) for group in named], other_bytes)


def _loaded_holder(group: Group) -> LoadedHolder:
    account, case = group.account, group.lead.case
    keeper = None
    for history, share in keepers.shares(case).items():
        if history.is_user_owned and share >= case.policy.cause_share:
            keeper = history.keeper.reference.expression
            break
    return LoadedHolder(
        account.name, case.on_gpu, group.footprint.held, is_line=bool(account.line), keeper=keeper
    )


def _remarks(findings: Sequence[Finding], judgements: Sequence[Judgement]) -> list[str]:
    remarks = []
    for group in _harmless_groups(judgements):
        remark = _remark_on_bounded_growth(group)
        if remark:
            remarks.append(remark)
    # An `allocator` finding already explains why freed memory is still resident.
    if not any(finding.verdict is Verdict.ALLOCATOR for finding in findings):
        for judgement in judgements:
            if not judgement.breakdown.space.pool:
                remarks.extend(freed_but_resident(judgement.breakdown))
    return remarks


def _remark_on_bounded_growth(group: Group) -> str | None:
    """Return the rule's remark on growth that ends too small for a finding, if it has one."""
    describe, footprint = group.lead.explanation.describe, group.footprint
    if describe is None or group.account.stage or group.account.holder.is_slack:
        return None
    if footprint.held < group.lead.case.policy.least_noticeable:
        return None
    if footprint.shape.growth and not group.ends:
        return None
    return describe(footprint).remark
