"""The table of methods, each of which makes style vectors from a run's stored vectors.

A new method is a last row of `METHODS`, and a name in `jobs/settings/groups.py`, which must load without torch.
"""

import hashlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from jobs.run.folder import Run, rows_with_ids
from jobs.run.vector_table import VectorTable, vector_array
from jobs.settings import SentenceStage
from jobs.settings.groups import ON_REQUEST
from steering.means import ClassSums
from steering.style import StyleVector

MOST_FITTED = 4096  # sentences, for a method that holds all their vectors at once


@dataclass(frozen=True)
class StoredVectors:
    """The stored vectors of some sentences."""

    table: VectorTable
    rows: pa.Table

    def batches(self) -> Iterator[tuple[list[str], list[str], Tensor]]:
        """Yield ids, labels and vectors, [row, layer, hidden], a megabyte at a time."""
        return self._batches(self._labels())

    def class_sums(self) -> ClassSums:
        """Add up each class from the files' stored sums. Only the rows that those do not cover are read."""
        sums = ClassSums()
        uncovered = self._labels()
        for ids, total in self.table.sums(uncovered):
            sums.add_sum(uncovered[ids[0]], torch.tensor(total), len(ids))
            for key in ids:
                del uncovered[key]
        for _, labels, vectors in self._batches(uncovered):
            sums.add(labels, vectors)
        return sums

    def digest(self) -> str:
        """Return a digest that changes with the rows, and with a retry that gave one of them a better vector."""
        hasher = hashlib.sha256()
        outcomes = self.table.outcomes
        for key in self.rows["id"].to_numpy():
            loss = outcomes[key].loss if key in outcomes else False
            hasher.update(f"{key} {loss}".encode())
        return hasher.hexdigest()[:32]

    def _labels(self) -> dict[str, str]:
        """Return the label of each row that has a stored vector, by id."""
        labels = {}
        for chunk in self.rows.select(["id", "label"]).to_batches(4096):
            for key, label in zip(chunk["id"].to_pylist(), chunk["label"].to_pylist(), strict=True):
                if key in self.table.outcomes:
                    labels[key] = sys.intern(label)
        return labels

    def _batches(self, labels: dict[str, str]) -> Iterator[tuple[list[str], list[str], Tensor]]:
        for rows in self.table.rows(labels):
            keys = rows["id"].to_pylist()
            yield keys, [labels[key] for key in keys], torch.tensor(vector_array(rows))


def mean_difference(stored: StoredVectors, method: str, run: Run) -> dict[str, StyleVector]:
    return stored.class_sums().styles(method=method, model=run.manifest.model, layers=run.manifest.layers)


def by_direction(finder: str, stored: StoredVectors, method: str, run: Run) -> dict[str, StyleVector]:
    """Fit each class's direction on a bounded sample.

    `finder` is the name of a function in `steering.directions`, since that module is slow to import.
    """
    from steering import directions

    sample = rows_with_ids(stored.rows, stored.table.outcomes).slice(0, MOST_FITTED)
    vectors_by_id = stored.table.vectors(sample["id"].to_pylist())
    rows = [row for row in sample.select(["id", "label"]).to_pylist() if row["id"] in vectors_by_id]
    rows = [row for row in rows if np.isfinite(vectors_by_id[row["id"]]).all()]
    vectors = np.array([vectors_by_id[row["id"]] for row in rows])
    labels = np.array([row["label"] for row in rows], object)

    styles = {}
    for label in sorted(set(labels)):
        inside = vectors[labels == label]
        outside = vectors[labels != label]
        if min(len(inside), len(outside)) > 1:
            styles[label] = StyleVector(
                label=label,
                method=method,
                model=run.manifest.model,
                layers=tuple(run.manifest.layers),
                vector=torch.from_numpy(directions.direction_vector(getattr(directions, finder), inside, outside)),
                count=len(inside),
                count_others=len(outside),
            )
    return styles


@dataclass(frozen=True)
class Method:
    name: str
    needs: tuple[SentenceStage, ...]  # the last one's vectors are reduced
    rows: Callable[[Run], pa.Table] | None  # the sentences that it takes; None if a command of its own writes it
    # It returns the style vectors by label, each with its `count`.
    reduce: Callable[[StoredVectors, str, Run], dict[str, StyleVector]] = mean_difference

    def stored(self, run: Run) -> StoredVectors:
        assert self.rows
        return StoredVectors(run.table(self.needs[-1]), self.rows(run))


TRAINED = Method("trained", (SentenceStage.TRAINING,), Run.kept)
ACTIVATION = Method("activation", (SentenceStage.RECORDING,), attrgetter("activation_selection"))
REFINED = Method("refined", (), None)
METHODS = {
    method.name: method
    for method in (
        TRAINED,
        ACTIVATION,
        Method("activation-matched", (SentenceStage.TRAINING, SentenceStage.RECORDING), Run.kept),
        Method("pca", ACTIVATION.needs, ACTIVATION.rows, partial(by_direction, "first_component")),
        Method("probe", ACTIVATION.needs, ACTIVATION.rows, partial(by_direction, "probe_weights")),
        REFINED,
    )
}


def methods_of(run: Run) -> list[Method]:
    """Return the methods that aggregation can write from the stages that the run has begun."""
    possible = [method for method in METHODS.values() if method.rows and set(method.needs) <= set(run.stages)]
    return [method for method in possible if method.name not in ON_REQUEST or method.name in run.manifest.methods]
