"""Decides whose memory is allocated but not resident, so that the accounts add up to RSS."""

from collections.abc import Collection, Sequence

from tfleak.analysis.model.timeline import Series, total


def untouched_parts(
    allocated: Sequence[Series], resident: Series, written: Collection[int] = ()
) -> dict[int, list[float]]:
    """Map the position of each series in `allocated` to its bytes that are not resident.

    A series that is always wholly resident is left out. `written` has the positions of those
    whose memory is written as soon as it is allocated.
    """
    parts: dict[int, list[float]] = {}
    untouched: dict[int, float] = {}  # at the current sample, with the newest allocation last
    for sample, allocated_in_all in enumerate(total(allocated, len(resident))):
        untouched = {
            position: min(size, allocated[position][sample])
            for position, size in untouched.items()
            if size > 0
        }
        change = max(allocated_in_all - resident[sample], 0) - sum(untouched.values())
        if change < 0:
            change = _mark_touched(untouched, change)
        if change > 0:
            _mark_untouched(untouched, change, allocated, sample, written)
        for position, size in untouched.items():
            if position not in parts:
                parts[position] = [0] * len(resident)
            parts[position][sample] = size
    return parts


def _mark_touched(untouched: dict[int, float], change: float) -> float:
    """Apply a negative `change` to `untouched`, and return what is left of the change.

    The newest allocations are assumed to be touched first.
    """
    for position in reversed(list(untouched)):
        touched = min(untouched[position], -change)
        untouched[position] -= touched
        change += touched
    return change


def _mark_untouched(
    untouched: dict[int, float],
    shortfall: float,
    allocated: Sequence[Series],
    sample: int,
    written: Collection[int],
) -> None:
    """Add `shortfall` bytes to `untouched`, for the series that most likely have them.

    Untouched pages appear when memory is allocated, so the series that have just risen come first,
    with the `written` ones last among them. Any rest goes to all the series in the order given.
    """
    sizes = [series[sample] for series in allocated]
    rises = sizes
    if sample:
        rises = [series[sample] - series[sample - 1] for series in allocated]
    risen = [position for position, rise in enumerate(rises) if rise > 0]
    risen.sort(key=lambda position: (position in written, -rises[position]))
    candidates = [(position, rises[position]) for position in risen]
    candidates.extend(enumerate(sizes))
    for position, at_most in candidates:
        taken = min(shortfall, at_most, sizes[position] - untouched.get(position, 0))
        if taken > 0:
            # Removing the key first moves it to the end, where the newest allocation belongs.
            untouched[position] = untouched.pop(position, 0) + taken
            shortfall -= taken
