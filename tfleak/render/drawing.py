"""Draws a Plot with pygal, as SVG with no script, link or style. chart.css colours it."""

import functools
import re
from collections.abc import Callable, Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import pygal
from markupsafe import Markup

from tfleak.render import wording
from tfleak.render.plots import Layer, Mark, Plot, round_ticks
from tfleak.report.words import size

WIDTH = 720
HEIGHT = 390
_HEADROOM = 1.12
_MAX_EPOCH_LABELS = 16
_GIB = 1024**3
_DIGITS_AFTER_TENTHS = re.compile(r"(?<=\.\d)\d+")
_NUMBER = re.compile(r"-?[\d.]+")

_Scale = Callable[[float], float]  # converts from a plot's own units to pixels


@functools.lru_cache(maxsize=8)  # report.html and report.svg have the same charts
def draw(plot: Plot) -> Markup:
    """Return the contents of an <svg> element of WIDTH by HEIGHT pixels."""
    highest = plot.top
    if plot.limit and plot.shows_limit:
        highest = max(highest, plot.limit)
    y_max = round(highest * _HEADROOM)
    x_min = min(plot.xs)

    chart = _empty_chart(plot, y_max)
    layers = _painting_order(plot)
    for series, edge in layers:
        points = [(x, y) for x, y in zip(plot.xs, edge, strict=True) if y is not None]
        chart.add("", points, fill=series.style != "line")
    # This diagonal is removed again. Where pygal puts its ends reveals the scale of each axis.
    chart.add("", [(x_min, 0), (plot.right, y_max)])

    area = _extract_plot_area(chart.render())
    *groups, diagonal = (child for child in area if child.get("class", "").startswith("series"))
    area.remove(diagonal)
    for group, (series, _) in zip(groups, layers, strict=True):
        group.set("class", f"series {series.colour}")
        for path in group:
            path.set("d", _DIGITS_AFTER_TENTHS.sub("", path.attrib["d"]))
        SubElement(group, "title").text = wording.printable(series.label)

    x0, y0, x1, y1 = map(float, _NUMBER.findall(diagonal[0].attrib["d"]))
    to_x = _linear_scale(x_min, plot.right, x0, x1)
    to_y = _linear_scale(0, y_max, y0, y1)
    _Annotator(area, plot, to_x, to_y).annotate()
    return Markup(ElementTree.tostring(area, encoding="unicode"))


def _empty_chart(plot: Plot, y_max: int) -> pygal.XY:
    """Return a chart with the plot's axes, and with none of pygal's own styles or scripts."""
    return pygal.XY(
        width=WIDTH,
        height=HEIGHT,
        margin=8,
        margin_top=28,
        margin_bottom=24,
        js=[],
        css=[],
        show_legend=False,
        show_dots=False,
        truncate_label=-1,
        range=(0, y_max),
        xrange=(min(plot.xs), plot.right),
        x_labels=_axis_labels(plot.x_ticks or [(plot.xs[0], "")]),
        y_labels=_axis_labels(_size_ticks(y_max)),
    )


def _painting_order(plot: Plot) -> list[Layer]:
    """Put the highest band first, because each is filled down to zero. Lines go over them all."""
    filled = []
    lines = []
    for series, edge in reversed(list(plot.layers())):
        if series.style == "line":
            lines.append((series, edge))
        else:
            filled.append((series, edge))
    return filled + lines


def _extract_plot_area(svg: bytes) -> Element:
    """Return the plot from pygal's document, the rest of which has a script, a date and a link."""
    root = ElementTree.fromstring(svg)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]  # HTML has no namespaces
    return next(group for group in root.iter("g") if group.get("class") == "plot")


def _linear_scale(first: float, last: float, first_pixel: float, last_pixel: float) -> _Scale:
    slope = (last_pixel - first_pixel) / (last - first or 1)
    return lambda value: first_pixel + slope * (value - first)


def _axis_labels(marks: Sequence[Mark]) -> list[dict[str, object]]:
    return [{"value": value, "label": label} for value, label in marks]


def _size_ticks(max_bytes: int) -> list[Mark]:
    """Return ticks that are round in the largest unit of which the axis spans at least three."""
    unit = 1
    for power in range(6):
        if 3 * 1024**power <= max_bytes:
            unit = 1024**power
    if unit == 1024**2 and max_bytes > _GIB:
        # These labels will be written in GiB, so round numbers of MiB would not look round.
        values = list(range(0, max_bytes, _GIB // 2))
    else:
        values = [tick * unit for tick in round_ticks(0, max_bytes / unit)]
    return [(value, size(value)) for value in values]


class _Annotator:
    """Adds the epochs, the forecast, the limit and the axis title to pygal's plot area."""

    def __init__(self, area: Element, plot: Plot, to_x: _Scale, to_y: _Scale) -> None:
        self._area = area
        self._plot = plot
        self._to_x = to_x
        self._to_y = to_y
        self._left = to_x(min(plot.xs))
        self._right = to_x(plot.right)
        background = area[0]
        self._width = float(background.attrib["width"])
        self._height = float(background.attrib["height"])

    def annotate(self) -> None:
        self._add_epochs()
        self._add_forecast()
        self._add_limit()
        middle = (self._left + self._right) / 2
        self._add("text", "unit", self._plot.x_title, x=middle, y=self._height + 38)

    def _add_epochs(self) -> None:
        """Draw a line at the start of each epoch, and number those that there is room for."""
        first, last = min(self._plot.xs), max(self._plot.xs)
        epochs = [(self._to_x(x), name) for x, name in self._plot.epochs if first <= x <= last]
        if len(epochs) < 2:
            return
        last_label_x = None
        for x, name in epochs:
            self._add_vertical_line("epoch", x)
            if last_label_x is None:
                self._add("text", "epoch first", f"epoch {name}", x=x, y=-8)
                last_label_x = x
            elif x - last_label_x >= self._width / _MAX_EPOCH_LABELS:
                self._add("text", "epoch", name, x=x, y=-8)
                last_label_x = x

    def _add_forecast(self) -> None:
        """Draw the forecast's range and its likely course, after the measured part."""
        forecast = self._plot.forecast
        if not forecast:
            return
        low = [self._coordinates(point.x, point.low) for point in forecast]
        likely = [self._coordinates(point.x, point.likely) for point in forecast]
        high = [self._coordinates(point.x, point.high) for point in forecast]
        outline = [*high, *reversed(low)]
        SubElement(self._area, "polygon", {"class": "range"}, points=" ".join(outline))
        SubElement(self._area, "polyline", {"class": "ahead"}, points=" ".join(likely))
        now = self._to_x(forecast[0].x)
        self._add_vertical_line("now", now)
        self._add(
            "text", "unit", "forecast, on a scale of its own", x=(now + self._right) / 2, y=-8
        )

    def _add_limit(self) -> None:
        plot = self._plot
        if not plot.limit:
            return
        if plot.shows_limit:
            y = self._to_y(plot.limit)
            self._add("line", "limit", x1=self._left, x2=self._right, y1=y, y2=y)
            self._add("text", "limit", plot.limit_label, x=self._left + 4, y=y - 7)
        else:
            self._add("text", "limit far", plot.limit_label, x=self._left + 4, y=20)

    def _coordinates(self, x: float, y: float) -> str:
        return f"{self._to_x(x):.1f},{self._to_y(y):.1f}"

    def _add_vertical_line(self, css_class: str, x: float) -> None:
        self._add("line", css_class, x1=x, x2=x, y1=-2, y2=self._to_y(0))

    def _add(self, tag: str, css_class: str, text: str | None = None, **pixels: float) -> None:
        attributes = {name: f"{value:.1f}" for name, value in pixels.items()}
        SubElement(self._area, tag, {"class": css_class, **attributes}).text = text
