"""Averaging labelled vectors into style vectors, holding one sum for each class and never the rows."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from steering.errors import InputError
from steering.style import StyleVector
from steering.vector import LabelledVector

log = logging.getLogger(__name__)


class ClassSums:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.non_finite = 0
        self.totals: dict[str, Tensor] = {}

    def add(self, labels: Sequence[str], vectors: Tensor) -> None:
        """Add `vectors`, [row, layer, hidden]. A row that is not finite is counted and enters no sum."""
        vectors = vectors.detach().cpu().double()  # fp32 sums would drift over half a million rows
        finite = vectors.flatten(1).isfinite().all(dim=1)
        self.non_finite += int((~finite).sum())
        for label in set(labels):
            has_label = torch.tensor([row_label == label for row_label in labels])
            class_vectors = vectors[finite & has_label]
            if len(class_vectors):
                self.add_sum(label, class_vectors.sum(dim=0), len(class_vectors))

    def add_sum(self, label: str, total: Tensor, count: int) -> None:
        self.totals[label] = total.double() + self.totals.get(label, 0.0)
        self.counts[label] += count

    def mean_of_others(self, label: str) -> Tensor | None:
        other_totals = [total for other, total in self.totals.items() if other != label]
        if not other_totals:
            return None
        count_others = self.counts.total() - self.counts[label]
        return torch.stack(other_totals).sum(dim=0) / count_others

    def styles(self, *, method: str, model: str, layers: Sequence[int]) -> dict[str, StyleVector]:
        """Return each class's mean minus the mean of all other rows, or nothing if there are fewer than two classes."""
        if self.non_finite:
            log.warning("%d %s vectors are not finite and enter no mean.", self.non_finite, method)
        if len(self.counts) < 2:
            return {}
        total = torch.stack(list(self.totals.values())).sum(dim=0)
        styles = {}
        for label, count in sorted(self.counts.items(), key=lambda item: (str(type(item[0])), item[0])):
            count_others = self.counts.total() - count
            class_mean = self.totals[label] / count
            others_mean = (total - self.totals[label]) / count_others
            styles[label] = StyleVector(
                label=label,
                method=method,
                model=model,
                layers=tuple(layers),
                vector=(class_mean - others_mean).float(),
                count=count,
                count_others=count_others,
            )
        return styles


def style_vectors(vectors: Iterable[LabelledVector]) -> dict[str, StyleVector]:
    """Return a style vector for each label: the mean of its class minus the mean of all other vectors.

    Args:
        vectors: What `trainer.train` or `steering.record` yields, filtered as you like. Only sums are held.
    """
    sums = ClassSums()
    origin = None
    for labelled in vectors:
        next_origin = (labelled.method, labelled.model, labelled.layers)
        if origin is None:
            origin = next_origin
        if next_origin != origin:
            raise InputError(
                f"Cannot average vectors of {origin} with those of {next_origin}. Average each kind apart."
            )
        sums.add([labelled.label], labelled.vector[None])
    if origin is None or len(sums.counts) < 2:
        raise InputError(
            f"A style vector sets one class against the others, but the vectors' classes are {sorted(sums.counts)}. "
            "Give at least two, or loosen the filter."
        )
    method, model, layers = origin
    return sums.styles(method=method, model=model, layers=layers)
