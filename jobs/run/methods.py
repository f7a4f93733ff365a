"""The table of methods, each of which makes style vectors from a run's stored vectors. A new method is a new row."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter

import pyarrow as pa
import torch
from torch import Tensor

from jobs.run.folder import Run
from jobs.run.vector_table import VectorTable, vector_array
from jobs.settings import SentenceStage
from steering.means import ClassSums
from steering.style import StyleVector


@dataclass(frozen=True)
class Stored:
    """The stored vectors of some sentences."""

    table: VectorTable
    rows: pa.Table

    def batches(self) -> Iterator[tuple[list[str], list[str], Tensor]]:
        """Ids, labels and vectors, [row, layer, hidden], a megabyte at a time."""
        return self._batches(self._labels())

    def class_sums(self) -> ClassSums:
        """From the files' own sums. Only the rows that those do not cover are read."""
        sums, labels = ClassSums(), self._labels()
        for ids, total in self.table.sums(labels):
            sums.add_sum(labels[ids[0]], torch.tensor(total), len(ids))
            for key in ids:
                del labels[key]
        for _, own, vectors in self._batches(labels):
            sums.add(own, vectors)
        return sums

    def digest(self) -> str:
        """Changes with the rows, and with a retry that gave one of them a better vector."""
        whole, outcomes = hashlib.sha256(), self.table.outcomes
        for key in self.rows["id"].to_numpy():
            whole.update(f"{key} {key in outcomes and outcomes[key].loss}".encode())
        return whole.hexdigest()[:32]

    def _labels(self) -> dict[str, str]:
        """By id, for the rows that are stored."""
        chunks = (
            zip(*chunk.to_pydict().values(), strict=True)
            for chunk in self.rows.select(["id", "label"]).to_batches(4096)
        )
        return {key: sys.intern(label) for chunk in chunks for key, label in chunk if key in self.table.outcomes}

    def _batches(self, labels: dict[str, str]) -> Iterator[tuple[list[str], list[str], Tensor]]:
        for rows in self.table.rows(labels):
            keys = rows["id"].to_pylist()
            yield keys, [labels[key] for key in keys], torch.tensor(vector_array(rows))


def mean_difference(stored: Stored, method: str, run: Run) -> dict[str, StyleVector]:
    return stored.class_sums().styles(method=method, model=run.manifest.model, layers=run.manifest.layers)


@dataclass(frozen=True)
class Method:
    name: str
    needs: tuple[SentenceStage, ...]  # the last one's vectors are reduced
    rows: Callable[[Run], pa.Table] | None  # the sentences that it takes; None if a command of its own writes it
    reduce: Callable[[Stored, str, Run], dict[str, StyleVector]] = mean_difference  # by label, each with its `count`

    def stored(self, run: Run) -> Stored:
        assert self.rows
        return Stored(run.table(self.needs[-1]), self.rows(run))


TRAINED = Method("trained", (SentenceStage.TRAINING,), Run.kept)
ACTIVATION = Method("activation", (SentenceStage.RECORDING,), attrgetter("activation_selection"))
REFINED = Method("refined", (), None)
METHODS = {
    method.name: method
    for method in (
        TRAINED,
        ACTIVATION,
        Method("activation-matched", (SentenceStage.TRAINING, SentenceStage.RECORDING), Run.kept),
        REFINED,
    )
}


def methods_of(run: Run) -> list[Method]:
    """The methods that aggregation can write from the stages that the run has begun."""
    return [method for method in METHODS.values() if method.rows and set(method.needs) <= set(run.stages)]
