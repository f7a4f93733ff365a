"""What each figure shows. All are drawn from the comparison alone."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from jobs.report.comparison import Comparison, LayerProbe
from jobs.report.drawing import COLOURS, FAINT, INK, Panel, caption, colours_for
from steering.evaluation.baselines import PROMPTED, UNSTEERED
from steering.evaluation.pairs import PairShift
from steering.evaluation.results import Result
from steering.evaluation.standard import REFUSAL

Row = TypeVar("Row", bound=Result | LayerProbe | PairShift)

SCORES: dict[str, Callable[[Result], float]] = {
    "style": lambda row: row.style,
    "good answers": lambda row: row.good,
    "facts kept": lambda row: math.nan if row.facts_kept is None else row.facts_kept,
    "refusals": lambda row: row.failures[REFUSAL],
}


class Figures:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._colours = comparison, colours_for(comparison.methods)

    def panels(self) -> dict[str, list[Panel]]:
        """By figure. One with nothing to show has none."""
        kinds, labels = self._comparison.protocol.kinds, self._comparison.drawn_labels
        scores = ("good answers", "facts kept", "refusals")
        return {
            "good": [partial(self._good, label, kinds[0], score) for label in labels for score in scores],
            "strength": [partial(self._strength, label, kind) for kind in kinds for label in labels],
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
            axes.axhspan(-1, self._comparison.protocol.budget.facts_kept, color=FAINT, alpha=0.5, linewidth=0)

    def _strength(self, label: str, kind: str, axes: Axes, score: str = "style") -> None:
        baselines = self._sweep(label, kind, "residual_share", score, axes)
        for method, row in baselines.items():
            dashes = "--" if method == PROMPTED else ":"
            axes.axhline(SCORES[score](row), color=self._colours[method], linestyle=dashes, linewidth=1.3, label=method)
        shares = [row.residual_share for row in self._comparison.sweep]
        # The strengths grow by a factor, and 0 must still have a place.
        axes.set_xscale("function", functions=(lambda x: np.sign(x) * np.sqrt(np.abs(x)), lambda x: x * np.abs(x)))
        reach = max(map(abs, shares)) or 1
        sizes = [size for step in range(-6, 24) if reach / 12 < (size := 0.05 * 2**step) <= 1.1 * reach]
        axes.set_xticks([0, *(sign * size for sign in (-1, 1) for size in sizes)])
        axes.set(xlim=(1.1 * min(shares), 1.1 * max(shares)), xlabel="strength, as a share of the residual")
        axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")

    def _fluency(self, label: str, kind: str, axes: Axes) -> None:
        baselines = self._sweep(label, kind, "perplexity", "style", axes)
        for method, row in baselines.items():
            axes.plot(row.perplexity, row.style, "D", color=self._colours[method], label=method, zorder=4)
        limit = baselines[UNSTEERED].perplexity * self._comparison.protocol.budget.perplexity_ratio
        if math.isfinite(limit):
            axes.axvline(limit, color=INK, linewidth=1, linestyle="--", label="perplexity budget")
            axes.set_xscale("log")
            low, high = axes.get_xlim()
            axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 3, 5) if high < 50 * low else (1,)))
            axes.xaxis.set(minor_locator=NullLocator(), major_formatter="{x:g}")
        axes.set_xlabel("perplexity under the unsteered model")

    def _sweep(self, label: str, kind: str, across: str, score: str, axes: Axes) -> dict[str, Result]:
        """Draw each vector's path from the unsteered model. Returns the baselines' rows."""
        rows = [row for row in self._comparison.sweep if (row.label, row.kind) == (label, kind)]
        baselines = {row.method: row for row in rows if not row.strength}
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
