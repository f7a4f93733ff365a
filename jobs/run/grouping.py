"""Which group each stored row is summed in.

These hold no `Run`. A cycle would keep its tables and its index in memory until the collector came by.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from jobs.corpus.corpus import ID_CHARS
from jobs.run.group_sums import Group, half_of
from jobs.run.parts import Parts


def sentence_groups(max_loss: float, rows: pa.Table) -> list[Group]:
    return _groups(rows["id"].to_pylist(), rows["label"].to_pylist(), rows["loss"].to_pylist(), max_loss)


class ActivationGroups:
    """An activation counts as kept if its sentence is known to be, so that `activation-matched` has sums too."""

    def __init__(self, max_loss: float, sentences: Parts, corpus: Callable[[], pa.Table]) -> None:
        self._max_loss, self._sentences, self._corpus = max_loss, sentences, corpus

    def __call__(self, rows: pa.Table) -> list[Group]:
        ids, outcomes = rows["id"].to_pylist(), self._sentences.outcomes
        sorted_ids, sorted_labels = self._labels_by_id
        labels = sorted_labels.take(sorted_ids.searchsorted(np.array(ids, bytes))).to_pylist()
        losses = [outcomes[key].loss if key in outcomes else math.inf for key in ids]
        return _groups(ids, labels, losses, self._max_loss)

    @cached_property
    def _labels_by_id(self) -> tuple[np.ndarray, pa.Array]:
        """Sorted, which takes a fraction of a dict's memory."""
        rows = self._corpus().select(["id", "label"]).sort_by("id")
        ids = rows["id"].combine_chunks().cast(pa.binary(ID_CHARS))
        return np.frombuffer(ids.buffers()[1], f"S{ID_CHARS}", len(ids)), rows["label"].combine_chunks()


def _groups(ids: Sequence[str], labels: Sequence[str], losses: Sequence[float], max_loss: float) -> list[Group]:
    return [Group(label, loss < max_loss, half_of(key)) for key, label, loss in zip(ids, labels, losses, strict=True)]
