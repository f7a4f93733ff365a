"""`score`: how much of a style each text has."""

import logging
import math
from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from jobs.cli.console import table
from jobs.cli.flags import add_flags
from jobs.cli.vectors import VECTOR_FILE, load_model_for
from jobs.corpus import Corpus, Row
from jobs.corpus.readers.columns import UnclearColumns
from jobs.settings import ModelSettings, SampleSettings, values
from jobs.settings.base import setting
from jobs.wording import json_line, printable
from steering.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from steering import LanguageModel, StyleVector
    from steering.model.sentences import Sentence
    from steering.scoring import Scorer

log = logging.getLogger(__name__)

NO_LABEL = "unlabelled"
DIGITS = 4


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(ModelSettings, SampleSettings):
    """scores"""

    vector: tuple[Path, ...] = setting(
        values.path, "FILE", f"{VECTOR_FILE}, or a run for all its vectors", (), many=True, repeats=True
    )
    pooling: str | None = setting(
        values.one_of("last", "mean"), "{last,mean}", "of a text's tokens (default: the vector's own, or else mean)"
    )
    tokens: bool = setting(None, None, "add each token's score", False)
    html: Path | None = setting(values.path, "FILE", "write a heat map of the tokens, by the first vector")


@dataclass
class Scored:
    row: Row
    scores: list[float]  # by vector
    tokens: list[str] = field(default_factory=list)
    token_scores: list[float] = field(default_factory=list)  # by the first vector


def add_score_flags(parser: ArgumentParser) -> None:
    add_flags(parser, ScoreSettings)


def score(args: Namespace) -> None:
    """Print a JSON line for each text, with its projection on a style vector.

    A score of 0 is a text without the style, and 1 is the vector's own length further along it. For a vector of
    activations, that is the mean of its class. With labels, each vector's AUC goes to standard error.
    """
    from jobs.compare.heat_map import MOST_TEXTS, require_replaceable, write_heat_map
    from steering.style import Mix

    settings = ScoreSettings(**args.given)
    if settings.html:
        require_replaceable(settings.html)
    named = _named_vectors(settings.vector)
    corpus = _corpus(settings)
    notices = [notice for notice in corpus.notices if "one class" not in notice]  # scoring needs no second class
    log.info("%s", replace(corpus, notices=notices).brief())
    is_sampled = settings.limit or settings.max_chars or settings.hold_out
    rows = settings.sample(corpus) if is_sampled else corpus.rows
    lm, mix = load_model_for(Mix(list(named.values()), [1.0] * len(named)), settings)

    results: list[Scored] = []
    for result in _scored(lm, rows, mix.styles, settings):
        print(json_line(_as_json(result, list(named), with_tokens=settings.tokens)))
        is_in_heat_map = len(results) < MOST_TEXTS  # the tokens of the other texts are not kept
        results.append(result if is_in_heat_map else Scored(result.row, result.scores))
    _log_aucs(named, results)
    if settings.html:
        texts = [(result.scores[0], result.tokens, result.token_scores) for result in results[:MOST_TEXTS]]
        write_heat_map(settings.html, mix.styles[0].label, texts, len(results))


def _named_vectors(paths: Sequence[Path]) -> dict[str, "StyleVector"]:
    """Return the vectors in these files and runs, each under a distinct name."""
    from jobs.run.folder import Run
    from jobs.run.styles import read_style, read_styles

    styles: list[StyleVector] = []
    for path in paths:
        if path.is_dir():
            for by_label in read_styles(Run.open(path).path).values():
                styles.extend(by_label.values())
        else:
            styles.append(read_style(path))
    if not styles:
        raise InputError("Give --vector a style vector's file, or a run that has some.")

    named = {}
    name_counts: Counter[str] = Counter()
    for style in styles:
        name = style.label if style.method == style.label else f"{style.method}/{style.label}"
        name_counts[name] += 1
        if name_counts[name] > 1:
            name = f"{name} {name_counts[name]}"
        named[name] = style
    return named


def _corpus(settings: ScoreSettings) -> Corpus:
    """Read DATA. Files with no clear label column are read as unlabelled, since scoring needs no labels."""
    try:
        return settings.read_corpus()
    except UnclearColumns:
        if settings.label_column or not all(Path(word).is_file() for word in settings.data):
            raise
    unlabelled_data = tuple(f"{NO_LABEL}={word}" for word in settings.data)
    return replace(settings, data=unlabelled_data).read_corpus()


def _scored(
    lm: "LanguageModel", rows: Sequence[Row], styles: Sequence["StyleVector"], settings: ScoreSettings
) -> Iterator[Scored]:
    """Yield the rows in order. A long text is read in sentences, as in a run, and has the mean of their scores."""
    from jobs.run.corpus_file import sentences_of
    from jobs.run.long_texts import as_sentences, text_id
    from steering.passes.batching import window_size
    from steering.progress import ProgressBar
    from steering.scoring import Scorer

    scorer = Scorer(lm, styles, settings.pooling)
    window = window_size(lm.device)
    with_tokens = bool(settings.tokens or settings.html)
    with ProgressBar("Scoring", len(rows), "texts") as bar:
        for start in range(0, len(rows), window):
            chunk = rows[start : start + window]
            sentences = sentences_of(as_sentences(lm, chunk), lm, scorer.start_ids)
            parts_by_text: dict[str, list[tuple[Sentence, Tensor]]] = defaultdict(list)
            for sentence, scores in scorer.token_scores(sentences):
                row_id = text_id(sentence.id)
                is_new_text = row_id not in parts_by_text
                bar.update(int(is_new_text))
                parts_by_text[row_id].append((sentence, scores))

            for row in chunk:
                if row.id in parts_by_text:
                    yield _scored_text(lm, scorer, row, parts_by_text[row.id], with_tokens=with_tokens)


def _scored_text(
    lm: "LanguageModel", scorer: "Scorer", row: Row, parts: list[tuple["Sentence", "Tensor"]], *, with_tokens: bool
) -> Scored:
    """Return a text's scores from `parts`, which has each of its sentences with its token scores, in any order."""
    from steering.scoring import token_texts

    def place_in_text(part: tuple["Sentence", "Tensor"]) -> int:
        sentence, _ = part
        _, _, number = sentence.id.partition(".")
        return int(number or 0)

    parts = sorted(parts, key=place_in_text)
    by_sentence = [scorer.pooled(scores) for _, scores in parts]
    result = Scored(row, [fmean(by_style) for by_style in zip(*by_sentence, strict=True)])
    if not all(map(math.isfinite, result.scores)):
        raise InputError("The model's numbers overflowed. Use --dtype bf16 or fp32.")
    if with_tokens:
        for sentence, scores in parts:
            result.tokens += token_texts(lm, sentence)
            result.token_scores += scores[:, 0].tolist()
    return result


def _as_json(result: Scored, names: Sequence[str], *, with_tokens: bool) -> dict[str, Any]:
    scores = [round(value, DIGITS) for value in result.scores]
    line: dict[str, Any] = {"text": result.row.text, "score": scores[0]}
    if result.row.label != NO_LABEL:
        line["label"] = result.row.label
    if len(names) > 1:
        line["scores"] = dict(zip(names, scores, strict=True))
    if with_tokens:
        line["tokens"] = result.tokens
        line["token_scores"] = [round(value, DIGITS) for value in result.token_scores]
    return line


def _log_aucs(named: dict[str, "StyleVector"], results: Sequence[Scored]) -> None:
    from sklearn.metrics import roc_auc_score

    aucs = {}
    for place, (name, style) in enumerate(named.items()):
        has_style = [result.row.label.casefold() == str(style.label).casefold() for result in results]
        if len(set(has_style)) == 2:
            aucs[name] = roc_auc_score(has_style, [result.scores[place] for result in results])
    if aucs:
        rows = [(name, f"{auc:.3f}") for name, auc in aucs.items()]
        log.info("%s", table([("vector", "AUC"), *rows]))
    elif len({result.row.label for result in results}) > 1:
        log.warning("No class of DATA has a vector's label, so there is no AUC.")
    for label in dict.fromkeys(named[name].label for name in aucs):
        rivals = [name for name in aucs if named[name].label == label]
        if len(rivals) > 1:
            best = max(rivals, key=lambda name: aucs[name])
            log.info("%s", printable(f"{best} reads best. It may not steer best."))
