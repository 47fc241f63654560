"""Draw the latencies of a race: python -m benchmarks.chart race.json race.svg"""

from __future__ import annotations

import argparse
from html import escape
from pathlib import Path

from benchmarks.engines import OURS
from benchmarks.results import Race

COLOURS = ["#1f6fd0", "#9aa3ad", "#e0a030", "#58a868", "#a070c0"]
WIDTH, LEFT, TOP, BAR, GAP = 760, 200, 78, 12, 10  # pixels
UNIT = 200  # pixels for the time of the fastest peer
LONGEST = 2.2  # a bar is cut at this many times the fastest peer


def draw(race: Race) -> str:
    """A group of bars for each case, scaled so that the fastest peer is 1."""
    colours = dict(zip(race.engines, COLOURS, strict=False))
    cases = [case for case in race.cases if set(case.latencies) - {OURS}]
    shapes = [
        _text(
            12, 22, "Latency, relative to the fastest peer (shorter is better)", 'font-size="15"'
        ),
        _text(12, 40, f"{race.machine}; {race.threads} threads"),
    ]
    for index, (engine, colour) in enumerate(colours.items()):
        x = LEFT + 125 * index
        shapes += [_bar(x, 52, BAR, colour), _text(x + BAR + 5, 61, engine)]
    y = TOP
    for case in cases:
        best = min(seconds for engine, seconds in case.latencies.items() if engine != OURS)
        name = f"{case.model}  {case.label.partition(': ')[2]}"
        shapes.append(
            _text(LEFT - 8, y + 4 + BAR * len(case.latencies) // 2, name, 'text-anchor="end"')
        )
        for engine, seconds in case.latencies.items():
            length = UNIT * min(seconds / best, LONGEST)
            figure = f"{seconds / best:.2f}  ({seconds * 1e3:.3g} ms)"
            shapes.append(_bar(LEFT, y, length, colours[engine]))
            shapes.append(_text(LEFT + max(length, UNIT) + 5, y + 9, figure, 'font-size="10"'))
            y += BAR
        y += GAP
    shapes.append(f'<path d="M{LEFT + UNIT} {TOP - 4}V{y}" stroke="#444" stroke-dasharray="3"/>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + GAP}" '
        'font-family="sans-serif" font-size="12">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{BAR - 2}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(text)}</text>'


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="written by `benchmarks.race --json`")
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    options.picture.write_text(draw(Race.read(options.results)), encoding="utf-8")
