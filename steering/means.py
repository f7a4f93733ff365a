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
            own = vectors[finite & torch.tensor([other == label for other in labels])]
            if len(own):
                self.add_sum(label, own.sum(dim=0), len(own))

    def add_sum(self, label: str, total: Tensor, count: int) -> None:
        self.totals[label] = total.double() + self.totals.get(label, 0.0)
        self.counts[label] += count

    def mean_of_others(self, label: str) -> Tensor | None:
        others = [total for other, total in self.totals.items() if other != label]
        return torch.stack(others).sum(dim=0) / (self.counts.total() - self.counts[label]) if others else None

    def styles(self, *, method: str, model: str, layers: Sequence[int]) -> dict[str, StyleVector]:
        """Each class's mean minus the mean of all other rows. With fewer than two classes there is none."""
        if self.non_finite:
            log.warning("%d %s vectors are not finite and enter no mean.", self.non_finite, method)
        if len(self.counts) < 2:
            return {}
        total = torch.stack(list(self.totals.values())).sum(dim=0)
        styles = {}
        for label, count in sorted(self.counts.items(), key=lambda item: (str(type(item[0])), item[0])):
            own, others = self.totals[label], self.counts.total() - count
            styles[label] = StyleVector(
                label=label,
                method=method,
                model=model,
                layers=tuple(layers),
                vector=(own / count - (total - own) / others).float(),
                count=count,
                count_others=others,
            )
        return styles


def style_vectors(vectors: Iterable[LabelledVector]) -> dict[str, StyleVector]:
    """A style vector for each label: the mean of its class minus the mean of all other vectors.

    Args:
        vectors: What `trainer.train` or `steering.record` yields, filtered as you like. Only sums are held.
    """
    sums, origin = ClassSums(), None
    for item in vectors:
        own = (item.method, item.model, item.layers)
        origin = origin or own
        if own != origin:
            raise InputError(f"Cannot average vectors of {origin} with those of {own}. Average each kind apart.")
        sums.add([item.label], item.vector[None])
    if origin is None or len(sums.counts) < 2:
        raise InputError(
            f"A style vector sets one class against the others, but the vectors' classes are {sorted(sums.counts)}. "
            "Give at least two, or loosen the filter."
        )
    return sums.styles(method=origin[0], model=origin[1], layers=origin[2])
