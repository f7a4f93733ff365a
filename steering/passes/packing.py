"""Rows of different lengths, laid end to end with no padding."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

Rows = Sequence[Sequence[int]]  # token ids


class Packing:
    """Where each token of each row is, in the packed form [token] and in the padded form [row, position]."""

    def __init__(self, lengths: Sequence[int], device: torch.device, positions: int | None = None) -> None:
        self.lengths, self.device = list(lengths), device
        self.shape = (len(lengths), positions or max(lengths))
        sizes, across = torch.tensor(self.lengths)[:, None], torch.arange(self.shape[1])
        row, position = (across < sizes).nonzero().T
        starts = sizes.cumsum(dim=0) - sizes
        indices = (row, position, row * self.shape[1] + position, (starts + across.minimum(sizes - 1)).flatten())
        self.row, self.position, self.place, self._token = (index.to(device) for index in indices)

    def pad(self, packed: Tensor) -> Tensor:
        """A short row repeats its last token. No mask is needed: a causal model never looks to the right."""
        return packed.index_select(0, self._token.to(packed.device)).unflatten(0, self.shape)

    def pad_with_zeros(self, packed: Tensor) -> Tensor:
        zeros = packed.new_zeros(len(self._token), *packed.shape[1:])
        return zeros.index_copy_(0, self.place, packed).unflatten(0, self.shape)

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.place.to(padded.device))

    def only(self, rows: list[int]) -> tuple["Packing", Tensor]:
        """The packing of these ascending rows, padded as before, and the packed indices of their tokens."""
        tokens = torch.isin(self.row, torch.tensor(rows, device=self.device)).nonzero()[:, 0]
        return Packing([self.lengths[row] for row in rows], self.device, self.shape[1]), tokens

    def last(self, counts: Sequence[int]) -> Tensor:
        """The packed indices of each row's last `count` tokens."""
        indices, end = list[int](), 0
        for length, count in zip(self.lengths, counts, strict=True):
            end += length
            indices += range(end - count, end)
        return torch.tensor(indices, device=self.device)


def pack_rows(rows: Rows, device: torch.device) -> tuple[Tensor, Packing]:
    return torch.tensor(list(chain.from_iterable(rows)), device=device), Packing([len(row) for row in rows], device)


class TokenScores(NamedTuple):
    """What a steered model makes of some target tokens, which follow the last positions of their rows."""

    losses: Tensor  # [target], cross-entropy in nats and fp32
    is_first_choice: Tensor  # [target]
    gradient: Callable[[list[int]], Tensor]  # for these rows, of each one's summed loss: [row, layer, hidden]
