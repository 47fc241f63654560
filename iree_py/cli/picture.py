"""The placed graph as one self-contained picture: a column for each device, a row for each step."""

from __future__ import annotations

from collections.abc import Mapping
from html import escape
from typing import Any

from iree_py.cli.terminal import duration, printable, size

_COLOURS = ("#cfe3fb", "#d3efd0", "#fbe3c4", "#e6d8f5", "#f9d5dc", "#cdeeee")
_COLUMN, _GUTTER, _BOX, _ROW, _TOP = 380, 60, 20, 30, 84  # pixels
_LABEL = 32  # characters


def draw_svg(plan: Mapping[str, Any], title: str) -> str:
    steps = plan["steps"]
    heading = (
        f"{title}: {duration(plan['predicted_seconds'])} predicted, {plan['transfers']} transfers"
    )
    shapes = [_text(10, 20, heading, 'font-size="14" font-weight="bold"')]
    for index, device in enumerate(plan["devices"]):
        memory = (
            f"{size(device['weight_bytes'])} weights, {size(device['transient_bytes'])} transients"
        )
        shapes.append(_text(_left(index), 48, device["uri"], 'font-weight="bold"'))
        shapes.append(_text(_left(index), 64, memory))
    for row, step in enumerate(steps):
        shapes += (
            _edge(source, steps[source]["device"], row, step["device"]) for source in step["after"]
        )
    slowest = max((step["seconds"] for step in steps), default=0) or 1
    shapes += (_box(row, step, step["seconds"] / slowest) for row, step in enumerate(steps))
    width, height = max(_left(len(plan["devices"])), 600), _TOP + _ROW * len(steps)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="monospace" font-size="11">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def draw_html(plan: Mapping[str, Any], title: str) -> str:
    return (
        f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"/><title>{_safe(title)}'
        f"</title></head>\n<body>\n{draw_svg(plan, title)}</body></html>\n"
    )


def _left(device: int) -> int:
    return device * _COLUMN + _GUTTER


def _box(row: int, step: Mapping[str, Any], share: float) -> str:
    """The bar along its foot is its time, against the slowest step's."""
    x, y, width = _left(step["device"]), _TOP + row * _ROW, _COLUMN - _GUTTER
    if step["kind"] == "transfer":
        name, style = f"transfer {size(step['bytes'])}", 'fill="white" stroke-dasharray="3"'
    else:
        name = step["name"] or step["executable"] or step["kind"]
        style = f'fill="{_COLOURS[step["device"] % len(_COLOURS)]}"'
    label = name if len(name) <= _LABEL else f"…{name[1 - _LABEL :]}"
    cost = f"{step['flops']:,} flops, {size(step['bytes'])}"
    tip = f"{name} ({step['executable'] or step['kind']}): {cost}"
    return (
        f"<g><title>{_safe(tip)}</title>"
        f'<rect x="{x}" y="{y}" width="{width}" height="{_BOX}" rx="3" stroke="#667" {style}/>'
        f'<rect x="{x}" y="{y + _BOX - 3}" width="{width * share:.1f}" height="3" fill="#c44"/>'
        + _text(x + 5, y + 13, label)
        + _text(x + width - 5, y + 13, duration(step["seconds"]), 'text-anchor="end"')
        + "</g>"
    )


def _edge(source: int, source_device: int, target: int, target_device: int) -> str:
    x1, y1 = _left(source_device), _TOP + source * _ROW + _BOX // 2
    x2, y2 = _left(target_device), _TOP + target * _ROW + _BOX // 2
    if x1 != x2:
        width = _COLUMN - _GUTTER
        x1, x2 = (x1 + width, x2) if x1 < x2 else (x1, x2 + width)
        middle = (x1 + x2) // 2
        path, colour = f"M{x1} {y1}C{middle} {y1} {middle} {y2} {x2} {y2}", "#c44"
    elif target == source + 1:
        path, colour = f"M{x1 + 20} {y1}V{y2}", "#667"
    else:
        bow = x1 - min(8 + 5 * (target - source), _GUTTER + 10)
        path, colour = f"M{x1} {y1}C{bow} {y1} {bow} {y2} {x2} {y2}", "#99a"
    return f'<path d="{path}" fill="none" stroke="{colour}"/>'


def _text(x: int, y: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{_safe(text)}</text>'


def _safe(text: str) -> str:
    return escape(printable(text))
