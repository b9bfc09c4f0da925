"""Plots over time, for the pages of `report --html` and of the soak.

They are written as plain SVG, so that a day's soak does not depend on an optional library for its
report. An SVG has only numbers and our own words: the user's text stays in the page's captions.
"""

import base64
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from steadyloader._cli.words import clipped

BLUE = "#0072b2"
# In pixels. All plots of a page have the same left and right edge, so that their times line up.
WIDTH, LEFT, RIGHT, TOP, LINES_HEIGHT, ROW_HEIGHT, AXIS_HEIGHT = 920, 86, 890, 8, 120, 20, 26


class Line(NamedTuple):
    points: Sequence[tuple[float, float]]  # time, value
    color: str = BLUE
    label: str = ""  # for the legend


class Events(NamedTuple):
    """The moments at which one kind of thing happened."""

    name: str
    color: str
    times: Sequence[float]


@dataclass(frozen=True)
class Timeline:
    """The time axis that a page's plots share. Its methods return a plot as an HTML figure."""

    start: float
    end: float
    origin: float = 0.0  # the time that is labelled 0
    shaded_until: float | None = None  # The plots are shaded up to this time, to show a warm-up.
    rules: Sequence[Events] = ()  # Each event gets a dashed line through every plot of lines.

    def lines(
        self, title: str, unit: str, lines: Sequence[Line], include: Iterable[float] = (0,)
    ) -> str:
        """The vertical axis covers all the lines' values, and those in `include`."""
        values = [*include, *(value for line in lines for _, value in line.points)]
        step = _round_step(max(max(values) - min(values), 0.1) / 4)
        lowest = math.floor(min(values) / step)
        highest = max(math.ceil(max(values) / step), lowest + 1)

        def y(value: float) -> float:
            return round(TOP + LINES_HEIGHT * (highest - value / step) / (highest - lowest), 1)

        shapes = [_row(y(n * step), f"{n * step:,.8g}") for n in range(lowest, highest + 1)]
        for _, color, times in self.rules:
            path = "".join(f"M{self._x(time)} {TOP}v{LINES_HEIGHT}" for time in times)
            shapes.append(f'<path d="{path}" stroke="{color}" stroke-dasharray="2" opacity=".5"/>')
        for points, color, _ in lines:
            path = " ".join(f"{self._x(time)},{y(value)}" for time, value in points)
            shapes.append(_stroke(f"M{path}h0", color, 1.4 if len(points) > 1 else 5))
        legend = {line.label: line.color for line in lines if line.label}
        return self._figure(title, unit, legend, shapes, LINES_HEIGHT)

    def events(self, title: str, caption: str, rows: Sequence[Events]) -> str:
        shapes = []
        for number, (name, color, times) in enumerate(rows):
            y = TOP + (number + 0.5) * ROW_HEIGHT
            dots = "".join(f"M{self._x(time)} {y}h0" for time in times)
            shapes += [_row(y, name), _stroke(dots, color, 8)]
        return self._figure(title, caption, {}, shapes, ROW_HEIGHT * len(rows))

    def _x(self, time: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (time - self.start) / (self.end - self.start), 1)

    def _time_labels(self, y: int) -> list[str]:
        length = self.end - self.start
        seconds, unit = (
            (3600, "h") if length > 18_000 else (60, "min") if length > 300 else (1, "s")
        )
        step = seconds * _round_step(length / seconds / 9)
        first, last = ((time - self.origin) / step for time in (self.start, self.end))
        return [
            f'<text x="{self._x(self.origin + n * step)}" y="{y}" text-anchor="middle">'
            f"{n * step / seconds:,.8g} {unit}</text>"
            for n in range(math.ceil(first - 0.1), math.floor(last) + 1)
        ]

    def _figure(
        self, title: str, caption: str, legend: dict[str, str], shapes: list[str], height: int
    ) -> str:
        behind = self._time_labels(TOP + height + AXIS_HEIGHT - 6)
        if self.shaded_until is not None:
            shade = f"M{LEFT} {TOP}H{self._x(self.shaded_until)}v{height}H{LEFT}z"
            behind.append(f'<path d="{shade}" fill="#f0f3f6"/>')
        svg = (
            '<svg xmlns="http://www.w3.org/2000/svg" fill="#57606a" font-size="12" '
            f'font-family="Helvetica, Arial, sans-serif" viewBox="0 0 {WIDTH} '
            f'{TOP + height + AXIS_HEIGHT}">{"".join(behind + shapes)}</svg>'
        )
        keys = "".join(
            f'<small><i style="background:{color}"></i>{escape(clipped(label, 40))}</small>'
            for label, color in legend.items()
        )
        source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
        return (
            f"<figure><figcaption><h3>{title}</h3><small>{escape(caption)}</small>{keys}"
            f'</figcaption><img alt="{title} over the run" src="{source}"></figure>'
        )


def _row(y: float, label: str) -> str:
    """A horizontal line of the grid, with its label on the left."""
    return (
        f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#e1e6eb"/>'
        f'<text x="{LEFT - 10}" y="{y + 4}" text-anchor="end">{label}</text>'
    )


def _stroke(path: str, color: str, width: float) -> str:
    """With round ends, a stroke of no length is a dot."""
    ends = 'stroke-linecap="round" stroke-linejoin="round"'
    return f'<path d="{path}" fill="none" stroke="{color}" stroke-width="{width}" {ends}/>'


def _round_step(least: float) -> float:
    """Round `least` up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)
