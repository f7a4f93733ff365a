"""`layers`: where a style can be read and where it can be steered, before any training."""

import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from jobs.cli.console import table
from jobs.cli.flags import add_flags
from jobs.settings import DEFAULT_MODEL, ModelSettings, SampleSettings, values
from jobs.settings.base import setting
from jobs.settings.config import settings_from
from steering.errors import InputError
from steering.files import atomic_write

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from steering.evaluation.intervals import Estimate

log = logging.getLogger(__name__)

BAR_WIDTH = 24
PLOT_SUFFIXES = (".svg", ".pdf")


def _plot_file(text: str) -> Path:
    path = values.path(text)
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise ValueError(f"{text!r} does not end in {' or '.join(PLOT_SUFFIXES)}")
    return path


@dataclass(frozen=True, kw_only=True)
class LayerSettings(ModelSettings, SampleSettings):
    """activations"""

    pooling: str = setting(values.one_of("last", "mean"), "{last,mean}", "of tokens (default: last)", "last")
    plot: Path | None = setting(_plot_file, "FILE", "draw both curves, as .svg or .pdf")


def add_layers_flags(parser: ArgumentParser) -> None:
    add_flags(parser, LayerSettings, config=True)
    parser.epilog = "The sample is bounded: 600 sentences, or with --limit up to 2,000."


def layers(args: Namespace) -> None:
    """Show where a style can be read and where it can be steered, and suggest --layers.

    The effect is the nats a token that held-out sentences gain under their own class's activation vector, against
    another class's. Each vector is a tenth of the residual's size.
    """
    from jobs.compare.diagnostics import EVERY_LAYER_SENTENCES, STORED_SENTENCES, layer_activations, sample_across_texts
    from jobs.run.long_texts import as_sentences
    from jobs.run.model import load_model
    from steering.evaluation.layer_effects import layer_effects
    from steering.evaluation.probes import TOO_FEW, Probe, suggest_layers
    from steering.model.architecture import choose_layers
    from steering.model.start import start_context
    from steering.progress import ProgressBar

    settings = settings_from(LayerSettings, **args.given)
    corpus = settings.read_corpus()
    log.info("%s", corpus.brief())
    limit = min(settings.limit or EVERY_LAYER_SENTENCES, STORED_SENTENCES)
    lm = load_model(settings, settings.model or DEFAULT_MODEL, settings.revision, settings.dtype)
    sample = replace(settings, limit=limit).sample(corpus)
    rows = sample_across_texts(as_sentences(lm, sample), max(limit, EVERY_LAYER_SENTENCES))
    log.info("Probing %d layers on %d sentences", lm.depth, len(rows))
    start_ids = start_context(lm, choose_layers(None, lm.depth))
    activations = layer_activations(lm, rows, start_ids, settings.pooling)
    probe = Probe.of(activations)
    if not probe.is_possible:
        raise InputError(f"Too few sentences: {TOO_FEW}. Give more DATA, or raise --limit or --max-chars.")
    with ProgressBar("Probing and steering", lm.depth, "layers") as bar:
        aucs = [probe.auc(layer) for layer in range(lm.depth)]
        effects = layer_effects(lm, activations, bar.update)

    suggested = suggest_layers(aucs)
    mean_effects = [effect.mean for effect in effects]
    strongest_layer = max(range(lm.depth), key=lambda layer: mean_effects[layer])
    print(_table(aucs, mean_effects))
    print(f"\nThe effect is largest at layer {strongest_layer}.")
    print(f"Suggested: --layers {','.join(map(str, suggested))}")
    middle_layer = suggested[len(suggested) // 2]
    auc = probe.roc(middle_layer).auc
    if auc.low <= 0.5:
        log.warning("Even there the AUC, %.2f, is not clearly above chance. Check the labels, or add data.", auc.mean)
    if settings.plot:
        _write_plot(settings.plot, aucs, effects)


def _table(aucs: Sequence[float], effects: Sequence[float]) -> str:
    def bar(share: float) -> str:
        return ("#" * round(share * BAR_WIDTH)).ljust(BAR_WIDTH)

    largest = max(*effects, 1e-9)
    auc_axis = "0.5".ljust(BAR_WIDTH - 1) + "1"
    rows: list[Sequence[object]] = [("layer", "AUC", auc_axis, "effect", "")]
    for layer, (auc, effect) in enumerate(zip(aucs, effects, strict=True)):
        rows.append((layer, f"{auc:.3f}", bar(2 * auc - 1), f"{effect:+.3f}", bar(effect / largest)))
    return table(rows)


def _write_plot(path: Path, aucs: Sequence[float], effects: Sequence["Estimate"]) -> None:
    from jobs.compare.figures import draw_figures

    def draw_aucs(axes: "Axes") -> None:
        axes.plot(aucs, "-o", label="a probe on the activations")
        axes.set(title="Where it can be read", xlabel="layer", ylabel="AUC")

    def draw_effects(axes: "Axes") -> None:
        means, lows, highs = zip(*effects, strict=True)
        axes.plot(means, "-o", color="C1", label="the activation vector, with its 95% interval")
        axes.fill_between(range(len(means)), lows, highs, color="C1", alpha=0.15, linewidth=0)
        axes.set(title="Where it steers", xlabel="layer", ylabel="nats a token")

    file_format = path.suffix.lower().removeprefix(".")
    [figure] = draw_figures([draw_aucs, draw_effects], [2], file_format)
    with atomic_write(path) as file:
        file.write(figure)
