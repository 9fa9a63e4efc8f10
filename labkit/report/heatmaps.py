"""Plots in which each cell holds its number: speed-up and error."""

import math
from collections.abc import Mapping, Sequence
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import SubFigure

from labkit.bench.markdown import count
from labkit.bench.rows import Row, grouped, is_timed
from labkit.report.charts import SERIES, Metric, by_case
from labkit.report.figure import ALARM, FONT_SIZE, INK, MUTED, Plot, first_of, literal, subtitle, tidy
from labkit.report.sections import Section, brief, distinct, in_common, labeller
from labkit.report.tables import ulp_text

MAX_LINES, MAX_COLUMNS = 60, 20
SPEEDUP = Metric("speedup", "Speed-up", "times as fast", lambda row: 1)


class Tile(NamedTuple):
    text: str
    colour: str | tuple[float, float, float, float]
    ink: str = INK


def speedup(section: Section) -> Plot | None:
    """Shapes across, and a line for each op, dtype and impl. Cases that form no grid are listed instead."""
    baseline = next(iter(section.baselines), "")
    challengers = section.challengers or [impl for impl in section.impls if impl != baseline]
    gains = {id(row): gain for impl in challengers for row, gain in section.speedups(impl, baseline)}
    if not gains:
        return None
    rows = [row | {"speedup": gains.get(id(row))} for row in section.rows if row["impl"] in challengers]
    title = f"Speed-up {f'of {challengers[0]} ' if len(challengers) == 1 else ''}over {baseline}"
    label = labeller(rows, (*SERIES, "impl"))
    lines = distinct(map(label, rows))
    shapes = distinct(brief(row["shape"]) for row in sorted(rows, key=lambda row: row["elements"] or 0))
    groups = grouped(rows, lambda row: (label(row), brief(row["shape"])))
    if section.is_suite or len(shapes) > MAX_COLUMNS or len(groups) < 0.3 * len(lines) * len(shapes):
        plot = by_case(Section(rows), SPEEDUP._replace(title=title))
        return plot and Plot("speedup", plot.title, plot.subtitle, plot.height, plot.draw)
    tiles = {place: _speedup_tile(group) for place, group in groups.items()}
    shown = lines[:MAX_LINES]
    room = 105 - min(60, max(map(len, shown)))

    def draw(figure: SubFigure) -> None:
        _draw_tiles(figure.subplots(), tiles, shown, shapes, room)

    extent = first_of(len(shown), len(lines), "lines")
    facts = subtitle(section.device, *in_common(rows, SERIES), "by shape; blue is faster, red slower", extent)
    return Plot("speedup", title, facts, _height(shown, shapes, room), draw)


def _speedup_tile(rows: list[Row]) -> Tile:
    gains = [row["speedup"] for row in rows if row["speedup"]]
    if untimed := [row["status"] for row in rows if not is_timed(row)]:
        return Tile(untimed[0].replace("_", " "), "white", MUTED if untimed[0] == "unsupported" else ALARM)
    if not gains:
        return Tile("", "white")
    gain = geometric_mean(gains)
    strength = max(-1, min(1, math.log2(gain) / 3))  # full colour at 8 times
    text = f"{gain:.2f}" if gain < 10 else f"{gain:.0f}"
    return Tile(text, colormaps["RdBu"](0.5 + 0.42 * strength), "white" if abs(strength) > 0.7 else INK)


def ulp(section: Section) -> Plot | None:
    """A panel for each impl: its largest error by op and output dtype."""
    rows = [row for row in section.rows if row["max_ulp"] is not None]
    if not rows:
        return None
    ops, dtypes = distinct(row["op"] for row in rows), distinct(row["out_dtype"] for row in rows)
    shown, panels = ops[:MAX_LINES], grouped(rows, lambda row: row["impl"])
    across = max(1, min(len(panels), 18 // max(3, len(dtypes))))
    down, room = math.ceil(len(panels) / across), 90 // across

    def draw(figure: SubFigure) -> None:
        grid = figure.subplots(down, across, sharey=True, squeeze=False).ravel()
        for axes, (impl, panel) in zip(grid, panels.items(), strict=False):
            groups = grouped(panel, lambda row: (row["op"], row["out_dtype"]))
            _draw_tiles(
                axes, {place: _ulp_tile(group) for place, group in groups.items()}, shown, dtypes, room
            )
            axes.set_title(literal(impl, room), size=FONT_SIZE + 0.5, color=INK, loc="left")
        for axes in grid[len(panels) :]:
            axes.set_visible(False)

    key = "green is exact, blue within the op's budget, orange a peer outside it, red wrong"
    extent = first_of(len(shown), len(ops), "ops") or count(len(section.contests), "case")
    height = down * (0.25 + _height(shown, dtypes, room))
    return Plot(
        "ulp", "Largest error in ULP, by output dtype", subtitle(section.device, extent, key), height, draw
    )


def _ulp_tile(rows: list[Row]) -> Tile:
    worst, statuses = max(row["max_ulp"] for row in rows), {row["status"] for row in rows}
    if "wrong" in statuses:
        return Tile(ulp_text(worst) if worst else "wrong", ALARM, "white")
    return Tile(ulp_text(worst), "#f8c77e" if "inexact" in statuses else "#c6def1" if worst else "#dff2e4")


def _draw_tiles(
    axes: Axes, tiles: Mapping[tuple[str, str], Tile], lines: Sequence[str], columns: Sequence[str], room: int
) -> None:
    colours = np.ones((len(lines), len(columns), 4))
    for y, line in enumerate(lines):
        for x, column in enumerate(columns):
            if tile := tiles.get((line, column)):
                colours[y, x] = to_rgba(tile.colour)
                size = FONT_SIZE - 2 * (len(tile.text) * len(columns) > room)
                place = (x + 0.5, y + 0.5)
                axes.text(
                    *place, tile.text, ha="center", va="center", size=size, color=tile.ink, in_layout=False
                )
    axes.pcolormesh(colours, edgecolors="white", linewidth=1)
    labels = [literal(column, 30) for column in columns]
    if _is_crowded(columns, room):
        axes.set_xticks(
            np.arange(len(columns)) + 0.5, labels, rotation=35, ha="right", rotation_mode="anchor"
        )
    else:
        axes.set_xticks(np.arange(len(columns)) + 0.5, labels)
    axes.set_yticks(np.arange(len(lines)) + 0.5, [literal(line) for line in lines])
    axes.set_ylim(len(lines), 0)
    tidy(axes)


def _is_crowded(columns: Sequence[str], room: int) -> bool:
    """Whether the labels, side by side, need more than `room` characters."""
    return len(columns) * max(map(len, columns)) > room


def _height(lines: Sequence[str], columns: Sequence[str], room: int) -> float:
    slant = 0.045 * min(30, max(map(len, columns))) if _is_crowded(columns, room) else 0
    return 0.4 + slant + 0.24 * len(lines)
