"""Each vector's size and stability, and the cosines between vectors."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
import pyarrow as pa

from jobs.compare.candidates import Candidate
from jobs.report.comparison import ClassCosine, Geometry, MethodCosine, VectorSize
from steering.evaluation.geometry import cosine, sentences_to_settle


def geometry(candidates: Sequence[Candidate]) -> Geometry:
    vectors = []
    for candidate in candidates:
        agreements = _split_half_cosines(candidate)
        for label, style in candidate.styles.items():
            count, share = int(style.metadata["count"]), float(style.metadata["residual_share"])
            halves = agreements.get(label)
            enough = sentences_to_settle(halves, count) if halves else None
            vectors.append(VectorSize(candidate.name, label, count, share, halves, enough))
    between_methods = [
        MethodCosine(label, first.name, second.name, cosine(style, second.styles[label]))
        for first, second in combinations(candidates, 2)
        for label, style in first.styles.items()
        if label in second.styles
    ]
    between_classes = [
        ClassCosine(candidate.name, first.label, second.label, cosine(first, second))
        for candidate in candidates
        for first, second in combinations(candidate.styles.values(), 2)
    ]
    return Geometry(vectors, between_methods, between_classes)


def _split_half_cosines(candidate: Candidate) -> dict[str, float | None]:
    """By label, the cosine between the style vectors of two halves. Each class's rows alternate between them."""
    if not (method := candidate.method):
        return {}
    stored, labels = candidate.stored, candidate.stored.rows["label"].to_numpy()
    is_odd = np.zeros(len(labels), bool)
    for label in set(labels):
        is_odd[np.flatnonzero(labels == label)[1::2]] = True
    halves = (
        replace(stored, rows=stored.rows.filter(pa.array(side.tolist(), pa.bool_()))) for side in (is_odd, ~is_odd)
    )
    first, second = (method.reduce(half, candidate.name, candidate.run) for half in halves)
    return {label: cosine(first[label], second[label]) for label in first.keys() & second.keys()}
