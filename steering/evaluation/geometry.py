"""How style vectors lie toward each other, and whether more sentences would still move them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from steering.vector import LabelledVector

SETTLED_COSINE = 0.9  # to the vector that endless sentences would give


def cosine(first: LabelledVector, second: LabelledVector) -> float | None:
    """Return the cosine over the layers that the vectors share, or None if they share none."""
    layers = sorted(set(first.layers) & set(second.layers))
    if not layers:
        return None
    return float(torch.cosine_similarity(spread(first, layers).flatten(), spread(second, layers).flatten(), dim=0))


def is_same(first: LabelledVector, second: LabelledVector) -> bool:
    return first.layers == second.layers and bool((first.vector - second.vector).norm() <= 1e-5 * first.vector.norm())


def spread(vector: LabelledVector, layers: Sequence[int]) -> Tensor:
    """Return the vector as [layer, hidden] on these layers, with zeros at those that it does not have."""
    by_layer = dict(zip(vector.layers, vector.vector, strict=True))
    zeros = torch.zeros_like(vector.vector[0])
    return torch.stack([by_layer.get(layer, zeros) for layer in layers])


def sentences_to_settle(agreement: float, sentences: int) -> int | None:
    """Estimate the sentences that a vector needs for `SETTLED_COSINE`, from the cosine between its two halves.

    Noise falls with the square root of the count, so halves agree at signal² / (signal² + 2 noise²), and the whole
    has cosine signal / sqrt(signal² + noise²) to its limit. Halves that hardly agree give no estimate.
    """
    if agreement < 0.05:
        return None
    noise_to_signal = max(0.0, 1 / agreement - 1) / 2
    return math.ceil(sentences * noise_to_signal / (SETTLED_COSINE**-2 - 1))
