"""`geometry` in compare.json: each vector's size and steadiness, and the cosines between vectors."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import torch

from jobs.compare.candidates import Candidate
from jobs.run.tables import vectors_of
from steering.evaluation.geometry import cosine, sentences_to_settle
from steering.means import ClassSums


def geometry(methods: Sequence[Candidate]) -> dict[str, list[dict[str, Any]]]:
    vectors = []
    for method in methods:
        agreements = _agreements(method)
        for label, style in method.styles.items():
            halves = agreements.get(label)
            vectors.append(
                {
                    "method": method.name,
                    "label": label,
                    "sentences": int(style.metadata["count"]),
                    "residual_share": float(style.metadata["residual_share"]),
                    "halves_cosine": halves,
                    "sentences_to_settle": halves and sentences_to_settle(halves, int(style.metadata["count"])),
                }
            )
    return {
        "vectors": vectors,
        "between_methods": [
            {"label": label, "first": first.name, "second": second.name, "cosine": cosine(style, second.styles[label])}
            for first, second in combinations(methods, 2)
            for label, style in first.styles.items()
            if label in second.styles
        ],
        "between_classes": [
            {"method": method.name, "first": first.label, "second": second.label, "cosine": cosine(first, second)}
            for method in methods
            for first, second in combinations(method.styles.values(), 2)
        ],
    }


def _agreements(method: Candidate) -> dict[str, float | None]:
    """By label, the cosine between the style vectors of two halves. All rows count, and none is held."""
    if not method.parts:
        return {}
    seen, places = Counter[str](), {}
    for key, label in zip(method.rows["id"].to_pylist(), method.rows["label"].to_pylist(), strict=True):
        seen[label] += 1
        places[key] = (label, seen[label] % 2)
    halves = ClassSums(), ClassSums()
    for table in method.parts.rows(places):
        labels, sides = zip(*(places[key] for key in table["id"].to_pylist()), strict=True)
        for side, sums in enumerate(halves):
            own = [label for label, other in zip(labels, sides, strict=True) if other == side]
            sums.add(own, vectors_of(table)[torch.tensor(sides) == side])
    manifest = method.run.manifest
    first, second = (sums.styles(method=method.name, model=manifest.model, layers=manifest.layers) for sums in halves)
    return {label: cosine(first[label], second[label]) for label in first.keys() & second.keys()}
