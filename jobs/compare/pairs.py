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

MOST_PAIRS = 64  # from the corpus. All pairs of a file are taken
STRENGTH_FACTORS = (0.5, 1, 2)  # multiples of the chosen strength


def held_out_pairs(run: Run, labels: Sequence[str], file: Path | None) -> list[Pair]:
    """Return the pairs of which no row went into a style vector or was read by refining."""
    seen = seen_rows(run)
    if file:
        return _unseen_pairs_in(file, labels, set(seen["id"].to_pylist()))
    if not run.has("pair"):
        return []
    unseen = run.corpus.filter(~pc.field("pair").isin(seen["pair"].combine_chunks()))
    unseen = unseen.sort_by([("pair", "ascending"), ("id", "ascending")]).slice(0, 100 * MOST_PAIRS)
    return _pairs(unseen.to_pylist(), labels)[:MOST_PAIRS]


def pair_shifts(
    run: Run,
    pairs: Sequence[Pair],
    evaluation: Evaluation,
    bench: Bench,
    cache: ComparisonCache,
    has_fixed_strengths: bool,
) -> tuple[list[PairShift], list[PairChange]]:
    """Measure the shifts in log-odds around each vector's chosen strength, or at the strengths that the user fixed."""
    if not pairs:
        return [], []
    tested = dict.fromkeys(Setting(row.method, row.label, row.strength) for row in evaluation.results)
    settings = [setting for setting in tested if setting.method in (UNSTEERED, PROMPTED)]
    if has_fixed_strengths:
        steered = [row for row in evaluation.sweep + evaluation.results if row.strength]
        settings += dict.fromkeys(Setting(row.method, row.label, row.strength) for row in steered)
    else:
        for setting in tested:
            if setting.strength:
                settings += [setting._replace(strength=setting.strength * factor) for factor in STRENGTH_FACTORS]
    pair_bench = PairBench(bench, pairs, run.manifest.start_ids, cache.pairs, cache.save)
    log.info("Measuring %d settings on %d pairs", len(settings), len(pair_bench.pairs))
    return pair_bench.shifts(settings)


def _unseen_pairs_in(file: Path, labels: Sequence[str], seen_ids: set[str]) -> list[Pair]:
    rows = [row._asdict() for row in sorted(_rows_in(file, labels))]
    seen_pairs = {row["pair"] for row in rows if row["id"] in seen_ids}
    unseen_rows = [row for row in rows if row["pair"] not in seen_pairs]
    pairs = _pairs(unseen_rows, labels)
    if not pairs:
        raise InputError(
            f"{file} has no pair of answers of {printable(listed(labels))} that the run has not used. "
            "Give --pairs a file with a column for each class, or with answers of two classes to each prompt."
        )
    return pairs


def _rows_in(file: Path, labels: Sequence[str]) -> list[Row]:
    try:
        return read_corpus([str(file.absolute())], Options()).rows
    except UnclearColumns:
        return read_corpus([str(file.absolute())], Options(class_columns=",".join(labels))).rows


def _pairs(rows: Iterable[dict[str, Any]], labels: Sequence[str]) -> list[Pair]:
    """Group the rows by pair and prompt, and return the groups that have answers of at least two classes."""
    known = {label.casefold(): label for label in labels}
    groups: dict[tuple[str, str], dict[str, str]] = {}
    for row in rows:
        label = known.get(row["label"].casefold())
        if row["pair"] and label:
            answers = groups.setdefault((row["pair"], row.get("prompt", "")), {})
            answers.setdefault(label, row["text"])
    return [Pair(messages_of(prompt), answers) for (_, prompt), answers in sorted(groups.items()) if len(answers) > 1]
