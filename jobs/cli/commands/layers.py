"""Probe every layer's activations, and suggest --layers before any training."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from jobs.cli.console import table
from jobs.cli.flags import DEFAULT_MODEL, add_model_flags
from jobs.corpus import add_corpus_flags, add_selection_flags, corpus_from, select
from steering.errors import InputError
from steering.model.layers import choose_layers

log = logging.getLogger(__name__)

BAR_WIDTH = 40


def add_arguments(parser: ArgumentParser) -> None:
    add_corpus_flags(parser)
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="read flags from a file")
    parser.add_argument("--pooling", choices=("last", "mean"), default="last", help="of tokens (default: last)")
    add_selection_flags(parser)
    add_model_flags(parser, default=DEFAULT_MODEL)
    parser.epilog = "The sample is bounded: 600 sentences, or with --limit up to 2,000."


def run(args: Namespace) -> None:
    from jobs.compare.probing import EVERY_LAYER_SENTENCES, STORED_SENTENCES
    from jobs.models import load_model
    from steering.evaluation.probes import TOO_FEW, every_layer, suggest_layers
    from steering.model.sentences import tokenised
    from steering.model.start import start_context

    corpus = corpus_from(args)
    log.info("%s", corpus.brief())
    limit = min(args.limit or EVERY_LAYER_SENTENCES, STORED_SENTENCES)
    rows = select(corpus.rows, seed=args.seed or 0, limit=limit, max_chars=args.max_chars)
    lm = load_model(args, args.model or DEFAULT_MODEL, args.revision, args.dtype)
    log.info("Probing %d layers on %d sentences", lm.depth, len(rows))
    start_ids = start_context(lm, choose_layers(None, lm.depth))
    probe = every_layer(lm, tokenised(lm, rows, start_ids), start_ids, args.pooling)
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
