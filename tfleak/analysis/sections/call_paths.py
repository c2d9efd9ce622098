"""Splits each device's memory by call path, at the sample where the device was fullest."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tfleak.analysis.accounts.account import Account, Holder
from tfleak.analysis.accounts.breakdown import Breakdown
from tfleak.analysis.model import libraries
from tfleak.analysis.sections.memory import find_peak_sample
from tfleak.report.call_paths import CallPath, PathFrame


def describe(main: Breakdown | None, breakdowns: Sequence[Breakdown]) -> list[CallPath]:
    """Return the paths of RAM, which add up to the peak of `main`, and then those of each GPU."""
    paths = _host_paths(main, breakdowns) if main else []
    for breakdown in breakdowns:
        if breakdown.space.pool:
            live = breakdown.in_use[0]
            fullest = live.index(max(live))
            for account in breakdown.accounts:
                paths += _paths_of(account, account.resident[fullest])
    return paths


def _host_paths(main: Breakdown, breakdowns: Sequence[Breakdown]) -> list[CallPath]:
    peak = find_peak_sample(main)
    paths: list[CallPath] = []
    for account in main.accounts:
        held = account.resident[peak]
        if account.holder is Holder.PEERS:
            # These processes have breakdowns of their own, which give their lines and stages.
            time = main.space.process.timeline.times[peak]
            for path in _paths_of_peers(main, breakdowns, time):
                share = min(path.bytes, round(held))
                if share > 0:
                    paths.append(replace(path, bytes=share))
                    held -= share
        paths += _paths_of(account, held)
    return paths


def _paths_of_peers(
    main: Breakdown, breakdowns: Sequence[Breakdown], time: float
) -> Iterator[CallPath]:
    """Yield the lines and stages of the other processes that were alive at a time."""
    for breakdown in breakdowns:
        process = breakdown.space.process
        times = process.timeline.times
        if breakdown is main or breakdown.space.pool or time < times[0]:
            continue
        if process.has_exited and time > times[-1]:
            continue
        sample = bisect_right(times, time) - 1
        for account in breakdown.accounts:
            if account.call:
                yield from _paths_of(account, account.resident[sample])


def _paths_of(account: Account, held: float) -> Iterator[CallPath]:
    """Yield an account's path, or one for each native stack under which it was seen to allocate."""
    process, pool = account.space.process, account.space.pool
    python_frames = _python_frames(account)
    stacks = process.stacks.get(account.line.id) if account.line and not pool else None
    votes = stacks.votes if stacks and any(stacks.votes.values()) else {(): 1}
    all_votes = sum(votes.values())
    for stack, count in votes.items():
        share = round(held * count / all_votes)
        if share <= 0:
            continue
        native_frames = [PathFrame(f"{frame.function} [{frame.library}]") for frame in stack]
        yield CallPath(
            device=pool.label if pool else "host",
            pid=process.pid,
            part=account.part,
            frames=(*native_frames, *python_frames),
            bytes=share,
        )


def _python_frames(account: Account) -> list[PathFrame]:
    """Return an account's stage, its libraries' frames and the user's frames, innermost first."""
    if account.library:
        return [PathFrame(f"the pool of {account.library}")]
    call = account.call
    if call is None:
        return []
    process = account.space.process
    frames = [PathFrame(f"tf.data {account.stage.name}")] if account.stage else []
    library_path = call.library_path or []
    if account.line:
        library_path = libraries.path_of_bytes(process.timeline, account.line.id)
    for record in library_path:
        file = libraries.library_file(record)
        frames.append(PathFrame(record.frame.function, file, record.frame.line))
    for frame in call.frames:
        # The ledger does not record the names of the user's functions.
        frames.append(PathFrame(frame.source, process.locations.file(frame), frame.line))
    return frames
