"""Probes: how well a cross-validated logistic regression tells the classes apart from one layer's vectors."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_curve
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight
from torch import Tensor

from steering.activations import Activation
from steering.evaluation.scores import Estimate
from steering.model.architecture import choose_layers

FOLDS = 5
RESAMPLES = 300
ROC_POINTS = 101
AUC_TIE = 0.01
TOO_FEW = f"a probe needs two classes with at least {FOLDS} different sentences each"


class Roc(NamedTuple):
    auc: Estimate
    shuffled_auc: float  # of the same probe on shuffled labels
    true_positive_rates: list[float]  # at evenly spaced false positive rates from 0 to 1


class Probe:
    """Labelled vectors, [row, layer, hidden], less those that are not finite or whose class is too small."""

    def __init__(self, texts: Sequence[str], labels: Sequence[str], vectors: Tensor) -> None:
        # Texts that differ only in case or punctuation go into one fold, so that none is tested on its twin.
        groups = [" ".join(re.findall(r"\w+", text.casefold())) or text for text in texts]
        rows = [row for row, vector in enumerate(vectors) if vector.isfinite().all()]
        sizes = Counter(label for label, _ in {(labels[row], groups[row]) for row in rows})
        self.labels = sorted(label for label, size in sizes.items() if size >= FOLDS)
        rows = [row for row in rows if labels[row] in self.labels]
        self.size, self.is_possible = len(rows), len(self.labels) > 1
        self._vectors, self._rows = vectors, rows
        self._truth = np.array([self.labels.index(labels[row]) for row in rows])
        self._groups = [groups[row] for row in rows]

    @classmethod
    def of(cls, activations: Sequence[Activation]) -> "Probe":
        vectors = torch.stack([item.vector for item in activations]) if activations else torch.empty(0)
        return cls([item.text for item in activations], [item.label for item in activations], vectors)

    def auc(self, index: int) -> float:
        """At the layer with this index among the vectors' own."""
        return _area(self._truth, self._held_out(index, self._truth))

    def roc(self, index: int) -> Roc:
        random, truth = np.random.default_rng(0), self._truth
        predicted, shuffled = self._held_out(index, truth), random.permutation(truth)
        classes = [np.flatnonzero(truth == label) for label in range(len(self.labels))]
        groups = [np.unique([self._groups[row] for row in rows], return_inverse=True)[1] for rows in classes]

        def resampled(rows: np.ndarray, group: np.ndarray) -> np.ndarray:
            """By whole groups, since the sentences of one text are right or wrong together."""
            count = group.max() + 1
            return rows.repeat(np.bincount(random.integers(count, size=count), minlength=count)[group])

        samples = (np.concatenate(list(map(resampled, classes, groups))) for _ in range(RESAMPLES))
        low, high = np.quantile([_area(truth[rows], predicted[rows]) for rows in samples], [0.025, 0.975]).tolist()
        rates = np.interp(np.linspace(0, 1, ROC_POINTS), *_curve(truth, predicted)).tolist()
        return Roc(
            Estimate(_area(truth, predicted), low, high), _area(shuffled, self._held_out(index, shuffled)), rates
        )

    def _held_out(self, index: int, truth: np.ndarray) -> np.ndarray:
        """Each row's class probabilities, from a scaler and a regression that never saw it."""
        features = self._vectors[self._rows, index].numpy()
        predicted = np.zeros((self.size, len(self.labels)))
        # The penalty is fixed, so that nothing is tuned on the test folds, and grows with the number of features.
        regression = LogisticRegression(C=10 / features.shape[1], class_weight="balanced", max_iter=1000)
        model = make_pipeline(StandardScaler(), regression)
        for fit, test in self._folds if truth is self._truth else self._split(truth):
            model.fit(features[fit], truth[fit])
            predicted[np.ix_(test, model.classes_)] = model.predict_proba(features[test])
        return predicted

    @cached_property
    def _folds(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return self._split(self._truth)

    def _split(self, truth: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        return list(StratifiedGroupKFold(FOLDS, shuffle=True, random_state=0).split(truth, truth, self._groups))


def suggest_layers(aucs: Sequence[float]) -> tuple[int, ...]:
    """Of the runs of three layers that probe about as well as the best, the nearest to the default.

    The last fifth is left out: a vector there has too few blocks above it to train well, however well it probes.
    """
    default, usable = choose_layers(None, len(aucs)), math.ceil(0.8 * len(aucs))
    runs = [default, *(tuple(range(first, first + 3)) for first in range(usable - 2))]
    means = {layers: np.mean([aucs[layer] for layer in layers]) for layers in runs}
    good = [layers for layers, mean in means.items() if mean >= max(means.values()) - AUC_TIE]
    return min(good, key=lambda layers: abs(layers[0] - default[0]))


def _curve(truth: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Micro-averaged for several classes. They weigh the same, or guessing the commonest would beat chance."""
    if predicted.shape[1] == 2:
        return roc_curve(truth, predicted[:, 1])[:2]
    count = predicted.shape[1]
    weights = compute_sample_weight("balanced", truth).repeat(count)
    return roc_curve(np.eye(count)[truth].ravel(), predicted.ravel(), sample_weight=weights)[:2]


def _area(truth: np.ndarray, predicted: np.ndarray) -> float:
    false_rates, true_rates = _curve(truth, predicted)
    return float(np.diff(false_rates) @ (true_rates[1:] + true_rates[:-1]) / 2)
