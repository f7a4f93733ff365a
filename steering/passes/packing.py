"""Rows of different lengths, laid end to end with no padding."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

Rows = Sequence[Sequence[int]]  # token ids


class Packing:
    """Where each token is in the packed form, [token], and in the padded form, [row, position].

    Rows may share the packed tokens of a common prefix. Indices are worked out on the host, so no GPU is waited for.
    """

    def __init__(
        self, lengths: Sequence[int], device: torch.device, tokens: Sequence[int] | None = None, positions: int = 0
    ) -> None:
        """`tokens` has the packed index of each token of each row, if any are shared. `positions` pads further."""
        self.lengths, self.device = list(lengths), device
        self.shape = (len(lengths), max(positions, *lengths))
        self._sizes, self._across = np.array(lengths)[:, None], np.arange(self.shape[1])
        self._unshared = np.cumsum(self._sizes, axis=0) - self._sizes + np.minimum(self._across, self._sizes - 1)
        self._token = self._unshared if tokens is None else np.array(tokens)[self._unshared]
        self._place = np.unique(self._token, return_index=True)[1]
        self.is_shared = len(self._place) < sum(lengths)
        self._head_indices: dict[tuple[str, int], Tensor] = {}

    @classmethod
    def sharing(cls, rows: Sequence[Sequence[Hashable]], groups: Sequence[Hashable], device: torch.device) -> Self:
        """Rows of one group share the tokens with which they begin, since a causal model gives those the same state."""
        trie: dict[tuple[Hashable, Hashable], int] = {}
        tokens = []
        for group, row in zip(groups, rows, strict=True):
            node: Hashable = (group,)
            for token in row:
                tokens.append(node := trie.setdefault((node, token), len(trie)))
        return cls([len(row) for row in rows], device, tokens)

    @cached_property
    def row(self) -> Tensor:
        """[token]. A shared token counts as its first row's."""
        return self._on_device(self._place // self.shape[1])

    @cached_property
    def position(self) -> Tensor:
        return self._on_device(self._place % self.shape[1])

    def ids(self, rows: Rows) -> Tensor:
        """[token]"""
        return self._on_device(np.fromiter(chain.from_iterable(rows), np.int64)[self._unshared.flat[self._place]])

    def join(self, rows: Sequence[Tensor]) -> Tensor:
        """From a [position, ...] for each row to [token, ...]."""
        joined = torch.cat(list(rows))
        return self._take(joined, self._unshared.flat[self._place]) if self.is_shared else joined

    def split(self, packed: Tensor) -> Sequence[Tensor]:
        """The reverse of `join`."""
        return (self._take(packed, self._token[self._is_real]) if self.is_shared else packed).split(self.lengths)

    def pad(self, packed: Tensor) -> Tensor:
        """A short row repeats its last token. No mask is needed: a causal model never looks to the right."""
        return self._take(packed, self._token).unflatten(0, self.shape)

    def pack(self, padded: Tensor) -> Tensor:
        return self._take(padded.flatten(0, 1), self._place)

    def pad_heads(self, packed: Tensor) -> Tensor:
        """From [token, head, size] to [row, head, position, size], in one copy."""
        _, heads, size = packed.shape
        if (key := ("pad", heads)) not in self._head_indices:
            self._head_indices[key] = self._on_device(self._token[:, None] * heads + np.arange(heads)[:, None])
        return packed.flatten(0, 1).index_select(0, self._head_indices[key]).view(self.shape[0], heads, -1, size)

    def pad_heads_with_zeros(self, packed: Tensor) -> Tensor:
        _, heads, size = packed.shape
        zeros = packed.new_zeros(self._token.size * heads, size)
        return zeros.index_copy_(0, self._head_places(heads), packed.flatten(0, 1)).view(self.shape[0], heads, -1, size)

    def pack_heads(self, padded: Tensor) -> Tensor:
        """The reverse of `pad_heads`."""
        _, heads, _, size = padded.shape
        return padded.reshape(-1, size).index_select(0, self._head_places(heads)).view(-1, heads, size)

    def sum_rows(self, packed: Tensor) -> Tensor:
        """From [token, ...] to [row, ...]. Unlike `index_add_`, it adds in the same order each time on a GPU."""
        zeros = packed.new_zeros(self._token.size, *packed.shape[1:])
        return zeros.index_copy_(0, self._on_device(self._place), packed).unflatten(0, self.shape).sum(dim=1)

    def sum_shared(self, padded: Tensor) -> Tensor:
        """From [row, position, ...] to [token, ...], adding up the places of each token, always in the same order."""
        places = np.flatnonzero(self._is_real)
        places = places[np.argsort(self._token.flat[places], kind="stable")]
        starts = np.searchsorted(self._token.flat[places], np.arange(len(self._place)))
        flat = padded.reshape(self._token.size, -1)
        sums = embedding_bag(self._on_device(places), flat, self._on_device(starts), mode="sum")
        return sums.view(-1, *padded.shape[2:])

    def sum_heads(self, padded: Tensor) -> Tensor:
        """The gradient of `pad_heads`."""
        return self.sum_shared(padded.transpose(1, 2)) if self.is_shared else self.pack_heads(padded)

    def whole(self) -> "Subset":
        """All rows, sharing what they share here."""
        return Subset(self, *(self._on_device(np.arange(count)) for count in (self.shape[0], len(self._place))))

    def only(self, rows: list[int]) -> "Subset":
        """These rows, padded as before and sharing nothing."""
        packing = Packing([self.lengths[row] for row in rows], self.device, positions=self.shape[1])
        return Subset(packing, self._on_device(np.array(rows)), self._on_device(self._token[rows][self._is_real[rows]]))

    def last(self, counts: Sequence[int]) -> Tensor:
        """The packed indices of each row's last `count` tokens."""
        return self._on_device(self._token[self._is_last(counts)])

    def last_places(self, counts: Sequence[int]) -> Tensor:
        """The same tokens, as indices into the flattened padded form."""
        return self._on_device(np.flatnonzero(self._is_last(counts)))

    def places_of(self, rows: list[int]) -> Tensor:
        """All tokens of these rows, as indices into the flattened padded form."""
        return self._on_device(np.flatnonzero(self._is_real & np.isin(np.arange(self.shape[0]), rows)[:, None]))

    @property
    def _is_real(self) -> np.ndarray:
        return self._across < self._sizes

    def _is_last(self, counts: Sequence[int]) -> np.ndarray:
        return self._is_real & (self._across >= self._sizes - np.array(counts)[:, None])

    def _head_places(self, heads: int) -> Tensor:
        if (key := ("pack", heads)) not in self._head_indices:
            row, position = np.divmod(self._place[:, None], self.shape[1])
            self._head_indices[key] = self._on_device((row * heads + np.arange(heads)) * self.shape[1] + position)
        return self._head_indices[key]

    def _take(self, values: Tensor, indices: np.ndarray) -> Tensor:
        return values.index_select(0, torch.from_numpy(indices.flatten()).to(values.device))

    def _on_device(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(indices.flatten()).to(self.device)


class Subset(NamedTuple):
    """Some rows of a packing, with the indices that pick them and their tokens out of it."""

    packing: Packing
    rows: Tensor
    tokens: Tensor


def pack_rows(rows: Rows, device: torch.device) -> tuple[Tensor, Packing]:
    """The token ids, [token], with no sharing."""
    packing = Packing([len(row) for row in rows], device)
    return packing.ids(rows), packing
