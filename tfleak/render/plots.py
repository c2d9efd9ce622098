"""What each chart shows, in the chart's own units. drawing.py turns that into SVG."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from math import ceil

from tfleak.render import cells, tables
from tfleak.report import Band, GpuRow, History, Report
from tfleak.report.words import duration, size

_MOST_GPUS = 4
_FEWEST_STEPS = 4
_NEAR = 1.7  # a limit further above the data than this would flatten it
_SIDE_SHARES = (0.05, 0.2)  # of the steps' width, for what comes before and after them
_THINNEST = 0.003
_SWING = 1.25
_STACK = ("files", "imports", "pool_index", "lines", "stages", "other_processes", "allocator_slack")

Mark = tuple[float, str]
Ahead = tuple[float, int, int, int]  # a place, and the low, likely and high bytes


@dataclass(frozen=True)
class Series:
    label: str
    colour: str  # a class in chart.css
    values: tuple[int | None, ...]
    shape: str = "band"  # stacked on those before it; or an area, or a line
    known_peak: int | None = None  # if it came between the values
    source: str | None = None

    @property
    def peak(self) -> int:
        return self.known_peak or max((value or 0 for value in self.values), key=abs)


@dataclass(frozen=True)
class Plot:
    title: str
    xs: tuple[float, ...]
    x_ticks: tuple[Mark, ...]
    x_title: str
    series: tuple[Series, ...]  # bottom first
    limit: int | None
    limit_name: str
    epochs: tuple[Mark, ...]
    ahead: tuple[Ahead, ...] = ()  # the forecast

    def layers(self) -> Iterator[tuple[Series, Sequence[int | None]]]:
        """Each series with its edge."""
        top = [0] * len(self.xs)
        for series in self.series:
            if series.shape != "band":
                yield series, series.values
            else:
                top = [below + (own or 0) for below, own in zip(top, series.values, strict=True)]
                yield series, top

    @cached_property
    def highest(self) -> int:
        edges = [value or 0 for _, edge in self.layers() for value in edge]
        return max(*edges, 1)

    @property
    def top(self) -> int:
        return max([self.highest, *(high for *_, high in self.ahead)])

    @property
    def right(self) -> float:
        return self.ahead[-1][0] if self.ahead else max(self.xs)

    @property
    def legend(self) -> list[Series]:
        """Top first, as they are drawn, without the bands that are too thin to see."""
        least = _THINNEST * self.highest
        drawn = [s for s in reversed(self.series) if s.shape != "band" or s.peak >= least]
        if not self.ahead:
            return drawn
        _, lows, likely, highs = zip(*self.ahead, strict=True)
        extent = f"its range, from {size(max(lows))} to"
        return [
            Series("forecast", "ahead", likely, "line"),
            Series(extent, "range", highs, "area"),
            *drawn,
        ]

    @property
    def shows_limit(self) -> bool:
        return bool(self.limit and self.limit <= _NEAR * self.top)

    @property
    def limit_label(self) -> str | None:
        if not self.limit:
            return None
        label = f"{self.limit_name} {size(self.limit)}"
        times = self.limit / self.top
        far = f"{times:.1f}" if times < 10 else f"{times:,.0f}"
        return label if self.shows_limit else f"\N{UPWARDS ARROW} {label}, {far} times the peak"


def plots(report: Report) -> list[Plot]:
    """The host's, then the GPUs' that matter most."""
    history = report.history
    host = [_host(report, history)] if history and len(set(history.seconds)) > 1 else []
    gpus = (_gpu(gpu, history) for gpu in cells.gpus_by_weight(report) if len(gpu.steps) > 1)
    return [*host, *islice(filter(None, gpus), _MOST_GPUS)]


def _host(report: Report, history: History) -> Plot:
    by_step = len(set(history.steps)) >= _FEWEST_STEPS
    xs = _step_places(history) if by_step else history.seconds
    total = Series("in all", "total", tuple(history.total_bytes), "line")
    rank = "" if report.shown_rank is None else f", rank {report.shown_rank}"
    marks, x_title = (_step_ticks(history.steps), "step") if by_step else _time_ticks(xs)
    ahead, later = _ahead(report, xs, by_step)
    if later:
        marks = [*(m for m in marks[:: 1 + len(marks) // 4] if m[0] < 0.9 * xs[-1]), *later]
    return Plot(
        ahead=ahead,
        title=f"Host memory (RAM){rank}",
        xs=tuple(xs),
        x_ticks=tuple(marks),
        x_title=x_title,
        series=(*_bands(report, history), total),
        limit=report.run.limit_bytes,
        limit_name="limit",
        epochs=tuple((e.step if by_step else e.seconds, str(e.epoch)) for e in history.epochs),
    )


def _ahead(
    report: Report, xs: Sequence[float], by_step: bool
) -> tuple[tuple[Ahead, ...], list[Mark]]:
    """However long it is, the rest of the job is drawn as wide as what was seen. With its ticks."""
    points = report.forecast.ahead if report.forecast else []
    if not points or (by_step and points[-1].step is None):
        return (), []
    width, last = (xs[-1] - xs[0]) / (len(points) - 1), len(points) - 1
    ahead = tuple(
        (xs[-1] + n * width, point.low_bytes, point.bytes, point.high_bytes)
        for n, point in enumerate(points)
    )
    labels = {
        n: f"{points[n].step or 0:,}" if by_step else duration(points[n].seconds)
        for n in (0, last // 2, last)
    }
    return ahead, [(ahead[n][0], label) for n, label in labels.items() if n or by_step]


def _bands(report: Report, history: History) -> Iterator[Series]:
    sources = cells.sources(report)

    def order(entry: tuple[int, Band]) -> tuple[int, int]:
        return (*_STACK, entry[1].part).index(entry[1].part), -entry[0]

    # They come in the order of their weight: the first gets the strongest colour, and goes on top.
    for number, band in sorted(enumerate(history.bands), key=order):
        name, values = cells.band_name(band, history), tuple(band.bytes)
        if band.file:
            yield Series(
                name, f"holder-{number}", values, source=sources.get((band.file, band.line))
            )
        else:
            yield Series(name, band.part, values)


def _step_places(history: History) -> list[float]:
    """The samples of one step share its width. Set-up and the end get some of their own, since
    much is often allocated there."""
    steps, seconds = history.steps, history.seconds
    totals = Counter(steps)
    seen: Counter[int] = Counter()

    def width(step: int) -> float:
        times = [time for at, time in zip(steps, seconds, strict=True) if at == step]
        share = (times[-1] - times[0]) / (seconds[-1] - seconds[0] or 1)
        return max(min(max(share, _SIDE_SHARES[0]), _SIDE_SHARES[1]) * steps[-1], 1)

    before, after = width(steps[0]), width(steps[-1])
    places = []
    for step in steps:
        through = seen[step] / totals[step]
        seen[step] += 1
        if step == 0:
            places.append(1 - (1 - through) * before)
        else:
            places.append(step + through * (after if step == steps[-1] else 1))
    return places


def _gpu(gpu: GpuRow, history: History | None) -> Plot | None:
    steps = [point.step for point in gpu.steps]
    device, job, live = tables.GPU_COLUMNS
    within = tuple(p.peak_live_bytes for p in gpu.steps)
    # Most of a step's tensors are gone again by the time that the next begins.
    swings = any((p.peak_live_bytes or 0) > _SWING * (p.live_bytes or 0) for p in gpu.steps[1:])
    between = tuple(p.live_bytes for p in gpu.steps)
    series = [
        Series(
            device,
            "device",
            tuple(p.device_bytes for p in gpu.steps),
            "area",
            gpu.peak_device_bytes,
        ),
        Series(
            job, "job", tuple(p.process_bytes for p in gpu.steps), "area", gpu.peak_process_bytes
        ),
        Series(f"{live} within a step", "within", within if swings else (), "area"),
        Series(f"{live} between steps", "live", between, "area")
        if swings
        else Series(live, "live", between, "area", gpu.peak_live_bytes),
    ]
    series = [each for each in series if any(each.values)]
    if not series:
        return None
    return Plot(
        title=cells.gpu_title(gpu),
        xs=tuple(steps),
        x_ticks=tuple(_step_ticks(steps)),
        x_title="step",
        series=tuple(reversed(series)),
        limit=gpu.total_bytes,
        limit_name="capacity",
        epochs=tuple((e.step, str(e.epoch)) for e in history.epochs)
        if history and history.steps[-1]
        else (),
    )


def ticks(low: float, high: float, most: int) -> list[int]:
    """Round whole numbers."""
    gaps = (digit * 10**power for power in count() for digit in (1, 2, 5))
    gap = next(gap for gap in gaps if (high - low) / gap < most)
    return list(range(ceil(low / gap) * gap, int(high) + 1, gap))


def _step_ticks(steps: Sequence[int]) -> list[Mark]:
    scale, suffix = (
        (10**6, "M") if steps[-1] >= 5e6 else (1000, "k") if steps[-1] >= 2e4 else (1, "")
    )
    chosen = ticks(min(steps), max(steps), 6)
    return [(step, f"{step / scale:,g}{suffix if step else ''}") for step in chosen]


def _time_ticks(seconds: Sequence[float]) -> tuple[list[Mark], str]:
    span = seconds[-1] - seconds[0]
    units = (("hours", 3600), ("minutes", 60), ("seconds", 1))
    name, length = next((unit for unit in units if span >= 3 * unit[1]), ("seconds", 0.1))
    chosen = ticks(seconds[0] / length, seconds[-1] / length, 6)
    return [(n * length, f"{n * min(length, 1):g}") for n in chosen], name
