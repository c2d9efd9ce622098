"""Places a Plot's contents in a chart of any size. templates/chart.svg writes them as SVG.

A position is a percentage of the chart's width or height, from its top left corner. The shapes
stretch with the page and the labels do not, and templates/page.js zooms by changing the same
percentages.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tfleak.render.plots import Plot, Series, round_ticks
from tfleak.report.words import size

_HEADROOM = 1.12
_GIB = 1024**3
_MIN_EPOCH_LABEL_GAP = 8  # percent of the width
# A finding's number is drawn on a band if there is this much room around it, in percent.
_BADGE_HALF_WIDTH = 1.5
_BADGE_HEIGHT = 4
_BADGE_POSITIONS = range(92, 6, -2)


@dataclass(frozen=True)
class Shape:
    """The outline of one series."""

    series: Series
    path: str


@dataclass(frozen=True)
class Label:
    """Text at a position. One on an axis has only that axis's coordinate."""

    text: str
    x: str = "0"
    y: str = "0"
    is_crowded: bool = False  # there is room for it only when the chart is zoomed


class Drawing:
    """The shapes and labels of one Plot."""

    def __init__(self, plot: Plot) -> None:
        self.plot = plot
        highest = plot.top
        if plot.limit and plot.shows_limit:
            highest = max(highest, plot.limit)
        self._top = round(highest * _HEADROOM)
        self._left = min(plot.xs)
        self._width = plot.right - self._left or 1

    def x(self, position: float) -> str:
        # Zooming magnifies this coordinate, so it has more digits.
        return _format(self._percent_across(position), 4)

    def y(self, byte_count: float) -> str:
        return _format(100 - 100 * byte_count / self._top, 2)

    def shapes(self) -> list[Shape]:
        """Put the highest band first, because each is filled down to zero. Lines go over them."""
        filled = []
        lines = []
        for series, edge in reversed(list(self.plot.layers())):
            pairs = zip(self.plot.xs, edge, strict=True)
            points = [(x, y) for x, y in pairs if y is not None]
            if not points:
                continue
            if series.style == "line":
                lines.append(Shape(series, self._path(points)))
            else:
                outline = [(points[0][0], 0), *points, (points[-1][0], 0)]
                filled.append(Shape(series, self._path(outline)))
        return filled + lines

    def forecast_line(self) -> str:
        return self._path([(point.x, point.likely) for point in self.plot.forecast])

    def forecast_range(self) -> str:
        high = [(point.x, point.high) for point in self.plot.forecast]
        low = [(point.x, point.low) for point in reversed(self.plot.forecast)]
        return self._path(high + low)

    def x_ticks(self) -> list[Label]:
        return [Label(text, x=self.x(position)) for position, text in self.plot.x_ticks]

    def y_ticks(self) -> list[Label]:
        return [Label(size(value), y=self.y(value)) for value in _size_ticks(self._top)]

    def epochs(self) -> list[Label]:
        """Return a label for the start of each epoch, if there are several."""
        labels = []
        last_shown = None
        for position, name in self.plot.epochs:
            if not self._left <= position <= max(self.plot.xs):
                continue
            percent = self._percent_across(position)
            is_crowded = last_shown is not None and percent - last_shown < _MIN_EPOCH_LABEL_GAP
            labels.append(Label(name, x=self.x(position), is_crowded=is_crowded))
            if not is_crowded:
                last_shown = percent
        return labels if len(labels) > 1 else []

    def badges(self) -> Iterator[Label]:
        """Yield the number of a finding in the middle of each band that has room for it."""
        below: Sequence[int | None] = [0] * len(self.plot.xs)
        for series, edge in self.plot.layers():
            if series.links:
                gaps = [self._gap_around(percent, below, edge) for percent in _BADGE_POSITIONS]
                percent, low, high = max(gaps, key=lambda gap: gap[2] - gap[1])
                if 100 * (high - low) / self._top >= _BADGE_HEIGHT:
                    yield Label(str(series.links[0].number), str(percent), self.y((low + high) / 2))
            if series.style != "line":
                below = edge

    def data(self) -> dict[str, object]:
        """Return what page.js needs to show values, and to label the axes of a zoomed view."""
        plot = self.plot
        positions = [*plot.xs, *(point.x for point in plot.forecast)]
        return {
            "xs": [float(self.x(position)) for position in positions],
            "measured": len(plot.xs),  # the rest of the samples are the forecast's
            "moments": [*plot.moments, *(point.moment for point in plot.forecast)],
            "values": [series.values for series in plot.legend],
            "main": plot.legend.index(plot.main_series),
            "top": self._top,
            "headroom": _HEADROOM,
            "axis": {
                "left": self._left,
                "width": self._width,
                "first": plot.axis.first,
                "last": plot.axis.last,
                "unit": plot.axis.seconds or 1,
                "isTime": plot.axis.seconds is not None,
            },
        }

    def _percent_across(self, position: float) -> float:
        return 100 * (position - self._left) / self._width

    def _path(self, points: Sequence[tuple[float, int]]) -> str:
        """Return SVG path data, without the points in the middle of a level stretch."""
        ys = [self.y(y) for _, y in points]
        pairs = []
        for index, (x, _) in enumerate(points):
            is_level = 0 < index < len(ys) - 1 and ys[index - 1] == ys[index] == ys[index + 1]
            if not is_level:
                pairs.append(f"{self.x(x)},{ys[index]}")
        return "M" + " ".join(pairs)

    def _gap_around(
        self, percent: int, below: Sequence[int | None], above: Sequence[int | None]
    ) -> tuple[int, int, int]:
        """Return the position, with the lowest and highest bytes that are between two edges."""
        xs = self.plot.xs
        start = self._left + (percent - _BADGE_HALF_WIDTH) * self._width / 100
        end = self._left + (percent + _BADGE_HALF_WIDTH) * self._width / 100
        if end > xs[-1]:  # it is in the forecast
            return percent, 0, 0
        near = slice(bisect_right(xs, start) - 1, bisect_left(xs, end) + 1)
        low = max(value or 0 for value in below[near])
        high = min(value or 0 for value in above[near])
        return percent, low, high


def _format(percent: float, digits: int) -> str:
    return f"{percent:.{digits}f}".rstrip("0").rstrip(".")


def _size_ticks(max_bytes: int) -> list[int]:
    """Return ticks that are round in the largest unit of which the axis spans at least three."""
    unit = 1
    for power in range(6):
        if 3 * 1024**power <= max_bytes:
            unit = 1024**power
    if unit == 1024**2 and max_bytes > _GIB:
        # These labels will be written in GiB, so round numbers of MiB would not look round.
        return list(range(0, max_bytes, _GIB // 2))
    return [tick * unit for tick in round_ticks(0, max_bytes / unit)]
