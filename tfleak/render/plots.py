"""Decides what each chart shows, in the chart's own units. drawing.py lays that out."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property, partial
from math import ceil, inf
from typing import Literal, NamedTuple

from tfleak.render import tables, wording
from tfleak.render.links import Link, gpu_links, host_links
from tfleak.report import Band, ForecastPoint, GpuRow, History, Report
from tfleak.report.words import duration, size

_MAX_GPU_PLOTS = 4
_MAX_TICKS = 6
# From these steps on, the axis counts in thousands or millions, to keep its labels short.
_MIN_STEP_IN_THOUSANDS, _MIN_STEP_IN_MILLIONS = 20_000, 5_000_000
_MIN_STEPS_FOR_STEP_AXIS = 4
_MAX_PLAIN_SECONDS = 600  # a later time is written as hours, minutes and seconds
_MAX_LIMIT_RATIO = 1.7  # drawing a limit further above the data than this would flatten the data
_MAX_FORECAST_RATIO = 3  # so would a forecast that is further above it than this
# The width for the time before the first step, and after the last, as a fraction of all the steps.
_MIN_MARGIN = 0.05
_MAX_MARGIN = 0.2
_TICKED_FRACTION = 0.9  # of the measured part. A later label would run into the forecast's first
_MIN_VISIBLE_FRACTION = 0.003  # of the plot's height
_MIN_SWING_RATIO = 1.25  # of a GPU's live tensors within a step to those between steps
# From the bottom of the stack. Any other part goes on top.
_STACK_ORDER = (
    "files",
    "imports",
    "pool_index",
    "lines",
    "stages",
    "other_processes",
    "allocator_slack",
)

Mark = tuple[float, str]  # a position on an axis, and its label


class Prediction(NamedTuple):
    """The forecast's range of bytes at one position on the x axis."""

    x: float
    low: int
    likely: int
    high: int
    moment: str


@dataclass(frozen=True)
class Axis:
    """The scale of a chart's x axis."""

    title: str
    # Only between these is a position a step or a time. Set-up and the forecast are outside them.
    first: float
    last: float
    seconds: int | None = None  # in the unit of the labels, if the axis is of time


@dataclass(frozen=True)
class Series:
    """One labelled set of values in a chart, with a value for each x."""

    label: str
    colour: str  # a class in chart.css
    values: tuple[int | None, ...]
    # A band is stacked on those before it. An area or a line is not.
    style: Literal["band", "area", "line"] = "band"
    known_peak: int | None = None  # the true peak, which may have come between two values
    source: str | None = None
    file: str | None = None
    line: int | None = None
    links: tuple[Link, ...] = ()

    @property
    def peak(self) -> int:
        return self.known_peak or max((value or 0 for value in self.values), key=abs)

    @property
    def first_finding(self) -> float:
        """The number of the most serious finding whose memory it has, or infinity."""
        return self.links[0].number if self.links else inf


Layer = tuple[Series, Sequence[int | None]]  # a series, and the height of its upper edge at each x


@dataclass(frozen=True)
class Plot:
    """All that one chart shows: its axes, series, limit, epochs and forecast."""

    title: str
    xs: tuple[float, ...]
    moments: tuple[str, ...]  # each x in words
    axis: Axis
    x_ticks: tuple[Mark, ...]
    series: tuple[Series, ...]  # bottom first
    limit: int | None
    limit_name: str
    epochs: tuple[Mark, ...]
    forecast: tuple[Prediction, ...] = ()

    def layers(self) -> Iterator[Layer]:
        """Yield each series with its upper edge, which for a band includes the bands below it."""
        top = [0] * len(self.xs)
        for series in self.series:
            if series.style == "band":
                top = [below + (own or 0) for below, own in zip(top, series.values, strict=True)]
                yield series, top
            else:
                yield series, series.values

    @cached_property
    def highest(self) -> int:
        """The highest measured value, or 1 if that is more."""
        highest = 1
        for _, edge in self.layers():
            for value in edge:
                highest = max(highest, value or 0)
        return highest

    @property
    def top(self) -> int:
        """The highest value, measured or forecast."""
        return max([self.highest, *(point.high for point in self.forecast)])

    @property
    def right(self) -> float:
        """The end of the x axis."""
        return self.forecast[-1].x if self.forecast else max(self.xs)

    @cached_property
    def legend(self) -> list[Series]:
        """The series from top to bottom, without the bands that are too thin to see."""
        entries = []
        if self.forecast:
            # The forecast's values come after one for each x.
            measured = (None,) * len(self.xs)
            _, lows, likely, highs, _ = zip(*self.forecast, strict=True)
            entries.append(Series("forecast", "ahead", measured + likely, "line"))
            entries.append(Series("top of its range", "range", measured + highs, "area"))
            entries.append(Series("bottom of its range", "range", measured + lows, "area"))
        for series in reversed(self.series):
            is_visible = series.peak >= _MIN_VISIBLE_FRACTION * self.highest
            if series.style != "band" or is_visible or series.links:
                entries.append(series)
        return entries

    @property
    def main_series(self) -> Series:
        """The largest series of the most serious finding, or else the largest of all."""
        measured = [series for series in self.legend if series in self.series]
        return min(measured, key=lambda series: (series.first_finding, -series.peak))

    @property
    def shows_limit(self) -> bool:
        """Whether the limit is near enough to the data to be drawn as a line."""
        return bool(self.limit and self.limit <= _MAX_LIMIT_RATIO * self.top)

    @property
    def limit_label(self) -> str | None:
        if not self.limit:
            return None
        label = f"{self.limit_name} {size(self.limit)}"
        if self.shows_limit:
            return label
        ratio = self.limit / self.top
        times = f"{ratio:.1f}" if ratio < 10 else f"{ratio:,.0f}"
        return f"\N{UPWARDS ARROW} {label}, {times} times the peak"


def plots(report: Report) -> list[Plot]:
    """Return the plots of host memory, followed by those of the most important GPUs."""
    history = report.history
    host_plots = []
    if history and len(set(history.seconds)) > 1:
        host_plots = _host_plots(report, history)
    gpu_plots = []
    for gpu in wording.gpus_by_priority(report):
        if plot := _gpu_plot(report, gpu):
            gpu_plots.append(plot)
        if len(gpu_plots) == _MAX_GPU_PLOTS:
            break
    return host_plots + gpu_plots


def has_enough_steps(history: History) -> bool:
    return len(set(history.steps)) >= _MIN_STEPS_FOR_STEP_AXIS


def _host_plots(report: Report, history: History) -> list[Plot]:
    """Return the plot of host memory. A forecast that would flatten its bands gets a second one."""
    plot = _host_plot(report, history, with_forecast=True)
    if plot.top <= _MAX_FORECAST_RATIO * plot.highest:
        return [plot]
    totals = tuple(series for series in plot.series if series.style == "line")
    forecast = replace(plot, title=f"{plot.title}, forecast", series=totals, epochs=())
    return [_host_plot(report, history, with_forecast=False), forecast]


def _host_plot(report: Report, history: History, with_forecast: bool) -> Plot:
    """Return the plot of host memory: by step if there were enough steps, and else by time."""
    by_step = has_enough_steps(history)
    unit = history.step_unit
    epochs: list[Mark]
    if by_step:
        xs = _step_positions(history)
        axis, ticks = step_axis(history.steps, unit)
        epochs = _epochs_by_step(history)
    else:
        xs = history.seconds
        axis, ticks = time_axis(xs)
        epochs = [(start.seconds, str(start.epoch)) for start in history.epochs]

    ahead = report.forecast.ahead if report.forecast and with_forecast else []
    forecast, forecast_ticks = _forecast_and_ticks(ahead, xs, by_step, unit)
    if forecast_ticks:
        # The measured part now has half the width. Thin its ticks, and keep them off the boundary.
        stride = 1 + len(ticks) // 4
        start = history.steps[0] if by_step else history.seconds[0]
        last_tick = start + _TICKED_FRACTION * (xs[-1] - start)
        ticks = [(x, label) for x, label in ticks[::stride] if x < last_tick]
        ticks += forecast_ticks

    title = "Host memory (RAM)"
    if report.shown_rank is not None:
        title += f", rank {report.shown_rank}"
    total = Series("in all", "total", tuple(history.total_bytes), "line")
    return Plot(
        title=title,
        xs=tuple(xs),
        moments=tuple(map(partial(_describe_moment, unit), history.steps, history.seconds)),
        axis=axis,
        x_ticks=tuple(ticks),
        series=(*_band_series(report, history), total),
        limit=report.run.limit_bytes,
        limit_name="limit",
        epochs=tuple(epochs),
        forecast=tuple(forecast),
    )


def _describe_moment(unit: str, step: int, seconds: float) -> str:
    time = f"{seconds:.1f} s" if seconds < _MAX_PLAIN_SECONDS else timedelta(seconds=round(seconds))
    return f"{unit} {step:,}, after {time}" if step else f"after {time}"


def _epochs_by_step(history: History) -> list[Mark]:
    return [(start.step, str(start.epoch)) for start in history.epochs]


def _forecast_and_ticks(
    points: Sequence[ForecastPoint], xs: Sequence[float], by_step: bool, unit: str
) -> tuple[list[Prediction], list[Mark]]:
    """Place the forecast after the measured part, and as wide as that, however long it lasts."""
    if not points or (by_step and points[-1].step is None):
        return [], []
    last = len(points) - 1
    spacing = (xs[-1] - xs[0]) / last
    forecast = []
    for index, point in enumerate(points):
        x = xs[-1] + index * spacing
        when = f"{unit} {point.step or 0:,}" if by_step else duration(point.seconds)
        sizes = (point.low_bytes, point.bytes, point.high_bytes)
        forecast.append(Prediction(x, *sizes, f"forecast for {when}"))
    ticks = []
    for index in (0, last):
        if by_step:
            ticks.append((forecast[index].x, f"{points[index].step or 0:,}"))
        elif index > 0:
            ticks.append((forecast[index].x, duration(points[index].seconds)))
    return forecast, ticks


def _band_series(report: Report, history: History) -> Iterator[Series]:
    """Yield a series for each band of host memory, from the bottom of the stack to the top."""
    sources = wording.source_by_location(report)
    links = host_links(report, history)

    # The history has the most important band first. It gets the strongest colour, and goes on top
    # of the other bands of its part.
    def stack_position(entry: tuple[int, Band]) -> tuple[int, int]:
        index, band = entry
        level = _STACK_ORDER.index(band.part) if band.part in _STACK_ORDER else len(_STACK_ORDER)
        return level, -index

    for index, band in sorted(enumerate(history.bands), key=stack_position):
        yield Series(
            label=wording.band_label(band, history),
            colour=f"holder-{index}" if band.file else band.part,
            values=tuple(band.bytes),
            source=sources.get((band.file, band.line)) if band.file else None,
            file=band.file,
            line=band.line,
            links=tuple(links.get(band.key, ())),
        )


def _step_positions(history: History) -> list[float]:
    """Return the position of each sample on an axis of steps.

    The samples of one step share its width. Set-up and the end of the job get extra width, since
    much is often allocated there.
    """
    steps = history.steps
    setup_width = _margin_width(history, steps[0])
    end_width = _margin_width(history, steps[-1])
    samples_in_step = Counter(steps)
    samples_placed: Counter[int] = Counter()
    positions = []
    for step in steps:
        fraction = samples_placed[step] / samples_in_step[step]
        samples_placed[step] += 1
        if step == 0:
            positions.append(1 - (1 - fraction) * setup_width)
        elif step == steps[-1]:
            positions.append(step + fraction * end_width)
        else:
            positions.append(step + fraction)
    return positions


def _margin_width(history: History, step: int) -> float:
    """Return how many steps wide to draw the first or last step, by its share of the time."""
    steps, seconds = history.steps, history.seconds
    times = [time for sample_step, time in zip(steps, seconds, strict=True) if sample_step == step]
    share = (times[-1] - times[0]) / (seconds[-1] - seconds[0] or 1)
    clamped_share = min(max(share, _MIN_MARGIN), _MAX_MARGIN)
    return max(clamped_share * (steps[-1] - steps[0]), 1)


def _gpu_plot(report: Report, gpu: GpuRow) -> Plot | None:
    """Return the plot of one GPU, or None if too little was measured."""
    if len(gpu.steps) < 2:
        return None
    series = _gpu_series(gpu)
    if not series:
        return None
    links = gpu_links(report, gpu, [one.colour for one in series])
    steps = [point.step for point in gpu.steps]
    unit = step_unit(report)
    axis, ticks = step_axis(steps, unit)
    history = report.history
    epochs = _epochs_by_step(history) if history and history.steps[-1] else []
    return Plot(
        title=wording.gpu_title(gpu),
        xs=tuple(steps),
        moments=tuple(f"{unit} {step:,}" for step in steps),
        axis=axis,
        x_ticks=tuple(ticks),
        series=tuple(replace(one, links=tuple(links.get(one.colour, ()))) for one in series),
        limit=gpu.total_bytes,
        limit_name="capacity",
        epochs=tuple(epochs),
    )


def _gpu_series(gpu: GpuRow) -> list[Series]:
    """Return the GPU's series that have any data, from live tensors up to the whole device."""
    device_label, job_label, live_label = tables.GPU_COLUMNS
    between_steps = tuple(point.live_bytes for point in gpu.steps)
    within_steps = tuple(point.peak_live_bytes for point in gpu.steps)
    job = tuple(point.process_bytes for point in gpu.steps)
    device = tuple(point.device_bytes for point in gpu.steps)

    # Most of a step's tensors are gone again by the time that the next step begins.
    swings_within_steps = any(
        (point.peak_live_bytes or 0) > _MIN_SWING_RATIO * (point.live_bytes or 0)
        for point in gpu.steps[1:]
    )
    if swings_within_steps:
        candidates = [
            Series(f"{live_label} between steps", "live", between_steps, "area"),
            Series(f"{live_label} within a step", "within", within_steps, "area"),
        ]
    else:
        candidates = [Series(live_label, "live", between_steps, "area", gpu.peak_live_bytes)]
    candidates.append(Series(job_label, "job", job, "area", gpu.peak_process_bytes))
    candidates.append(Series(device_label, "device", device, "area", gpu.peak_device_bytes))
    return [series for series in candidates if any(series.values)]


def round_ticks(low: float, high: float) -> list[int]:
    """Return a few whole numbers from `low` to `high`, spaced by 1, 2 or 5 times a power of ten."""
    gaps = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    gap = next(gap for gap in gaps if (high - low) / gap < _MAX_TICKS)
    return list(range(ceil(low / gap) * gap, int(high) + 1, gap))


def step_unit(report: Report) -> str:
    """Return the report's word for a step, such as "request"."""
    return report.history.step_unit if report.history else "step"


def step_axis(steps: Sequence[int], unit: str) -> tuple[Axis, list[Mark]]:
    """Return an axis of steps, which `unit` names, and its ticks."""
    if steps[-1] >= _MIN_STEP_IN_MILLIONS:
        scale, suffix = 1_000_000, "M"
    elif steps[-1] >= _MIN_STEP_IN_THOUSANDS:
        scale, suffix = 1000, "k"
    else:
        scale, suffix = 1, ""
    ticks: list[Mark] = []
    for step in round_ticks(min(steps), max(steps)):
        ticks.append((step, f"{step / scale:,g}{suffix}" if step else "0"))
    return Axis(unit, min(steps), max(steps)), ticks


def time_axis(seconds: Sequence[float]) -> tuple[Axis, list[Mark]]:
    """Return an axis of time in a unit that suits its length, and its ticks."""
    start, end = seconds[0], seconds[-1]
    for unit, length in (("hours", 3600), ("minutes", 60), ("seconds", 1)):
        if end - start >= 3 * length:
            values = round_ticks(start / length, end / length)
            ticks: list[Mark] = [(value * length, f"{value:g}") for value in values]
            return Axis(unit, start, end, length), ticks
    tenths = round_ticks(start / 0.1, end / 0.1)
    return Axis("seconds", start, end, 1), [(tenth * 0.1, f"{tenth * 0.1:g}") for tenth in tenths]
