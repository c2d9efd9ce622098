"""Decides what the charts of a comparison show: the memory of two runs on the same axes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from tfleak.render import wording
from tfleak.render.links import host_links
from tfleak.render.plots import Plot, Series, has_enough_steps, step_axis, step_unit, time_axis
from tfleak.report import History, Report

_T = TypeVar("_T")
_Curve = dict[float, int]  # bytes by step, or by seconds
_SIDES = ("before", "after")


def overlays(before: Report, after: Report) -> list[Plot]:
    """Return a plot of both runs' RAM, and one of the tensors on their most important GPUs."""
    reports = dict(zip(_SIDES, (before, after), strict=True))
    plots = (_host_overlay(reports), _gpu_overlay(reports))
    return [plot for plot in plots if plot]


def _host_overlay(reports: Mapping[str, Report]) -> Plot | None:
    """Plot each run's total, and what its findings hold. Use time unless their steps are alike."""
    histories = {side: report.history for side, report in reports.items() if report.history}
    has_steps = all(has_enough_steps(history) for history in histories.values())
    unit = _common(history.step_unit for history in histories.values()) if has_steps else None
    curves = {}
    for side, history in histories.items():
        positions = history.steps if unit else history.seconds
        curves[f"{side}, in all", side] = _curve(positions, history.total_bytes)
        held = _held_by_findings(reports[side], history)
        if held:
            curves[f"{side}, in holders with a finding", f"{side} held"] = _curve(positions, held)
    limit = _common(report.run.limit_bytes for report in reports.values())
    return _plot("Host memory (RAM)", curves, unit, limit, "limit")


def _held_by_findings(report: Report, history: History) -> list[int]:
    """Return the sum of the bands that belong to findings, or [] if there are none."""
    links = host_links(report, history)
    bands = [band.bytes for band in history.bands if band.file and band.key in links]
    return [sum(column) for column in zip(*bands, strict=True)]


def _gpu_overlay(reports: Mapping[str, Report]) -> Plot | None:
    curves = {}
    capacities = []
    for side, report in reports.items():
        for gpu in wording.gpus_by_priority(report)[:1]:
            steps = [point.step for point in gpu.steps]
            live = [point.peak_live_bytes or point.live_bytes for point in gpu.steps]
            if any(live):
                curves[f"{side}, on {wording.gpu_title(gpu)}", side] = _curve(steps, live)
                capacities.append(gpu.total_bytes)
    unit = _common(map(step_unit, reports.values())) or "step"
    return _plot("Tensors in use on the GPU", curves, unit, _common(capacities), "capacity")


def _curve(positions: Sequence[float], values: Sequence[int | None]) -> _Curve:
    """Return the highest known value at each position."""
    curve: _Curve = {}
    for position, value in zip(positions, values, strict=True):
        if value is not None:
            curve[position] = max(value, curve.get(position, value))
    return curve


def _common(values: Iterable[_T]) -> _T | None:
    """Return the value if both runs have the same one."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def _plot(
    title: str,
    curves: Mapping[tuple[str, str], _Curve],
    unit: str | None,
    limit: int | None,
    limit_name: str,
) -> Plot | None:
    """Plot curves, which are keyed by label and colour. Return None if they are too short.

    `unit` is the word for a step, or None if the curves are by time.
    """
    xs = sorted({position for curve in curves.values() for position in curve})
    if len(xs) < 2:
        return None
    series = []
    for (label, colour), curve in reversed(list(curves.items())):
        values = tuple(curve.get(x) for x in xs)
        series.append(Series(label, colour, values, "line" if colour in _SIDES else "area"))
    if unit:
        axis, ticks = step_axis([int(x) for x in xs], unit)
        moments = [f"{unit} {x:,}" for x in xs]
    else:
        axis, ticks = time_axis(xs)
        moments = [f"after {x:,.1f} s" for x in xs]
    return Plot(
        title=title,
        xs=tuple(xs),
        moments=tuple(moments),
        axis=axis,
        x_ticks=tuple(ticks),
        series=tuple(series),
        limit=limit,
        limit_name=limit_name,
        epochs=(),
    )
