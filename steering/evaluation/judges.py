"""Judges of style. Each gives, for a text, a score from 0 to 1 for every class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from steering.errors import InputError
from steering.evaluation.encoders import Reader, classifier_labels, load_classifier

EMBEDDING, NGRAMS, VADER = "embedding", "ngrams", "vader"
FITTED = (EMBEDDING, NGRAMS)  # on the corpus, so they suit any labels
VADER_LABELS = ["negative", "neutral", "positive"]

Examples = Sequence[tuple[str, str]]  # (text, label)


@dataclass(frozen=True)
class Judge:
    name: str
    labels: list[str]
    score: Reader  # [text, label]

    def accuracy(self, examples: Examples) -> float | None:
        """The mean of the classes' recalls, so that chance is one over their number however uneven they are."""
        if not examples:
            return None
        truth = np.array([self.labels.index(label) for _, label in examples])
        guesses = self.score([text for text, _ in examples]).argmax(axis=1)
        return float(np.mean([(guesses[truth == index] == index).mean() for index in set(truth)]))


def embedding_judge(embed: Reader, examples: Examples) -> Judge:
    """A logistic regression on sentence embeddings, which suits any labels."""
    from sklearn.linear_model import LogisticRegression

    texts, labels = zip(*examples, strict=True)
    # Embeddings have unit length, so the usual C of 1 would leave every probability near chance.
    regression = LogisticRegression(C=10, class_weight="balanced", max_iter=1000).fit(embed(texts), labels)
    return Judge(EMBEDDING, regression.classes_.tolist(), lambda texts: regression.predict_proba(embed(texts)))


def ngram_judge(examples: Examples) -> Judge:
    """A logistic regression on word and character n-grams. It sees the wording, where embeddings see the meaning."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline, make_union

    shared = {"sublinear_tf": True, "max_features": 20_000}
    words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|\S", **shared)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **shared)
    regression = LogisticRegression(C=10, class_weight="balanced", max_iter=1000)
    model = make_pipeline(make_union(words, characters), regression).fit(*zip(*examples, strict=True))
    return Judge(NGRAMS, regression.classes_.tolist(), model.predict_proba)


def is_in_style(scores: np.ndarray, column: int) -> bool:
    """Whether one text's scores put this class above chance, and above every other class."""
    return bool(scores[column] > max(1 / len(scores), np.delete(scores, column).max()))


def pretrained_judge(name: str, labels: list[str], mapping: Mapping[str, str], device: torch.device) -> Judge:
    """VADER or a classifier, with its own labels mapped to the classes."""
    weights = label_weights(name, labels, mapping)
    read = _vader() if name == VADER else load_classifier(name, device)
    return Judge(name, labels, lambda texts: (read(texts) @ weights).clip(0, 1))


def label_weights(name: str, labels: Sequence[str], mapping: Mapping[str, str]) -> np.ndarray:
    """[the judge's label, class]: 1 where they match. A class may map to several, with commas between."""
    own = VADER_LABELS if name == VADER else classifier_labels(name)
    columns = []
    for label in labels:
        wanted = {word.strip().casefold() for word in mapping.get(label, label).split(",")}
        columns.append([float(candidate.casefold() in wanted) for candidate in own])
        if not any(columns[-1]):
            raise InputError(
                f"The judge {name} has no label for the class {label!r}; it knows {', '.join(own)}. "
                "Map each class to one of those with --judge-labels CLASS=LABEL, or use --judge embedding."
            )
    return np.array(columns).T


def _vader() -> Reader:
    """VADER's compound score, from -1 to 1, as scores for `VADER_LABELS`."""
    from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

    analyser = SentimentIntensityAnalyzer()

    def read(texts: Sequence[str]) -> np.ndarray:
        compound = np.array([analyser.polarity_scores(text)["compound"] for text in texts])
        return np.stack([(1 - compound) / 2, 1 - abs(compound), (1 + compound) / 2], axis=1)

    return read
