"""The report's figures, as SVG. All are drawn from the comparison alone."""

import io
import logging
import math
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle
from operator import attrgetter
from typing import Any, TypeVar

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from jobs.compare.comparison import Comparison, LayerProbe
from steering.evaluation.baselines import PROMPTED, UNSTEERED
from steering.evaluation.evaluator import REFUSAL
from steering.evaluation.pairs import PairShift
from steering.evaluation.results import Result

log = logging.getLogger(__name__)

Row = TypeVar("Row", bound=Result | LayerProbe | PairShift)

SCORES: dict[str, Callable[[Result], float]] = {
    "style": lambda row: row.style,
    "good answers": lambda row: row.good,
    "facts kept": lambda row: math.nan if row.facts_kept is None else row.facts_kept,
    "refusals": lambda row: row.failures[REFUSAL],
}

INK = "#1f2430"
FAINT = "#e6e8ec"
# Okabe and Ito's colours, which readers with a colour vision deficiency can tell apart.
COLOURS = {
    "trained": "#0072b2",
    "activation": "#d55e00",
    "activation-matched": "#e69f00",
    "refined": "#6a3d9a",
    "contrast": "#009e73",
    "prompted": "#cc79a7",
    "vector-and-prompt": "#7a1f4b",
    "random": "#9aa0a8",
    "unsteered": INK,
}
SPARE_COLOURS = ("#56b4e9", "#b2182b", "#8c6d31")
PANEL_INCHES = (4.6, 3.0)
MARGIN_INCHES = (0.68, 0.52, 0.2, 0.42)  # of a panel: left, bottom, right and top
LEGEND_LINE_INCHES = 0.22
MOST_INCHES = 10.5  # a wider figure would have its text shrunk by the page
RC_PARAMS: dict = {
    "svg.fonttype": "none",  # text stays text, in any script
    "pdf.fonttype": 42,  # which journals ask for
    "svg.hashsalt": "stylevec",
    "text.parse_math": False,  # a $ in a label is a dollar
    "text.usetex": False,
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 10,
    "axes.titley": 1.0,
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa0a8",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": FAINT,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 1.6,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "lines.markersize": 5,
}

Panel = Callable[[Axes], None]


class Figures:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._colours = colours_for(comparison.methods)

    def panels(self) -> dict[str, list[Panel]]:
        """Return each figure's panels, by its name. A figure with nothing to show has no panels."""
        comparison = self._comparison
        kind = comparison.protocol.kinds[0]
        labels = comparison.drawn_labels
        good: list[Panel] = []
        for label in labels:
            for score in ("good answers", "facts kept", "refusals"):
                good.append(partial(self._good, label, kind, score))
        return {
            "good": good,
            "strength": [partial(self._strength, label, kind) for label in labels],
            "fluency": [partial(self._fluency, label, kind) for label in labels],
            "pairs": [partial(self._pairs, label) for label in labels] if comparison.pairs else [],
            "roc": [self._roc] if comparison.roc else [],
            "layers": [self._layers] if comparison.probe else [],
            "losses": [self._losses] if comparison.losses else [],
        }

    def _good(self, label: str, kind: str, score: str, axes: Axes) -> None:
        self._strength(label, kind, axes, score)
        axes.set_title(f"{caption(label, 18)}: {score}")
        if score == "facts kept":
            axes.axhspan(-1, self._comparison.protocol.budget.skills_kept, color=FAINT, alpha=0.5, linewidth=0)

    def _strength(self, label: str, kind: str, axes: Axes, score: str = "style") -> None:
        baselines = self._sweep(label, kind, "residual_share", score, axes)
        for method, row in baselines.items():
            dashes = "--" if method == PROMPTED else ":"
            axes.axhline(SCORES[score](row), color=self._colours[method], linestyle=dashes, linewidth=1.3, label=method)
        _set_share_axis(axes, [row.residual_share for row in self._comparison.sweep])

    def _fluency(self, label: str, kind: str, axes: Axes) -> None:
        baselines = self._sweep(label, kind, "perplexity", "style", axes)
        for method, row in baselines.items():
            axes.plot(row.perplexity, row.style, "D", color=self._colours[method], label=method, zorder=4)
        if math.isfinite(baselines[UNSTEERED].perplexity):
            axes.set_xscale("log")
            low, high = axes.get_xlim()
            ticks_in_a_decade = (1, 2, 3, 5) if high < 50 * low else (1,)
            axes.xaxis.set(major_locator=LogLocator(subs=ticks_in_a_decade))
            axes.xaxis.set(minor_locator=NullLocator(), major_formatter="{x:g}")
        axes.set_xlabel("perplexity under the unsteered model")

    def _sweep(self, label: str, kind: str, x_field: str, score: str, axes: Axes) -> dict[str, Result]:
        """Draw each vector's path from the unsteered model. Return the baselines' results, by method."""
        comparison = self._comparison
        swept = [row for row in comparison.sweep if (row.label, row.kind) == (label, kind)]
        prompted = [row for row in comparison.results if (row.method, row.label, row.kind) == (PROMPTED, label, kind)]
        baselines = {row.method: row for row in swept + prompted if not row.strength}
        steered = [row for row in swept if row.strength]
        recommended = comparison.recommended
        x_of = attrgetter(x_field)
        y_of = SCORES[score]

        for method, rows, line in self._by_method(steered):
            path = sorted([baselines[UNSTEERED], *rows], key=lambda row: row.strength)
            axes.plot([x_of(row) for row in path], [y_of(row) for row in path], **line)
            for row in rows:
                is_recommended = (method, label, row.strength) in recommended
                marker = {"marker": "*", "markersize": 13} if is_recommended else {"marker": "o"}
                fill = "white" if row.over_budget else line["color"]
                axes.plot(x_of(row), y_of(row), **marker, color=line["color"], markerfacecolor=fill, zorder=3)
        axes.set(title=f"{caption(label, 22)}, {caption(kind, 12)} prompts", ylim=(-0.04, 1.06), ylabel=score)
        return baselines

    def _pairs(self, label: str, axes: Axes) -> None:
        class_shifts = [row for row in self._comparison.pairs if row.label == label]
        for method, rows, line in self._by_method(class_shifts):
            if method in (PROMPTED, UNSTEERED):
                axes.axhline(rows[0].shift, linestyle="--" if method == PROMPTED else ":", **line)
                continue
            origin = (0.0, 0.0, 0.0, 0.0)
            measured = [(row.residual_share, row.shift, row.low, row.high) for row in rows]
            points = sorted([origin, *measured])
            shares, shifts, lows, highs = zip(*points, strict=True)
            axes.plot(shares, shifts, marker="o", **line)
            axes.fill_between(shares, lows, highs, color=line["color"], alpha=0.12, linewidth=0)
        axes.set(title=caption(label), xlabel="strength, as a share of the residual", ylabel="change in log-odds")
        axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")

    def _roc(self, axes: Axes) -> None:
        axes.plot([0, 1], [0, 1], color=COLOURS["random"], linestyle=":")
        for _, [row], line in self._by_method(self._comparison.roc):
            rates = row.true_positive_rates
            axes.plot([0, *np.linspace(0, 1, len(rates))], [0, *rates], **line)
        axes.set(xlabel="false positive rate", ylabel="true positive rate", xlim=(-0.02, 1.02), ylim=(0, 1.02))

    def _layers(self, axes: Axes) -> None:
        for layer in self._comparison.layers:
            axes.axvspan(layer - 0.5, layer + 0.5, color=FAINT, linewidth=0, label="steered layers")
        axes.axhline(0.5, color=COLOURS["random"], linestyle=":")
        for _, rows, line in self._by_method(self._comparison.probe):
            axes.plot([row.layer for row in rows], [row.auc for row in rows], marker="o", markersize=3, **line)
        axes.set(xlabel="layer", ylabel="AUC", ylim=(None, 1.01))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))

    def _losses(self, axes: Axes) -> None:
        losses = self._comparison.losses
        assert losses
        counts = np.array(losses.counts)
        limit = losses.max_loss
        middles = (np.arange(len(counts)) + 0.5) * losses.bin_width
        bar_width = 0.9 * losses.bin_width
        below = middles < limit
        above = middles > limit
        axes.bar(middles[below], counts[below], bar_width, color=COLOURS["trained"], label="kept")
        axes.bar(middles[above], counts[above], bar_width, color=COLOURS["random"], label="not kept")
        axes.axvline(limit, color=INK, linewidth=1, linestyle="--", label=f"filter: {limit:g}")
        axes.set(xlabel="loss in nats (the last bar takes all beyond)", ylabel="sentences")
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))

    def _by_method(self, rows: list[Row]) -> Iterator[tuple[str, list[Row], dict[str, Any]]]:
        """Yield each method that has rows, with those rows and the properties of its line."""
        for method, colour in self._colours.items():
            method_rows = [row for row in rows if row.method == method]
            if method_rows:
                yield method, method_rows, {"color": colour, "label": caption(method), "linewidth": 1.6}


def _set_share_axis(axes: Axes, shares: Sequence[float]) -> None:
    """Give the x-axis a signed square-root scale, since the strengths grow by a factor and 0 must still be shown."""
    axes.set_xscale("function", functions=(lambda x: np.sign(x) * np.sqrt(np.abs(x)), lambda x: x * np.abs(x)))
    largest = max(map(abs, shares)) or 0.05
    doublings = [0.05 * 2**step for step in range(-6, 24)]
    ticks = [tick for tick in doublings if largest / 5 < tick <= 1.1 * largest]
    negative_ticks = [-tick for tick in ticks]
    axes.set_xticks([0, *negative_ticks, *ticks])
    axes.set(xlim=(1.1 * min(shares), 1.1 * max(shares) or 0.05), xlabel="strength, as a share of the residual")
    axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")


def colours_for(methods: Sequence[str]) -> dict[str, str]:
    spare = cycle(SPARE_COLOURS)
    # Activations are probed even if the run has no `activation` method.
    return {method: COLOURS.get(method) or next(spare) for method in (*methods, "activation")}


def caption(text: str, width: int = 28) -> str:
    """Return a user's text on one short line, without the characters that XML forbids."""
    text = "".join(" " if unicodedata.category(char) in ("Cc", "Cs", "Cn", "Zl", "Zp") else char for char in text)
    return text if len(text) <= width else text[: width - 1] + "…"


def draw_figures(panels: Sequence[Panel], layouts: Sequence[int], form: str = "svg") -> list[bytes]:
    """Draw the panels under one legend, and return one file for each number of columns in `layouts`."""
    with matplotlib.rc_context(RC_PARAMS), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing")
        figure = Figure()
        legend: dict[str, Artist] = {}
        for panel in panels:
            axes = figure.add_axes((0, 0, 1, 1))
            panel(axes)
            handles, names = axes.get_legend_handles_labels()
            legend.update(zip(names, handles, strict=True))
        files = [_render(figure, legend, columns, form) for columns in layouts]
    lacks_glyphs = any("Glyph" in str(warning.message) for warning in caught)
    if lacks_glyphs and form == "pdf":  # a browser shows an SVG with its own fonts
        log.warning("A figure's PDF has boxes for letters that its font lacks. Print the SVG beside it from a browser.")
    return files


def _render(figure: Figure, legend: dict[str, Artist], columns: int, form: str) -> bytes:
    """Lay the panels out in `columns` columns, and return the file's content.

    The margins are fixed, since matplotlib would take longer to fit them than to draw the figure.
    """
    longest_name = max(map(len, legend), default=0)
    names_in_a_line = max(1, 46 * columns // (longest_name + 5))
    legend_lines = math.ceil(len(legend) / names_in_a_line)
    rows = math.ceil(len(figure.axes) / columns)
    width = min(PANEL_INCHES[0], MOST_INCHES / columns)
    height = PANEL_INCHES[1]
    figure.set_size_inches(width * columns, height * rows + LEGEND_LINE_INCHES * legend_lines)

    left, bottom, right, top = MARGIN_INCHES
    size = (width - left - right, height - bottom - top)
    for index, axes in enumerate(figure.axes):
        row, column = divmod(index, columns)
        corner = (width * column + left, height * (rows - 1 - row) + bottom)
        box = np.array([corner, size]) / figure.get_size_inches()
        axes.set_position(tuple(box.flat))

    figure.legends.clear()
    if legend:
        figure.legend(legend.values(), legend, loc="upper center", ncols=math.ceil(len(legend) / legend_lines))
    buffer = io.BytesIO()
    date_key = "Date" if form == "svg" else "CreationDate"
    figure.savefig(buffer, format=form, metadata={date_key: None, "Creator": None})
    return buffer.getvalue()
