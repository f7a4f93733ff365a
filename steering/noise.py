"""Random numbers that depend on a name alone, and so not on the batch, the worker or the global seed."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor


def seeded_noise(shape: Sequence[int], seed: str) -> Tensor:
    """Return samples of the standard normal distribution."""
    return torch.randn(shape, generator=seeded_generator(seed))


def seeded_generator(seed: str) -> torch.Generator:
    digest = hashlib.sha256(seed.encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:7]))
