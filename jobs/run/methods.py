"""The table of methods: the ways from a run's stored vectors to style vectors. A new method is a new row."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter

import pyarrow as pa
from torch import Tensor

from jobs.run.folder import Run
from jobs.run.parts import Parts
from jobs.run.tables import vectors_of
from jobs.settings import Stage
from steering.means import ClassSums
from steering.style import StyleVector


@dataclass(frozen=True)
class Stored:
    """The stored vectors of some sentences."""

    parts: Parts
    rows: pa.Table

    def batches(self) -> Iterator[tuple[list[str], Tensor]]:
        """Labels and vectors, [row, layer, hidden], a few megabytes at a time."""
        names = (sys.intern(label) for chunk in self.rows["label"].chunks for label in chunk.to_pylist())
        labels = dict(zip(self.rows["id"].to_pylist(), names, strict=True))
        for table in self.parts.rows(key for key in labels if key in self.parts.outcomes):
            yield [labels[key] for key in table["id"].to_pylist()], vectors_of(table)


def mean_difference(stored: Stored, method: str, run: Run) -> dict[str, StyleVector]:
    sums = ClassSums()
    for labels, vectors in stored.batches():
        sums.add(labels, vectors)
    return sums.styles(method=method, model=run.manifest.model, layers=run.manifest.layers)


@dataclass(frozen=True)
class Method:
    name: str
    needs: tuple[Stage, ...]  # the last one's vectors are reduced
    rows: Callable[[Run], pa.Table]  # the sentences that it takes
    reduce: Callable[[Stored, str, Run], dict[str, StyleVector]] = mean_difference  # by label, each with its `count`
    first_strength: float = 1  # to try before a comparison has recommended one

    def stored(self, run: Run) -> Stored:
        return Stored(run.parts(self.needs[-1]), self.rows(run))


TRAINED = Method("trained", (Stage.TRAINING,), Run.kept, first_strength=2)
ACTIVATION = Method("activation", (Stage.RECORDING,), attrgetter("activation_selection"))
METHODS = {
    method.name: method
    for method in (
        TRAINED,
        ACTIVATION,
        Method("activation-matched", (Stage.TRAINING, Stage.RECORDING), Run.kept),
    )
}


def methods_of(run: Run) -> list[Method]:
    """Those whose stages the run has begun."""
    return [method for method in METHODS.values() if set(method.needs) <= set(run.stages)]
