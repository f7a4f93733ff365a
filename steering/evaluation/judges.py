"""Judges of style. Each gives, for a text, a score from 0 to 1 for every class."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from steering.errors import InputError
from steering.evaluation.encoders import Encoder, cached_reader, classifier_labels, load_classifier

COMBINED = "combined"
EMBEDDING = "embedding"
NGRAMS = "ngrams"
VADER = "vader"
FITTED = (COMBINED, EMBEDDING, NGRAMS)  # these are fitted on the corpus, so they suit any labels
FORM_WEIGHT = 0.4
VADER_LABELS = ["negative", "neutral", "positive"]

Examples = Sequence[tuple[str, str]]  # (text, label)


@dataclass(frozen=True)
class Judge:
    name: str
    labels: list[str]
    score: Encoder  # [text, label]

    def log_odds(self, texts: Sequence[str], label: str) -> np.ndarray:
        """Return the log-odds of the class against its likeliest rival, which may be that a text is in no class."""
        scores = self.score(texts).astype(float)
        column = self.labels.index(label)
        best_other_class = np.delete(scores, column, axis=1).max(axis=1)
        no_class = 1 - scores.sum(axis=1)
        rival = np.maximum(best_other_class, no_class)
        return np.log(scores[:, column].clip(1e-9) / rival.clip(1e-9))


def accuracy(
    odds: Callable[[Sequence[str], str], np.ndarray], labels: Sequence[str], examples: Examples
) -> float | None:
    """Return the balanced accuracy, so that chance is one over the number of classes however uneven they are."""
    if not examples:
        return None
    texts = [text for text, _ in examples]
    truth = np.array([labels.index(label) for _, label in examples])
    guesses = np.argmax([odds(texts, label) for label in labels], axis=0)
    recalls = [(guesses[truth == index] == index).mean() for index in set(truth)]
    return float(np.mean(recalls))


def fitted_judges(names: Sequence[str], embed: Encoder, examples: Examples) -> dict[str, Judge]:
    """Fit a logistic regression for each name.

    `embedding` sees a text's meaning, `ngrams` its wording, and `combined` both of those and its form.
    """
    from scipy.sparse import hstack
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_union

    example_texts, example_labels = zip(*examples, strict=True)
    options = {"sublinear_tf": True, "max_features": 20_000}
    word_ngrams = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|\S", **options)
    character_ngrams = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **options)
    ngrams = make_union(word_ngrams, character_ngrams)
    if NGRAMS in names or COMBINED in names:
        ngrams.fit(example_texts)

    def combined_features(texts: Sequence[str]) -> Any:
        # The n-grams have two parts of unit length, so the embedding is scaled to weigh as much.
        return hstack([2**0.5 * embed(texts), ngrams.transform(texts), FORM_WEIGHT * _form(texts)]).tocsr()

    features_by_judge: dict[str, Callable[[Sequence[str]], Any]] = {
        EMBEDDING: embed,
        NGRAMS: ngrams.transform,
        COMBINED: combined_features,
    }

    def fit(name: str) -> Judge:
        features = features_by_judge[name]
        # The features are of unit length, so the usual C of 1 would leave every probability near chance.
        regression = LogisticRegression(C=10, class_weight="balanced", max_iter=1000)
        regression.fit(features(example_texts), example_labels)
        probabilities = cached_reader(lambda texts: regression.predict_proba(features(texts)))
        return Judge(name, regression.classes_.tolist(), probabilities)

    return {name: fit(name) for name in names}


def _form(texts: Sequence[str]) -> np.ndarray:
    """Return the features that n-grams miss: a text's length, its capitals, and whether it has a mark at all."""
    rows = []
    for text in texts:
        capitals = sum(map(str.isupper, text))
        has_marks = [mark in text for mark in ",!?\n"]
        rows.append([np.log1p(len(text)), 2 * capitals / max(len(text), 1), *has_marks])
    return np.array(rows)


def pretrained_judge(name: str, labels: list[str], mapping: Mapping[str, str], device: torch.device) -> Judge:
    """Return VADER or a text classifier as a judge, with its labels mapped to the classes."""
    weights = label_weights(name, labels, mapping)
    read = _vader() if name == VADER else load_classifier(name, device)
    return Judge(name, labels, lambda texts: (read(texts) @ weights).clip(0, 1))


def label_weights(name: str, labels: Sequence[str], mapping: Mapping[str, str]) -> np.ndarray:
    """Return a matrix, [the judge's label, class], that is 1 where the two match.

    `mapping` may give a class several of the judge's labels, with commas between.
    """
    judge_labels = VADER_LABELS if name == VADER else classifier_labels(name)
    columns = []
    for label in labels:
        mapped = {word.strip().casefold() for word in mapping.get(label, label).split(",")}
        column = [float(judge_label.casefold() in mapped) for judge_label in judge_labels]
        if not any(column):
            raise InputError(
                f"The judge {name} has no label for the class {label!r}; it knows {', '.join(judge_labels)}. "
                "Map each class to one of those with --judge-labels CLASS=LABEL, or use --judge embedding."
            )
        columns.append(column)
    return np.array(columns).T


def _vader() -> Encoder:
    """Return a reader that turns VADER's compound score, from -1 to 1, into scores for `VADER_LABELS`."""
    from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

    analyser = SentimentIntensityAnalyzer()

    def read(texts: Sequence[str]) -> np.ndarray:
        compound = np.array([analyser.polarity_scores(text)["compound"] for text in texts])
        return np.stack([(1 - compound) / 2, 1 - abs(compound), (1 + compound) / 2], axis=1)

    return read
