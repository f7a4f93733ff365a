"""`data` and `layers`: a look at labelled text before any run."""

import json
import logging
import sys
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median_low

from jobs.cli.console import table
from jobs.cli.flags import add_flags
from jobs.corpus import Corpus, Row
from jobs.corpus.chats import messages_of
from jobs.settings import DEFAULT_MODEL, ModelSettings, SampleSettings, values
from jobs.settings.base import setting
from jobs.settings.config import settings_from
from jobs.wording import counted, excerpt
from steering.errors import InputError

log = logging.getLogger(__name__)

_CLASSES_SHOWN = 30
_ROWS_SHOWN = 6

BAR_WIDTH = 40


def add_data_flags(parser: ArgumentParser) -> None:
    add_flags(parser, SampleSettings)
    parser.add_argument(
        "--jsonl", action="store_true", help='print one {"id", "text", "label"} a line, with any "prompt"'
    )


def data(args: Namespace) -> None:
    """Show what would be read from labelled text, without loading a model."""
    settings = SampleSettings(**args.given)
    corpus = settings.read_corpus()
    if not (rows := settings.sample(corpus)):
        shortest = min(len(row.text) for row in corpus.rows)
        raise InputError(
            f"No text is shorter than {settings.max_chars} characters. Raise --max-chars above {shortest}."
        )
    if args.jsonl:
        _print_json_lines(rows)
        for line in corpus.skipped:
            log.warning("Skipped %s", line)
    else:
        print(*_summary(corpus, rows), sep="\n", flush=True)
    for notice in corpus.notices:
        log.warning("%s", notice)


def _print_json_lines(rows: list[Row]) -> None:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON Lines is UTF-8 in every locale
    plain, escaped = json.JSONEncoder(ensure_ascii=False), json.JSONEncoder()
    for row in rows:
        encoder = plain if (row.text + row.label + row.prompt).isprintable() else escaped  # for a terminal
        prompt = {"prompt": messages_of(row.prompt)} if row.prompt else {}
        sys.stdout.write(encoder.encode({"id": row.id, "text": row.text, "label": row.label, **prompt}) + "\n")


def _summary(corpus: Corpus, rows: list[Row]) -> Iterator[str]:
    lengths = defaultdict(list)
    for row in rows:
        lengths[row.label].append(len(row.text))
    labels = sorted(lengths, key=lambda label: -len(lengths[label]))
    names = {label: excerpt(label, 30) for label in [*labels[:_CLASSES_SHOWN], *(r.label for r in rows[:_ROWS_SHOWN])]}
    width = max(len("class"), *map(len, names.values()))

    yield from (f"Read {source}" for source in corpus.sources)
    yield from (f"Skipped {line}" for line in corpus.skipped)
    selected = f", selected from {len(corpus.rows):,}" if len(rows) < len(corpus.rows) else ""
    yield f"\n{counted(len(rows), 'row')} in {counted(len(labels), 'class')}{selected}. Lengths are in characters.\n"
    yield f"  {'class':{width}} {'rows':>9} {'shortest':>9} {'median':>9} {'longest':>9}"
    for label in labels[:_CLASSES_SHOWN]:
        figures = (measure(lengths[label]) for measure in (len, min, median_low, max))
        yield f"  {names[label]:{width}} " + " ".join(f"{figure:9,}" for figure in figures)
    if len(labels) > _CLASSES_SHOWN:
        yield f"  and {len(labels) - _CLASSES_SHOWN:,} more"
    yield "\nThe first rows in sample order:\n"
    for row in rows[:_ROWS_SHOWN]:
        yield f"  {names[row.label]:{width}}  {excerpt(row.text, 90)}"
        if row.prompt:
            yield f"  {'':{width}}    in answer to: {excerpt(row.prompt, 74)}"


@dataclass(frozen=True, kw_only=True)
class LayerSettings(ModelSettings, SampleSettings):
    """activations"""

    pooling: str = setting(values.one_of("last", "mean"), "{last,mean}", "of tokens (default: last)", "last")


def add_layers_flags(parser: ArgumentParser) -> None:
    add_flags(parser, LayerSettings, config=True)
    parser.epilog = "The sample is bounded: 600 sentences, or with --limit up to 2,000."


def layers(args: Namespace) -> None:
    """Probe every layer's activations, and suggest --layers before any training."""
    from jobs.compare.diagnostics import EVERY_LAYER_SENTENCES, STORED_SENTENCES, across_texts, probe_layers
    from jobs.run.long_texts import as_sentences
    from jobs.run.model import load_model
    from steering.evaluation.probes import TOO_FEW, suggest_layers
    from steering.model.architecture import choose_layers
    from steering.model.start import start_context

    settings = settings_from(LayerSettings, **args.given)
    corpus = settings.read_corpus()
    log.info("%s", corpus.brief())
    most = min(settings.limit or EVERY_LAYER_SENTENCES, STORED_SENTENCES)
    lm = load_model(settings, settings.model or DEFAULT_MODEL, settings.revision, settings.dtype)
    rows = across_texts(
        as_sentences(lm, replace(settings, limit=most).sample(corpus)), max(most, EVERY_LAYER_SENTENCES)
    )
    log.info("Probing %d layers on %d sentences", lm.depth, len(rows))
    probe = probe_layers(lm, rows, start_context(lm, choose_layers(None, lm.depth)), settings.pooling)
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
