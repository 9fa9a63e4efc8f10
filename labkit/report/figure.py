"""What all plots share: the frame, colours, labels and the PNG."""

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from PIL import Image

from labkit.layout import ceil_div

WIDTH, HEADING_HEIGHT = 10.0, 0.55  # inches
DPI = 120
FONT_SIZE = 8.5
_LEGEND_WIDTH = 168  # characters
INK, MUTED, GRID, ALARM = "#1f2328", "#656d76", "#e6e8eb", "#cf222e"
CEILING: dict[str, Any] = {"color": INK, "linestyle": (0, (4, 3)), "linewidth": 0.9}
# Okabe and Ito's colours, which colour-blind readers can tell apart. The markers differ too, for print.
_FAMILIAR = {
    "labkit": ("#0072b2", "o"),
    "cupy": ("#e69f00", "s"),
    "numpy": ("#e69f00", "s"),
    "torch": ("#d55e00", "^"),
    "torch.compile": ("#cc79a7", "D"),
    "jax": ("#009e73", "v"),
}
# Their counts share no factor, so that where a colour does come again, it has another marker.
_COLOURS = (
    *("#6f42c1", "#8c6d31", "#56b4e9", "#1b7f79", "#444444", "#a3a500"),
    *("#e7298a", "#7f0000", "#66c21e", "#08306b", "#fb9a99", "#9e9e9e", "#00c2c7"),
)
_MARKERS = "X<P>*hpd"


@dataclass
class Plot:
    """A drawing that can fill a figure of its own, or a strip of a taller one."""

    kind: str
    title: str
    subtitle: str
    height: float  # inches
    draw: Callable[[SubFigure], None]

    @cached_property
    def png(self) -> bytes:
        return to_png(stack([self]))


class _Figure(Figure):
    """Shows itself in a notebook. Unknown to pyplot, which would show it a second time."""

    def _repr_png_(self) -> bytes:
        return to_png(self)


def stack(plots: Sequence[Plot]) -> Figure:
    heights = [height for plot in plots for height in (HEADING_HEIGHT, plot.height)]
    figure = _Figure(figsize=(WIDTH, sum(heights)), dpi=DPI, layout="constrained", facecolor="white")
    strips = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    for plot, heading, body in zip(plots, strips[::2], strips[1::2], strict=True):
        heading.text(0.008, 0.52, literal(plot.title, 100), color=INK, size=12, weight="bold")
        heading.text(0.008, 0.14, literal(plot.subtitle, 150), color=MUTED, size=FONT_SIZE)
        plot.draw(body)
    return figure


def to_png(figure: Figure) -> bytes:
    """With a palette: a third of the size, and no difference to the eye."""
    full, small = io.BytesIO(), io.BytesIO()
    figure.savefig(full, format="png", dpi=DPI, pil_kwargs={"compress_level": 1})
    Image.open(full).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(small, "png")
    return small.getvalue()


def literal(text: str, width: int = 60) -> str:
    """`text` on one line, shortened in the middle, with no dollar sign that could start a formula."""
    text = " ".join(text.split())
    if len(text) > width:
        text = f"{text[: width // 2]}…{text[-(width // 2 - 1) :]}"
    return text.replace("$", r"\$")


def styles(impls: Sequence[str]) -> dict[str, dict[str, Any]]:
    others = zip(cycle(_COLOURS), cycle(_MARKERS))
    chosen: dict[str, tuple[str, str]] = {}
    for impl in impls:
        is_free = impl in _FAMILIAR and _FAMILIAR[impl] not in chosen.values()
        chosen[impl] = _FAMILIAR[impl] if is_free else next(others)
    return {impl: {"color": colour, "marker": marker} for impl, (colour, marker) in chosen.items()}


def status_colour(statuses: Iterable[str]) -> str:
    return MUTED if set(statuses) == {"unsupported"} else ALARM


def panels(figure: SubFigure, count: int, across: int, **sharing: Any) -> list[Axes]:
    """That many axes, row by row."""
    grid = figure.subplots(ceil_div(count, across), across, squeeze=False, **sharing).ravel()
    for axes in grid[count:]:
        axes.set_visible(False)
    return list(grid[:count])


def panel_title(axes: Axes, text: str, width: int, **place: Any) -> None:
    axes.set_title(literal(text, width), size=FONT_SIZE + 0.5, color=INK, loc="left", **place)


def tidy(axes: Axes, grid: Any = None, **settings: Any) -> None:
    """`settings` are those of `Axes.set`, such as `xlabel`."""
    axes.set(**settings)
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set(size=FONT_SIZE, color=MUTED)
    axes.spines[:].set_visible(False)
    axes.minorticks_off()
    axes.tick_params(labelsize=FONT_SIZE, labelcolor=INK, length=0)
    axes.set_axisbelow(True)
    if grid:
        axes.grid(axis=grid, color=GRID, linewidth=0.8)


def legend(figure: SubFigure, entries: Sequence[tuple[str, dict[str, Any]]], across: int = 6) -> None:
    longest = max((len(literal(label)) for label, _ in entries), default=0)
    handles = [Line2D([], [], markersize=5, **style) for _, style in entries]
    box = figure.legend(
        handles,
        ["?"] * len(entries),
        loc="outside upper right",
        ncols=min(across, _LEGEND_WIDTH // (longest + 4)),
        handletextpad=0.2,
        columnspacing=1.2,
        frameon=False,
        fontsize=FONT_SIZE,
    )
    # Set afterwards, because matplotlib drops an entry whose label starts with an underscore.
    for text, (label, _) in zip(box.get_texts(), entries, strict=True):
        text.set_text(literal(label))


def subtitle(*facts: str) -> str:
    return " · ".join(filter(None, facts))


def first_of(shown: int, total: int, noun: str) -> str:
    return f"the first {shown} of {total:,} {noun}" if total > shown else ""
