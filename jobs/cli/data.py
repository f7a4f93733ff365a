"""`data`: a look at labelled text before any run."""

import json
import logging
import sys
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator
from statistics import median_low

from jobs.cli.flags import add_flags
from jobs.corpus import Corpus, Row
from jobs.corpus.chats import messages_of
from jobs.settings import SampleSettings
from jobs.wording import counted, excerpt
from steering.errors import InputError

log = logging.getLogger(__name__)

_CLASSES_SHOWN = 30
_ROWS_SHOWN = 6


def add_data_flags(parser: ArgumentParser) -> None:
    add_flags(parser, SampleSettings)
    parser.add_argument(
        "--jsonl", action="store_true", help='print one {"id", "text", "label"} a line, with any "prompt"'
    )


def data(args: Namespace) -> None:
    """Show what would be read from labelled text, without loading a model."""
    settings = SampleSettings(**args.given)
    corpus = settings.read_corpus()
    rows = settings.sample(corpus)
    if not rows:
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
    plain_encoder = json.JSONEncoder(ensure_ascii=False)
    escaping_encoder = json.JSONEncoder()  # keeps unprintable characters from reaching a terminal
    for row in rows:
        record: dict[str, object] = {"id": row.id, "text": row.text, "label": row.label}
        if row.prompt:
            record["prompt"] = messages_of(row.prompt)
        is_printable = (row.text + row.label + row.prompt).isprintable()
        encoder = plain_encoder if is_printable else escaping_encoder
        sys.stdout.write(encoder.encode(record) + "\n")


def _summary(corpus: Corpus, rows: list[Row]) -> Iterator[str]:
    lengths = defaultdict(list)
    for row in rows:
        lengths[row.label].append(len(row.text))
    labels = sorted(lengths, key=lambda label: -len(lengths[label]))
    shown_labels = labels[:_CLASSES_SHOWN] + [row.label for row in rows[:_ROWS_SHOWN]]
    names = {label: excerpt(label, 30) for label in shown_labels}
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
