"""Compares the reports of two runs: which findings are the same, and what was saved or gained.

Edits move lines, so rows are matched by their source text. `finding_similarity` is the one test of
whether two findings are the same.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import TypeVar

from tfleak.report import Finding, LineRow, Report, StageRow
from tfleak.report.comparison import (
    FIXED,
    NEW,
    NOT_SEEN,
    STILL_THERE,
    Comparison,
    FindingChange,
    HigherPeak,
    HolderChange,
    Side,
)
from tfleak.report.words import MIB, counted, size

_MIN_SIMILARITY = 0.6  # for two rows to be taken as the same
_SAME_STAGE_BONUS = 0.3  # a stage of the same name may have been rewritten more than a plain line
_OTHER_KIND_PENALTY = 0.3  # findings with different explanations need nearly the same source
_HIGHER_PEAK_RISE = 0.1  # a peak is higher if it rose by more than this share, as --fail-on says
_EXPLAINED_SHARE = 0.5  # of a peak's rise, which layers and stages must explain without lines
_MIN_NAMED_SHARE = 0.1  # of a peak's rise, for a holder to be named
NOISE_BYTES = 24 * MIB  # a smaller difference between two runs may be chance
_MAX_NAMED = 3  # holders, for each peak that is higher
_STATUS_ORDER = (NEW, STILL_THERE, NOT_SEEN, FIXED)

Row = TypeVar("Row", Finding, StageRow, LineRow)
_SAME_FILE_BONUS = 0.05  # it is small, because a fixed copy of a script often has another name
_MIN_SHARE_OF_STEPS = 0.25  # of the first run's. A shorter second run may not show the leak


def compare(before: Report, after: Report) -> Comparison:
    """Return the findings, holders, peaks and settings that differ between two reports."""
    doubt = _reason_to_doubt_fixes(before, after)
    findings = _compare_findings(before, after, can_show_fixes=not doubt)
    stages = _match_rows(before.stages, after.stages, _stage_similarity)
    lines = _match_rows(before.lines, after.lines, _source_similarity)
    stage_changes = _holder_changes(stages, lambda row: row.name)
    line_changes = _holder_changes(lines, lambda row: row.source)
    return Comparison(
        headline=_headline(findings, before, after),
        before=_side(before),
        after=_side(after),
        findings=findings,
        stages=stage_changes,
        lines=line_changes,
        environment=_differences(_environment(before), _environment(after)),
        notes=[doubt] if doubt else [],
        higher_peaks=list(_higher_peaks(before, after, stage_changes, line_changes)),
    )


def finding_similarity(old: Finding, new: Finding, *, same_program: bool = True) -> float:
    """Score how likely two findings are to be the same fault. They are from 0.6 upwards.

    Two runs of the same program may differ by an edit. Two different programs, such as a job and
    its reproduction, share no source or names, so their whole diagnosis must agree.
    """
    if same_program and old.kept_by and old.kept_by == new.kept_by:
        return 1 + _source_similarity(old, new)
    if old.stage != new.stage or (old.device == "host") != (new.device == "host"):
        return 0
    if not same_program:
        return 1 if (old.kind, old.verdict) == (new.kind, new.verdict) else 0

    score = _source_similarity(old, new)
    if old.kind == new.kind:
        return score + _SAME_STAGE_BONUS if old.stage else score
    # The same line can be explained better in one run than in the other.
    if old.verdict == new.verdict and old.line:
        return score - _OTHER_KIND_PENALTY
    return 0


def same_findings(finding: Finding, report: Report, *, same_program: bool = True) -> list[Finding]:
    """Return a report's findings that are the same fault as `finding`, the closest first."""

    def similarity(other: Finding) -> float:
        return finding_similarity(finding, other, same_program=same_program)

    matches = [other for other in report.findings if similarity(other) >= _MIN_SIMILARITY]
    # Where several lines read alike, the one that has moved least is taken.
    matches.sort(
        key=lambda other: (-similarity(other), abs((other.line or 0) - (finding.line or 0)))
    )
    return matches


@dataclass(frozen=True)
class MeasuredSaving:
    """One figure for the host memory of a job, without a change and with it."""

    measure: str  # "peak" or "late in the run"
    before_bytes: int
    after_bytes: int

    @property
    def bytes(self) -> int:
        return self.before_bytes - self.after_bytes


def measure_saving(before: Report, after: Report, expected_bytes: float) -> MeasuredSaving:
    """Return the figure that best shows a change's effect on host memory.

    That is the peak, unless it fell by less than `expected_bytes`. The peak can come from loading,
    before the fault begins, and the level at which the job settles then says more.
    """
    peak = MeasuredSaving("peak", before.run.peak_host_bytes or 0, after.run.peak_host_bytes or 0)
    late = MeasuredSaving(
        "late in the run", before.run.late_host_bytes or 0, after.run.late_host_bytes or 0
    )
    if peak.bytes < expected_bytes and late.bytes > max(2 * peak.bytes, NOISE_BYTES):
        return late
    return peak


def _compare_findings(before: Report, after: Report, can_show_fixes: bool) -> list[FindingChange]:
    changes = []
    for old, new in _match_rows(before.findings, after.findings, finding_similarity):
        if old and new:
            status = STILL_THERE
        elif new:
            status = NEW
        elif can_show_fixes:
            status = FIXED
        else:
            status = NOT_SEEN
        changes.append(FindingChange(status=status, before=old, after=new))
    return sorted(changes, key=lambda change: _STATUS_ORDER.index(change.status))


def _match_rows(
    before: Sequence[Row], after: Sequence[Row], similarity: Callable[[Row, Row], float]
) -> list[tuple[Row | None, Row | None]]:
    """Return (old, new) pairs of rows, with None for the missing side of an unmatched row.

    The most similar rows are paired first. Lines that read the same are paired in order.
    """
    candidates = []
    for old_index, old in enumerate(before):
        for new_index, new in enumerate(after):
            score = similarity(old, new)
            if score >= _MIN_SIMILARITY:
                candidates.append((-score, old.line or 0, new.line or 0, old_index, new_index))

    partners: dict[int, Row] = {}
    unmatched = dict(enumerate(after))
    for *_, old_index, new_index in sorted(candidates):
        if old_index not in partners and new_index in unmatched:
            partners[old_index] = unmatched.pop(new_index)

    pairs: list[tuple[Row | None, Row | None]] = []
    pairs.extend((old, partners.get(index)) for index, old in enumerate(before))
    pairs.extend((None, new) for new in unmatched.values())
    return pairs


def _source_similarity(old: Row, new: Row) -> float:
    """Return how similar the source lines of two rows are, from 0 to a little over 1."""
    old_text = "".join((old.source or "").split())
    new_text = "".join((new.source or "").split())
    if not old_text or not new_text:
        return 1 if (old.file, old.line) == (new.file, new.line) else 0
    matcher = SequenceMatcher(None, old_text, new_text, autojunk=False)
    score = matcher.ratio() if matcher.quick_ratio() >= _MIN_SIMILARITY / 2 else 0
    if old.file == new.file:
        score += _SAME_FILE_BONUS
    return score


def _stage_similarity(old: StageRow, new: StageRow) -> float:
    if (old.name, old.added_by) != (new.name, new.added_by):
        return 0
    return _SAME_STAGE_BONUS + _source_similarity(old, new)


def _holder_changes(
    pairs: Sequence[tuple[Row | None, Row | None]], name_of: Callable[[Row], str]
) -> list[HolderChange]:
    """Return the changes of the holders of at least 1 MiB, the largest change first."""

    def place_of(row: Row | None) -> str | None:
        return f"{row.file}:{row.line}" if row and row.file else None

    changes = []
    for old, new in pairs:
        row = new or old
        assert row
        change = HolderChange(
            name=name_of(row),
            before_place=place_of(old),
            after_place=place_of(new),
            before_bytes=getattr(old, "peak_bytes", None),
            after_bytes=getattr(new, "peak_bytes", None),
        )
        if max(change.before_bytes or 0, change.after_bytes or 0) >= MIB:
            changes.append(change)
    return sorted(changes, key=lambda change: -abs(_rise(change)))


def _higher_peaks(
    before: Report, after: Report, stages: list[HolderChange], lines: list[HolderChange]
) -> Iterator[HigherPeak]:
    """Yield each type of device whose peak is clearly higher, with the holders that grew most."""
    for device in ("host", "gpu"):
        old, new = _peak_bytes(device, before), _peak_bytes(device, after)
        if not old or not new or new <= (1 + _HIGHER_PEAK_RISE) * old:
            continue
        changes = list(_changes_at_peak(device, before, after, lines))
        if device == "host":
            changes += stages
            # The line that runs a model includes the memory of its layers, so lines are added only
            # if layers and stages leave most of the rise unexplained.
            explained = sum(max(_rise(change), 0) for change in changes)
            if explained < _EXPLAINED_SHARE * (new - old):
                for line in lines:
                    if all(line.after_place != change.after_place for change in changes):
                        changes.append(line)
        grown = [change for change in changes if _rise(change) > _MIN_NAMED_SHARE * (new - old)]
        grown.sort(key=_rise)
        grown.reverse()
        yield HigherPeak(device=device, before_bytes=old, after_bytes=new, grown=grown[:_MAX_NAMED])


def _rise(change: HolderChange) -> int:
    return (change.after_bytes or 0) - (change.before_bytes or 0)


def _peak_bytes(device: str, report: Report) -> int | None:
    if device == "host":
        return report.run.peak_host_bytes
    return max((gpu.peak_live_bytes or 0 for gpu in report.gpus), default=None)


def _changes_at_peak(
    device: str, before: Report, after: Report, lines: list[HolderChange]
) -> Iterator[HolderChange]:
    """Yield the bytes of each layer, or each line outside a layer, at the two runs' peaks."""
    old_sizes = _sizes_at_peak(device, before)
    line_at = {line.after_place: line for line in lines}
    for (layer, place), held in _sizes_at_peak(device, after).items():
        if layer:
            name, expected_place = f"layer {layer}", None
        elif place in line_at:
            name, expected_place = line_at[place].name, line_at[place].before_place
        else:
            name, expected_place = "tensors", place
        old_place, old_bytes = _find_old_holder(old_sizes, layer, expected_place, held)
        yield HolderChange(
            name=name,
            before_place=old_place,
            after_place=place,
            before_bytes=old_bytes,
            after_bytes=held,
        )


def _find_old_holder(
    old_sizes: Counter[tuple[str | None, str]], layer: str | None, place: str | None, held: int
) -> tuple[str | None, int | None]:
    """Return a holder's place and size in the first run. A layer is found by its name alone."""
    for (old_layer, old_place), old_bytes in old_sizes.items():
        if old_layer == layer and (layer or old_place == place):
            return old_place, old_bytes
    # A line that an edit has only moved holds exactly as much as before.
    for (old_layer, old_place), old_bytes in old_sizes.items():
        if not old_layer and old_bytes == held:
            return old_place, old_bytes
    return None, None


def _sizes_at_peak(device: str, report: Report) -> Counter[tuple[str | None, str]]:
    """Map (layer, place) to the bytes held outside stages at the device's first listed peak."""
    sizes: Counter[tuple[str | None, str]] = Counter()
    peaks = [peak for peak in report.peaks if peak.device.startswith(device)]
    if peaks:
        for holder in peaks[0].holders:
            if holder.place and not holder.stage:
                sizes[holder.layer, holder.place] += holder.bytes
    return sizes


def _reason_to_doubt_fixes(before: Report, after: Report) -> str | None:
    """Return why a finding that is absent from the second run may not be fixed, or None."""
    if after.verdict == "inconclusive":
        return f"The second run cannot show that anything is fixed. {after.headline}"
    if before.verdict == "leak" and after.run.steps < _MIN_SHARE_OF_STEPS * before.run.steps:
        return (
            f"The second run made {counted(after.run.steps, 'step')}, and the first "
            f"{before.run.steps:,}. It may have been too short to show the leak."
        )
    return None


def _headline(findings: Sequence[FindingChange], before: Report, after: Report) -> str:
    counts = Counter(change.status for change in findings)
    summary = ", ".join(f"{count} {status.replace('-', ' ')}" for status, count in counts.items())
    text = f"{before.verdict} -> {after.verdict}: {summary or 'no findings'}."
    if before.run.peak_host_bytes and after.run.peak_host_bytes:
        text += f" Peak {size(before.run.peak_host_bytes)} -> {size(after.run.peak_host_bytes)}."
    return text


def _side(report: Report) -> Side:
    run = report.run
    return Side(verdict=report.verdict, steps=run.steps, peak_host_bytes=run.peak_host_bytes)


def _environment(report: Report) -> dict[str, str]:
    run = report.run
    found = {**report.environment, "arguments": " ".join(run.command[1:])}
    if run.limit_bytes:
        found["memory limit"] = size(run.limit_bytes)
    if run.changes:
        found["--try"] = ", ".join(attempt.change for attempt in run.changes)
    if report.gpus:
        found["GPUs"] = ", ".join(gpu.name or "unknown" for gpu in report.gpus)
    return found


def _differences(
    before: dict[str, str], after: dict[str, str]
) -> dict[str, tuple[str | None, str | None]]:
    names = dict.fromkeys((*before, *after))
    return {
        name: (before.get(name), after.get(name))
        for name in names
        if before.get(name) != after.get(name)
    }
