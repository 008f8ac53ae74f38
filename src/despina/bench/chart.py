"""The results as an SVG chart: bars that leave a line at equal speed, to the right for a win and left for a loss."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from despina.bench.results import Kernel, Results, is_loss

_MARGIN, _NAMES_WIDTH, _PANEL_WIDTH, _PANEL_GAP = 24, 250, 330, 24
_ROW_HEIGHT, _BAR_HEIGHT, _LINE_HEIGHT, _SECTION_GAP = 22, 14, 17, 30
# Beside the longest bar in either direction there is room for its label.
_LABEL_ROOM = 48
_LIBRARY_ROOM = 62
_MIN_TICK_DISTANCE = 36
# In order of preference. Of those that would crowd each other, the earlier is drawn.
_TICKS = (1, 2, 0.5, 4, 0.25, 10, 0.1, 1.5, 0.75, 3, 1.25, 0.9, 1.1)
# Blue and orange stay apart for readers who confuse red with green.
_WIN, _LOSS, _INK, _FAINT, _GRID = "#2f6fb3", "#e0731d", "#1f2328", "#656d76", "#dfe3e8"
_SMALL_CHARACTER_WIDTH = 6.6


class _Bar(NamedTuple):
    """`absence` is shown where there is no speed, and `peer` at the panel's left edge."""

    speed: float | None
    absence: str = ""
    peer: str = ""


class _Panel(NamedTuple):
    title: str
    bars: Sequence[_Bar]


class _Scale:
    """Logarithmic, so that twice as fast and twice as slow are equally long."""

    def __init__(self, speeds: Sequence[float], left: float, right: float) -> None:
        self.low, self.high = min([0.89, *speeds]), max([1.11, *speeds])
        self._left, self._width = left, right - left

    def position(self, speed: float) -> float:
        return self._left + self._width * math.log(speed / self.low) / math.log(self.high / self.low)

    def ticks(self) -> list[float]:
        kept: list[float] = []
        for tick in _TICKS:
            distances = [abs(self.position(tick) - self.position(other)) for other in kept]
            if self.low <= tick <= self.high and all(distance >= _MIN_TICK_DISTANCE for distance in distances):
                kept.append(tick)
        return kept


def draw(results: Results) -> str:
    panels = _kernel_panels(results)
    width = 2 * _MARGIN + _NAMES_WIDTH + 2 * _PANEL_WIDTH + _PANEL_GAP
    title = "Despina's speed on the same source"
    parts = [_text(_MARGIN, _MARGIN + 8, title, size=18, bold=True)]
    top = _MARGIN + 32
    explanation = "The peer's time over Despina's, on a logarithmic scale: blue is a win and orange a loss."
    for line in [*textwrap.wrap(results.machine, int((width - 2 * _MARGIN) / _SMALL_CHARACTER_WIDTH)), explanation]:
        parts.append(_text(_MARGIN, top, line, size=12, colour=_FAINT))
        top += _LINE_HEIGHT
    names = [*(kernel.name for kernel in results.kernels), "geometric mean"]
    parts += _section(top + _LINE_HEIGHT, names, panels, bold_last=True)
    top += _LINE_HEIGHT + _section_height(names)
    costs = [cost for cost in results.host_costs() if cost.against_triton]
    if costs:
        names = [cost.name for cost in costs]
        parts += _section(top, names, [_Panel("On the host, against Triton", [_Bar(c.against_triton) for c in costs])])
        for row, cost in enumerate(costs):
            times = f"{cost.despina:,.1f} {cost.unit} against {cost.triton:,.1f} {cost.unit}".replace("us", "µs")
            parts.append(_text(_panel_left(1), _row_middle(top, row), times, size=12, colour=_FAINT))
        top += _section_height(names)
    height = top - _SECTION_GAP + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
            ' role="img" font-family="Helvetica, Arial, DejaVu Sans, sans-serif">',
            f"<title>{escape(title)}</title>",
            # Its own background keeps the chart readable on a dark page.
            f'<rect width="{width}" height="{height}" fill="#ffffff"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _kernel_panels(results: Results) -> list[_Panel]:
    def absence(kernel: Kernel, otherwise: str) -> str:
        return "Despina failed" if kernel.despina.problem else otherwise

    triton = [_Bar(k.against_triton, absence(k, "Triton failed" if k.triton else "not run")) for k in results.kernels]
    library = [_Bar(k.against_library, absence(k, "no library"), k.library) for k in results.kernels]
    panels = [_Panel("Against the library", [*library, _Bar(results.mean_against_library())])]
    if any(kernel.triton for kernel in results.kernels):
        panels.insert(0, _Panel("Against Triton", [*triton, _Bar(results.mean_against_triton())]))
    return panels


def _panel_left(index: int) -> int:
    return _MARGIN + _NAMES_WIDTH + index * (_PANEL_WIDTH + _PANEL_GAP)


def _row_middle(top: float, row: float) -> float:
    """The section's titles are at `top`, one row above the first."""
    return top + (row + 1) * _ROW_HEIGHT


def _section_height(names: Sequence[str]) -> int:
    return (len(names) + 1) * _ROW_HEIGHT + _SECTION_GAP


def _section(top: float, names: Sequence[str], panels: Sequence[_Panel], bold_last: bool = False) -> Iterator[str]:
    for row, name in enumerate(names):
        middle = _row_middle(top, row)
        if row % 2 == 0:
            width = _panel_left(1) + _PANEL_WIDTH - _MARGIN + 12
            yield _rectangle(_MARGIN - 6, middle, width, _ROW_HEIGHT, "#f6f8fa")
        yield _text(_MARGIN, middle, name, bold=bold_last and row == len(names) - 1)
    for index, panel in enumerate(panels):
        yield from _panel(_panel_left(index), top, panel)


def _panel(left: float, top: float, panel: _Panel) -> Iterator[str]:
    indent = _LIBRARY_ROOM * any(bar.peer for bar in panel.bars)
    speeds = [bar.speed for bar in panel.bars if bar.speed]
    scale = _Scale(speeds, left + indent + _LABEL_ROOM, left + _PANEL_WIDTH - _LABEL_ROOM)
    first, last = _row_middle(top, -0.5), _row_middle(top, len(panel.bars) - 0.5)
    yield _text(left, top, panel.title, bold=True)
    for tick in scale.ticks():
        x = scale.position(tick)
        yield f'<path d="M{x:.1f} {first}V{last}" stroke="{_INK if tick == 1 else _GRID}"/>'
        yield _text(x, last + 11, f"{tick:g}\N{MULTIPLICATION SIGN}", size=11, colour=_FAINT, anchor="middle")
    for row, bar in enumerate(panel.bars):
        middle, even = _row_middle(top, row), scale.position(1)
        if bar.peer:
            yield _text(left, middle, bar.peer, size=12, colour=_FAINT)
        if bar.speed:
            yield from _bar(even, scale.position(bar.speed), middle, bar.speed)
        elif bar.absence:
            yield _text(even + 5, middle, bar.absence, size=12, colour=_FAINT)


def _bar(even: float, end: float, middle: float, speed: float) -> Iterator[str]:
    lost, label = is_loss(speed), f"{speed:.2f}\N{MULTIPLICATION SIGN}"
    yield _rectangle(min(even, end), middle, abs(end - even), _BAR_HEIGHT, _LOSS if lost else _WIN)
    if lost:
        yield _text(end - 5, middle, label, size=12, anchor="end")
    else:
        yield _text(max(even, end) + 5, middle, label, size=12)


def _rectangle(left: float, middle: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{left:.1f}" y="{middle - height / 2:.1f}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(
    x: float, middle: float, text: str, size: int = 13, colour: str = _INK, anchor: str = "start", bold: bool = False
) -> str:
    # Not every renderer knows `dominant-baseline`, so the baseline is placed by hand.
    style = f'font-size="{size}" fill="{colour}" text-anchor="{anchor}"' + ' font-weight="bold"' * bold
    return f'<text x="{x:.1f}" y="{middle + 0.35 * size:.1f}" {style}>{escape(text)}</text>'
