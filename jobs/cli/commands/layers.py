"""Probe every layer's activations, and suggest --layers before any training."""

import logging
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass, replace

from jobs.cli.console import table
from jobs.cli.flags import add_flags
from jobs.corpus.chats import messages_of
from jobs.settings import DEFAULT_MODEL, ModelSettings, SampleSettings, values
from jobs.settings.base import setting
from jobs.settings.config import settings_from
from steering.errors import InputError
from steering.model.layers import choose_layers

log = logging.getLogger(__name__)

BAR_WIDTH = 40


@dataclass(frozen=True, kw_only=True)
class LayerSettings(ModelSettings, SampleSettings):
    """activations"""

    pooling: str = setting(values.one_of("last", "mean"), "{last,mean}", "of tokens (default: last)", "last")


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser, LayerSettings, config=True)
    parser.epilog = "The sample is bounded: 600 sentences, or with --limit up to 2,000."


def run(args: Namespace) -> None:
    from jobs.compare.probing import EVERY_LAYER_SENTENCES, STORED_SENTENCES
    from jobs.models import load_model
    from steering.evaluation.probes import TOO_FEW, every_layer, suggest_layers
    from steering.model.sentences import tokenised
    from steering.model.start import start_context

    settings = settings_from(LayerSettings, **args.given)
    corpus = settings.read_corpus()
    log.info("%s", corpus.brief())
    rows = replace(settings, limit=min(settings.limit or EVERY_LAYER_SENTENCES, STORED_SENTENCES)).sample(corpus)
    lm = load_model(settings, settings.model or DEFAULT_MODEL, settings.revision, settings.dtype)
    log.info("Probing %d layers on %d sentences", lm.depth, len(rows))
    start_ids = start_context(lm, choose_layers(None, lm.depth))
    sentences = tokenised(lm, ((row.id, row.text, row.label, messages_of(row.prompt)) for row in rows), start_ids)
    probe = every_layer(lm, sentences, start_ids, settings.pooling)
    if not probe.is_possible:
        raise InputError(f"Too few sentences: {TOO_FEW}. Give more DATA, or raise --limit or --max-chars.")

    aucs = [probe.auc(layer) for layer in range(lm.depth)]
    suggested = suggest_layers(aucs)
    bars = ["#" * round(2 * (auc - 0.5) * BAR_WIDTH) for auc in aucs]
    lines = [
        (layer, f"{auc:.3f}", bar.ljust(BAR_WIDTH)) for layer, (auc, bar) in enumerate(zip(aucs, bars, strict=True))
    ]
    print(table([("layer", "AUC", "0.5".ljust(BAR_WIDTH - 1) + "1"), *lines]))
    print(f"\nSuggested: --layers {','.join(map(str, suggested))}")
    if (auc := probe.roc(suggested[len(suggested) // 2]).auc).low <= 0.5:
        log.warning("Even there the AUC, %.2f, is not clearly above chance. Check the labels, or add data.", auc.mean)
