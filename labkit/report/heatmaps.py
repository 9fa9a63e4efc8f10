"""Plots in which each cell holds its number: speed-up and error."""

import math
from dataclasses import replace
from itertools import product
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgba
from matplotlib.figure import SubFigure

from labkit.report import figure as style
from labkit.report.charts import DESCRIPTION, KIND, MAX_CASES, Metric, by_case
from labkit.report.figure import ALARM, FONT_SIZE, INK, MUTED, Plot, first_of, literal, subtitle
from labkit.report.sections import OTHER_PASSES, Section, baseline_row, distinct, facet, in_common, labeller
from labkit.report.tables import largest_errors, share_text, ulp_text
from labkit.runs.rows import Row, grouped, identity, is_timed, same_passes, worst_first
from labkit.runs.speedup import ratio_text

MAX_LINES, MAX_COLUMNS, MAX_EXACT_LINES = 60, 20, 6
MIN_FILL = 0.3  # the share of a grid that must have a number
MIN_SLOTS = 4  # fewer columns than this do not stretch to the full width
LINE_LENGTH = 125  # characters that fit across a figure
SPEEDUP = Metric("speedup", "Speed-up", "times as fast", lambda row: 1)


class Tile(NamedTuple):
    text: str
    colour: str | tuple[float, float, float, float]
    ink: str = INK


def speedup(section: Section, most: int = MAX_CASES) -> Plot | None:
    """Shapes across, and a line for each op, dtype and impl. Cases that form no grid are listed instead."""
    baseline = section.baselines[0]
    challengers = section.challengers or [impl for impl in section.impls if impl != baseline]
    gains = {identity(row): gain for impl in challengers for row, gain in section.speedups(impl, baseline)}
    rows: list[Row] = [
        case[impl] | {"speedup": gains.get(identity(case[impl])), "gap": _gap(case[impl], case, baseline)}
        for case in section.cases
        for impl in challengers
        if impl in case
    ]
    if not any(map(is_timed, rows)):
        return None
    title = f"Speed-up {f'of {challengers[0]} ' if len(challengers) == 1 else ''}over {baseline}"
    across = "impl" if len(challengers) > 1 and in_common(rows, ["shape"]) else "shape"
    label = labeller(rows, KIND if across == "impl" else (*KIND, "impl"))
    lines = distinct(map(label, rows))
    columns = distinct(facet(row, across) for row in sorted(rows, key=lambda row: row["elements"] or 0))
    groups = grouped(rows, lambda row: (label(row), facet(row, across)))
    is_grid = len(columns) <= MAX_COLUMNS and len(groups) >= MIN_FILL * len(lines) * len(columns)
    if gains and (section.is_suite or not is_grid):
        plot = by_case(Section(rows), SPEEDUP._replace(title=title, ceiling_name=baseline), most)
        return plot and replace(plot, kind="speedup")
    tiles = {place: _speedup_tile(group) for place, group in groups.items()}
    facts = subtitle(
        section.device, *in_common(rows, DESCRIPTION), f"by {across}: blue is faster, red slower"
    )
    return _heatmap("speedup", title, facts, tiles, lines, columns[:MAX_COLUMNS])


def _gap(row: Row, case: dict[str, Row], baseline: str) -> str:
    """Why a timed row has no speed-up."""
    base = baseline_row(case, row["impl"], baseline)
    if base and is_timed(base):
        return "" if same_passes(row, base) else OTHER_PASSES
    return f"{baseline}: {base['status'].replace('_', ' ') if base else 'none timed'}"


def _speedup_tile(rows: list[Row]) -> Tile:
    gains = [row["speedup"] for row in rows if row["speedup"]]
    if untimed := [row["status"] for row in worst_first(rows) if not is_timed(row)]:
        return Tile(untimed[0].replace("_", " "), "white", style.status_colour(untimed))
    if not gains:
        return Tile(literal(rows[0]["gap"], 28), "white", MUTED)
    gain = geometric_mean(gains)
    strength = min(1, abs(math.log(gain, 8))) ** 0.7  # full at 8 times, yet a loss of 5% still shows
    colour = colormaps["RdBu"](0.5 + math.copysign(0.42 * strength, gain - 1))
    return Tile(ratio_text(gain), colour, "white" if strength > 0.7 else INK)


def ulp(section: Section) -> Plot | None:
    """Impls across, and a line for each op and output dtype. Many lines of zeros are shown as one."""
    rows = [
        row
        for row in section.rows
        if row["status"] == "wrong" or (is_timed(row) and row["max_ulp"] is not None)
    ]
    if not rows:
        return None
    lines = grouped(rows, lambda row: f"{row['op']} · {row['out_dtype']}")
    exact = [
        name
        for name, line in lines.items()
        if all(row["status"] == "ok" and not row["max_ulp"] for row in line)
    ]
    if len(exact) > MAX_EXACT_LINES:
        rest = f"{'all' if len(exact) == len(lines) else 'the other'} {len(exact)} ops and dtypes"
        lines[rest] = [row for name in exact for row in lines.pop(name)]
    tiles = {
        (name, impl): _ulp_tile(group)
        for name, line in lines.items()
        for impl, group in grouped(line, lambda row: row["impl"]).items()
    }
    facts = subtitle(
        section.device, "green is exact, blue within budget, orange a peer outside it, red wrong"
    )
    return _heatmap(
        "ulp",
        "Largest error by op and output dtype, in ULP or as a share of the bound",
        facts,
        tiles,
        [*lines],
        section.impls,
    )


def _ulp_tile(rows: list[Row]) -> Tile:
    (worst, used), statuses = largest_errors(rows), {row["status"] for row in rows}
    if "wrong" in statuses:
        return Tile(ulp_text(worst) if worst else "wrong", ALARM, "white")
    if "inexact" in statuses:
        return Tile(ulp_text(worst or 0), "#f8c77e")
    colour = "#c6def1" if any(row["max_ulp"] for row in rows) else "#dff2e4"
    return Tile(ulp_text(worst or 0) if used is None else f"{share_text(used)} of bound", colour)


def _heatmap(
    kind: str,
    title: str,
    facts: str,
    tiles: dict[tuple[str, str], Tile],
    lines: list[str],
    columns: list[str],
) -> Plot:
    shown = lines[:MAX_LINES]
    slots = max(len(columns), MIN_SLOTS)
    tile_width = (LINE_LENGTH - min(60, max(map(len, shown)))) / slots  # in characters
    longest = min(30, max(map(len, columns)))
    slant: dict[str, Any] = (
        {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if longest > tile_width else {}
    )

    def draw(figure: SubFigure) -> None:
        axes = figure.subplots()
        colours = np.ones((len(shown), len(columns), 4))
        for (y, line), (x, column) in product(enumerate(shown), enumerate(columns)):
            if tile := tiles.get((line, column)):
                colours[y, x] = to_rgba(tile.colour)
                size = FONT_SIZE - 2 * (len(tile.text) > tile_width)
                text = axes.text(x + 0.5, y + 0.5, tile.text, ha="center", va="center_baseline", size=size)
                text.set(color=tile.ink, in_layout=False)
        axes.pcolormesh(colours, edgecolors="white", linewidth=1)
        axes.set_xticks(np.arange(len(columns)) + 0.5, [literal(column, 30) for column in columns], **slant)
        axes.set_yticks(np.arange(len(shown)) + 0.5, [literal(line) for line in shown])
        style.tidy(axes, xlim=(0, slots), ylim=(len(shown), 0))

    height = 0.35 + 0.24 * len(shown) + (0.045 * longest if slant else 0)
    return Plot(kind, title, subtitle(facts, first_of(len(shown), len(lines), "lines")), height, draw)
