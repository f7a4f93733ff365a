"""A comparison's held-out pairs of answers, and the settings under which their log-odds are measured."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from jobs.compare.cache import ComparisonCache
from jobs.compare.held_out import seen_rows
from jobs.corpus import Options, Row, read_corpus
from jobs.corpus.chats import messages_of
from jobs.corpus.readers.columns import UnclearColumns
from jobs.run.folder import Run
from jobs.wording import listed, printable
from steering.errors import InputError
from steering.evaluation.baselines import PROMPTED, UNSTEERED
from steering.evaluation.bench import Bench
from steering.evaluation.evaluate import Evaluation
from steering.evaluation.pairs import Pair, PairBench, PairChange, PairShift
from steering.evaluation.scores import Setting

log = logging.getLogger(__name__)

MOST_PAIRS = 64  # of the corpus. A file's are all taken
FACTORS = (0.5, 1, 2)  # of the chosen strength


def held_out_pairs(run: Run, labels: Sequence[str], file: Path | None) -> list[Pair]:
    """The pairs of which no row went into a style vector, or was read by refining."""
    used = seen_rows(run)
    if file:
        rows = [row._asdict() for row in sorted(_rows_in(file, labels))]
        seen = {*used["id"].to_pylist()}
        touched = {row["pair"] for row in rows if row["id"] in seen}
        if not (pairs := _pairs((row for row in rows if row["pair"] not in touched), labels)):
            raise InputError(
                f"{file} has no pair of answers of {printable(listed(labels))} that the run has not used. "
                "Give --pairs a file with a column for each class, or with answers of two classes to each prompt."
            )
        return pairs
    if not run.has("pair"):
        return []
    unused = run.corpus.filter(~pc.field("pair").isin(used["pair"].combine_chunks()))
    unused = unused.sort_by([("pair", "ascending"), ("id", "ascending")]).slice(0, 100 * MOST_PAIRS)
    return _pairs(unused.to_pylist(), labels)[:MOST_PAIRS]


def pair_shifts(
    run: Run,
    pairs: Sequence[Pair],
    found: Evaluation,
    bench: Bench,
    cache: ComparisonCache,
    is_fixed: bool,
) -> tuple[list[PairShift], list[PairChange]]:
    """Around each vector's chosen strength, or where the user has fixed the strengths, at those."""
    if not pairs:
        return [], []
    chosen = dict.fromkeys(Setting(row.method, row.label, row.strength) for row in found.results)
    settings = [own for own in chosen if own.method in (UNSTEERED, PROMPTED)]
    if is_fixed:
        settings += dict.fromkeys(
            Setting(row.method, row.label, row.strength) for row in found.sweep + found.results if row.strength
        )
    else:
        settings += [own._replace(strength=own.strength * x) for own in chosen if own.strength for x in FACTORS]
    measuring = PairBench(bench, pairs, run.manifest.start_ids, cache.pairs, cache.save)
    log.info("Measuring %d settings on %d pairs", len(settings), len(measuring.pairs))
    return measuring.shifts(settings)


def _rows_in(file: Path, labels: Sequence[str]) -> list[Row]:
    try:
        return read_corpus([str(file.absolute())], Options()).rows
    except UnclearColumns:
        return read_corpus([str(file.absolute())], Options(class_columns=",".join(labels))).rows


def _pairs(rows: Iterable[dict[str, Any]], labels: Sequence[str]) -> list[Pair]:
    known, groups = {label.casefold(): label for label in labels}, dict[tuple[str, str], dict[str, str]]()
    for row in rows:
        if row["pair"] and (label := known.get(row["label"].casefold())):
            groups.setdefault((row["pair"], row.get("prompt", "")), {}).setdefault(label, row["text"])
    return [Pair(messages_of(prompt), own) for (_, prompt), own in sorted(groups.items()) if len(own) > 1]
