"""The report's figures, as SVG. All are drawn from the comparison alone."""

import io
import logging
import math
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle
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

INK, FAINT = "#1f2430", "#e6e8ec"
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
MOST_INCHES = 10.5  # across, or else the page would shrink the text
LOOK: dict = {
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
        self._comparison, self._colours = comparison, colours_for(comparison.methods)

    def panels(self) -> dict[str, list[Panel]]:
        """By figure. One with nothing to show has none."""
        kinds, labels = self._comparison.protocol.kinds, self._comparison.drawn_labels
        scores = ("good answers", "facts kept", "refusals")
        return {
            "good": [partial(self._good, label, kinds[0], score) for label in labels for score in scores],
            "strength": [partial(self._strength, label, kinds[0]) for label in labels],
            "fluency": [partial(self._fluency, label, kinds[0]) for label in labels],
            "pairs": [partial(self._pairs, label) for label in labels if self._comparison.pairs],
            "roc": [self._roc] if self._comparison.roc else [],
            "layers": [self._layers] if self._comparison.probe else [],
            "losses": [self._losses] if self._comparison.losses else [],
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
        shares = [row.residual_share for row in self._comparison.sweep]
        # The strengths grow by a factor, and 0 must still have a place.
        axes.set_xscale("function", functions=(lambda x: np.sign(x) * np.sqrt(np.abs(x)), lambda x: x * np.abs(x)))
        reach = max(map(abs, shares)) or 0.05
        sizes = [size for step in range(-6, 24) if reach / 5 < (size := 0.05 * 2**step) <= 1.1 * reach]
        axes.set_xticks([0, *(sign * size for sign in (-1, 1) for size in sizes)])
        axes.set(xlim=(1.1 * min(shares), 1.1 * max(shares) or 0.05), xlabel="strength, as a share of the residual")
        axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")

    def _fluency(self, label: str, kind: str, axes: Axes) -> None:
        baselines = self._sweep(label, kind, "perplexity", "style", axes)
        for method, row in baselines.items():
            axes.plot(row.perplexity, row.style, "D", color=self._colours[method], label=method, zorder=4)
        if math.isfinite(baselines[UNSTEERED].perplexity):
            axes.set_xscale("log")
            low, high = axes.get_xlim()
            axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 3, 5) if high < 50 * low else (1,)))
            axes.xaxis.set(minor_locator=NullLocator(), major_formatter="{x:g}")
        axes.set_xlabel("perplexity under the unsteered model")

    def _sweep(self, label: str, kind: str, across: str, score: str, axes: Axes) -> dict[str, Result]:
        """Draw each vector's path from the unsteered model. Returns the baselines' rows."""
        rows = [row for row in self._comparison.sweep if (row.label, row.kind) == (label, kind)]
        asked = [
            row for row in self._comparison.results if (row.method, row.label, row.kind) == (PROMPTED, label, kind)
        ]
        baselines = {row.method: row for row in rows + asked if not row.strength}
        chosen, height = self._comparison.recommended, SCORES[score]
        for method, own, look in self._by_method([row for row in rows if row.strength]):
            path = sorted([baselines[UNSTEERED], *own], key=lambda row: row.strength)
            axes.plot([getattr(row, across) for row in path], [height(row) for row in path], **look)
            for row in own:
                shape = (
                    {"marker": "*", "markersize": 13} if (method, label, row.strength) in chosen else {"marker": "o"}
                )
                fill = "white" if row.over_budget else look["color"]
                axes.plot(
                    getattr(row, across), height(row), **shape, color=look["color"], markerfacecolor=fill, zorder=3
                )
        axes.set(title=f"{caption(label, 22)}, {caption(kind, 12)} prompts", ylim=(-0.04, 1.06), ylabel=score)
        return baselines

    def _pairs(self, label: str, axes: Axes) -> None:
        for method, own, look in self._by_method([row for row in self._comparison.pairs if row.label == label]):
            if method in (PROMPTED, UNSTEERED):
                axes.axhline(own[0].shift, linestyle="--" if method == PROMPTED else ":", **look)
                continue
            points = sorted([(0.0, 0.0, 0.0, 0.0), *((r.residual_share, r.shift, r.low, r.high) for r in own)])
            shares, shifts, lows, highs = zip(*points, strict=True)
            axes.plot(shares, shifts, marker="o", **look)
            axes.fill_between(shares, lows, highs, color=look["color"], alpha=0.12, linewidth=0)
        axes.set(title=caption(label), xlabel="strength, as a share of the residual", ylabel="change in log-odds")
        axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")

    def _roc(self, axes: Axes) -> None:
        axes.plot([0, 1], [0, 1], color=COLOURS["random"], linestyle=":")
        for _, [row], look in self._by_method(self._comparison.roc):
            rates = row.true_positive_rates
            axes.plot([0, *np.linspace(0, 1, len(rates))], [0, *rates], **look)
        axes.set(xlabel="false positive rate", ylabel="true positive rate", xlim=(-0.02, 1.02), ylim=(0, 1.02))

    def _layers(self, axes: Axes) -> None:
        for layer in self._comparison.layers:
            axes.axvspan(layer - 0.5, layer + 0.5, color=FAINT, linewidth=0, label="steered layers")
        axes.axhline(0.5, color=COLOURS["random"], linestyle=":")
        for _, own, look in self._by_method(self._comparison.probe):
            axes.plot([row.layer for row in own], [row.auc for row in own], marker="o", markersize=3, **look)
        axes.set(xlabel="layer", ylabel="AUC", ylim=(None, 1.01))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))

    def _losses(self, axes: Axes) -> None:
        losses = self._comparison.losses
        assert losses
        counts, limit = np.array(losses.counts), losses.max_loss
        middles = (np.arange(len(counts)) + 0.5) * losses.bin_width
        for name, own, colour in (("kept", middles < limit, "trained"), ("not kept", middles > limit, "random")):
            axes.bar(middles[own], counts[own], 0.9 * losses.bin_width, color=COLOURS[colour], label=name)
        axes.axvline(limit, color=INK, linewidth=1, linestyle="--", label=f"filter: {limit:g}")
        axes.set(xlabel="loss in nats (the last bar takes all beyond)", ylabel="sentences")
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))

    def _by_method(self, rows: list[Row]) -> Iterator[tuple[str, list[Row], dict[str, Any]]]:
        for method, colour in self._colours.items():
            if own := [row for row in rows if row.method == method]:
                yield method, own, {"color": colour, "label": caption(method), "linewidth": 1.6}


def colours_for(methods: Sequence[str]) -> dict[str, str]:
    spare = cycle(SPARE_COLOURS)
    # Activations are probed even where they are no method of the run.
    return {method: COLOURS.get(method) or next(spare) for method in (*methods, "activation")}


def caption(text: str, width: int = 28) -> str:
    """A user's text on one short line, with nothing that XML forbids."""
    text = "".join(" " if unicodedata.category(char) in ("Cc", "Cs", "Cn", "Zl", "Zp") else char for char in text)
    return text if len(text) <= width else text[: width - 1] + "…"


def drawn(panels: Sequence[Panel], layouts: Sequence[int], form: str = "svg") -> list[bytes]:
    """The panels under one legend, once for each number of columns in `layouts`."""
    with matplotlib.rc_context(LOOK), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing")
        figure, legend = Figure(), dict[str, Artist]()
        for panel in panels:
            panel(axes := figure.add_axes((0, 0, 1, 1)))
            legend |= {name: handle for handle, name in zip(*axes.get_legend_handles_labels(), strict=True)}
        files = [_laid_out(figure, legend, columns, form) for columns in layouts]
    if form == "pdf" and any("Glyph" in str(own.message) for own in caught):  # a browser has fonts of its own
        log.warning("A figure's PDF has boxes for letters that its font lacks. Print the SVG beside it from a browser.")
    return files


def _laid_out(figure: Figure, legend: dict[str, Artist], columns: int, form: str) -> bytes:
    """The margins are fixed, since matplotlib would take longer to fit them than to draw the figure."""
    names_in_a_line = max(1, 46 * columns // (max(map(len, legend), default=0) + 5))
    rows, lines = math.ceil(len(figure.axes) / columns), math.ceil(len(legend) / names_in_a_line)
    width, height = min(PANEL_INCHES[0], MOST_INCHES / columns), PANEL_INCHES[1]
    figure.set_size_inches(width * columns, height * rows + LEGEND_LINE_INCHES * lines)
    left, bottom, right, top = MARGIN_INCHES
    for place, axes in enumerate(figure.axes):
        corner = (width * (place % columns) + left, height * (rows - 1 - place // columns) + bottom)
        inches = np.array([corner, (width - left - right, height - bottom - top)])
        axes.set_position(tuple((inches / figure.get_size_inches()).flat))
    figure.legends.clear()
    if legend:
        figure.legend(legend.values(), legend, loc="upper center", ncols=math.ceil(len(legend) / lines))
    figure.savefig(
        buffer := io.BytesIO(),
        format=form,
        metadata={"Date" if form == "svg" else "CreationDate": None, "Creator": None},
    )
    return buffer.getvalue()
