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
    """A probe of labelled vectors, [row, layer, hidden]. It drops non-finite rows, and classes that are too small."""

    def __init__(self, texts: Sequence[str], labels: Sequence[str], vectors: Tensor) -> None:
        # Texts that differ only in case or punctuation go into one fold, so that none is tested on its twin.
        groups = [" ".join(re.findall(r"\w+", text.casefold())) or text for text in texts]
        rows = [row for row, vector in enumerate(vectors) if vector.isfinite().all()]
        labelled_groups = {(labels[row], groups[row]) for row in rows}
        groups_per_class = Counter(label for label, _ in labelled_groups)
        self.labels = sorted(label for label, count in groups_per_class.items() if count >= FOLDS)
        rows = [row for row in rows if labels[row] in self.labels]

        self.size = len(rows)
        self.is_possible = len(self.labels) > 1
        self._vectors = vectors
        self._rows = rows
        self._truth = np.array([self.labels.index(labels[row]) for row in rows])
        self._groups = [groups[row] for row in rows]

    @classmethod
    def of(cls, activations: Sequence[Activation]) -> "Probe":
        vectors = torch.stack([item.vector for item in activations]) if activations else torch.empty(0)
        return cls([item.text for item in activations], [item.label for item in activations], vectors)

    def auc(self, index: int) -> float:
        """Return the cross-validated AUC at one layer. `index` counts among the layers that the vectors have."""
        return _auc(self._truth, self._cross_validated(index, self._truth))

    def roc(self, index: int) -> Roc:
        random = np.random.default_rng(0)
        predicted = self._cross_validated(index, self._truth)
        shuffled_truth = random.permutation(self._truth)
        low, high = self._auc_interval(predicted, random)

        false_rates, true_rates = _roc_rates(self._truth, predicted)
        evenly_spaced = np.linspace(0, 1, ROC_POINTS)
        return Roc(
            auc=Estimate(_auc(self._truth, predicted), low, high),
            shuffled_auc=_auc(shuffled_truth, self._cross_validated(index, shuffled_truth)),
            true_positive_rates=np.interp(evenly_spaced, false_rates, true_rates).tolist(),
        )

    def _auc_interval(self, predicted: np.ndarray, random: np.random.Generator) -> list[float]:
        """Return the ends of the AUC's 95% interval, by a bootstrap within each class.

        It draws whole groups, since the sentences of one text are right or wrong together.
        """
        classes = []
        for label in range(len(self.labels)):
            rows = np.flatnonzero(self._truth == label)
            _, group_of_row = np.unique([self._groups[row] for row in rows], return_inverse=True)
            classes.append((rows, group_of_row))

        def resampled(rows: np.ndarray, group_of_row: np.ndarray) -> np.ndarray:
            groups = group_of_row.max() + 1
            times_drawn = np.bincount(random.integers(groups, size=groups), minlength=groups)
            return rows.repeat(times_drawn[group_of_row])

        aucs = []
        for _ in range(RESAMPLES):
            sample = np.concatenate([resampled(rows, group_of_row) for rows, group_of_row in classes])
            aucs.append(_auc(self._truth[sample], predicted[sample]))
        return np.quantile(aucs, [0.025, 0.975]).tolist()

    def _cross_validated(self, index: int, truth: np.ndarray) -> np.ndarray:
        """Return each row's class probabilities, from a scaler and a regression that were not fitted on it."""
        features = self._vectors[self._rows, index].numpy()
        predicted = np.zeros((self.size, len(self.labels)))
        # The penalty is fixed, so that nothing is tuned on the test folds, and grows with the number of features.
        regression = LogisticRegression(C=10 / features.shape[1], class_weight="balanced", max_iter=1000)
        model = make_pipeline(StandardScaler(), regression)
        folds = self._folds if truth is self._truth else self._split(truth)
        for train, test in folds:
            model.fit(features[train], truth[train])
            predicted[np.ix_(test, model.classes_)] = model.predict_proba(features[test])
        return predicted

    @cached_property
    def _folds(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return self._split(self._truth)

    def _split(self, truth: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        return list(StratifiedGroupKFold(FOLDS, shuffle=True, random_state=0).split(truth, truth, self._groups))


def suggest_layers(aucs: Sequence[float]) -> tuple[int, ...]:
    """Return the three adjacent layers nearest to the default, among those that probe about as well as the best.

    The last fifth is left out: a vector there has too few blocks above it to train well, however well it probes.
    """
    default = choose_layers(None, len(aucs))
    usable_depth = math.ceil(0.8 * len(aucs))
    candidates = [default] + [(first, first + 1, first + 2) for first in range(usable_depth - 2)]
    mean_aucs = {}
    for layers in candidates:
        mean_aucs[layers] = np.mean([aucs[layer] for layer in layers])
    best_auc = max(mean_aucs.values())
    nearly_best = [layers for layers, auc in mean_aucs.items() if auc >= best_auc - AUC_TIE]
    return min(nearly_best, key=lambda layers: abs(layers[0] - default[0]))


def _roc_rates(truth: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the false and the true positive rates, micro-averaged if there are more than two classes.

    The classes weigh the same, or guessing the commonest would beat chance.
    """
    if predicted.shape[1] == 2:
        return roc_curve(truth, predicted[:, 1])[:2]
    classes = predicted.shape[1]
    weights = compute_sample_weight("balanced", truth).repeat(classes)
    one_hot = np.eye(classes)[truth]
    return roc_curve(one_hot.ravel(), predicted.ravel(), sample_weight=weights)[:2]


def _auc(truth: np.ndarray, predicted: np.ndarray) -> float:
    false_rates, true_rates = _roc_rates(truth, predicted)
    return float(np.diff(false_rates) @ (true_rates[1:] + true_rates[:-1]) / 2)
