"""The page's two plots, as SVG with the nodes in order along a logarithmic scale."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape

from onnxfit.report import words
from onnxfit.report.result import NodeRecord

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 960, 300, 52, 150, 12, 30
_MOST_MARKS = 1500
_LIMITS = {"fp16": (65504.0, 2.0**-14), "bf16": (3.39e38, 2.0**-126)}
_SHOWN = (1e-10, 1e10)
"""Values outside it, such as a mask of -3e38, sit on the edge of the plot."""

Span = Callable[[NodeRecord], tuple[float | None, float | None]]


def range_plot(nodes: Sequence[NodeRecord], precision: str) -> str:
    """Draw each value from its typical size up to its peak, against the type's limits."""
    name = precision if precision in _LIMITS else "fp16"
    largest, smallest = _LIMITS[name]
    lines = {f"{name} largest, {largest:.5g}": largest, f"{name} smallest normal": smallest}
    return _plot(
        "The range of each value",
        nodes,
        lambda node: (node.rms, node.peak),
        lines,
        with_bounds=True,
    )


def error_plot(nodes: Sequence[NodeRecord], tolerance: float) -> str:
    lines = {f"tolerance, {tolerance:.2g}": tolerance}
    return _plot("The error of each value", nodes, lambda node: (node.error, node.error), lines)


def _plot(
    title: str,
    nodes: Sequence[NodeRecord],
    span: Span,
    lines: Mapping[str, float],
    *,
    with_bounds: bool = False,
) -> str:
    marks = [(place, node, *span(node)) for place, node in enumerate(nodes)]
    points = [(place, node, low or high, high) for place, node, low, high in marks if high]
    if not points:
        return '<p class="quiet">Nothing to plot: no value was measured, or all are zero.</p>'
    # Of a crowd of neighbours the largest speaks for all.
    crowd = math.ceil(len(points) / _MOST_MARKS)
    crowds = (points[start : start + crowd] for start in range(0, len(points), crowd))
    points = [max(members, key=lambda point: point[3]) for members in crowds]
    levels = [*map(_level, lines.values()), *(_level(end) for point in points for end in point[2:])]
    bounds = {place: node.bound for place, node, *_ in points if with_bounds and node.bound}
    levels += map(_level, bounds.values())
    bottom, top = math.floor(min(levels) - 0.1), math.ceil(max(levels) + 0.1)
    right = _WIDTH - _RIGHT

    def y(level: float) -> str:
        return f"{_TOP + (top - level) / (top - bottom) * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    def rule(level: float, kind: str, label: str, x: int) -> str:
        line = f'<path class="{kind}" d="M{_LEFT} {y(level)}H{right}"/>'
        return f'{line}<text class="{kind}" x="{x}" y="{y(level)}" dy="4">{escape(label)}</text>'

    step = math.ceil((top - bottom) / 10)
    parts = [rule(level, "grid", f"1e{level}", _LEFT - 6) for level in range(bottom, top + 1, step)]
    parts += [rule(_level(value), "limit", label, right + 6) for label, value in lines.items()]
    for place, node, low, high in points:
        x = _LEFT + (place + 0.5) / len(nodes) * (right - _LEFT)
        tip = escape(words.printable(f"{node.name} ({node.op_type}, {node.dtype}): {high:.3g}"))
        ring = f'<circle class="bound" cx="{x:.1f}" cy="{y(_level(bounds.get(place, 1)))}" r="2"/>'
        parts.append(
            f'<g class="{"wide" if node.dtype == "float32" else "narrow"}"><title>{tip}</title>'
            f"{ring if place in bounds else ''}"
            f'<path d="M{x:.1f} {y(_level(low))}V{y(_level(high))}"/>'
            f'<circle cx="{x:.1f}" cy="{y(_level(high))}" r="{2 if len(points) > 100 else 4}"/></g>'
        )
    axis = f"{words.count(len(nodes), 'node')}, in the order in which they run"
    parts.append(f'<text class="axis" x="{(_LEFT + right) // 2}" y="{_HEIGHT - 8}">{axis}</text>')
    box = f"0 0 {_WIDTH} {_HEIGHT}"
    return f'<svg viewBox="{box}" role="img" aria-label="{title}">{"".join(parts)}</svg>'


def _level(value: float) -> float:
    return math.log10(_SHOWN[1] if math.isnan(value) else min(max(value, _SHOWN[0]), _SHOWN[1]))
