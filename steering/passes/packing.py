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

    A *place* is an index into the flattened padded form. Rows may share the packed tokens of a common prefix. Indices
    are worked out on the host, so no GPU is waited for.
    """

    def __init__(
        self, lengths: Sequence[int], device: torch.device, tokens: Sequence[int] | None = None, positions: int = 0
    ) -> None:
        """`tokens` has the packed index of each token of each row, if any are shared. `positions` pads further."""
        self.lengths = list(lengths)
        self.device = device
        self.shape = (len(lengths), max(positions, *lengths))
        self._row_lengths = np.array(lengths)[:, None]  # [row, 1]
        self._positions = np.arange(self.shape[1])

        # Both tables are [row, position], and padding points to its row's last token. The first indexes the rows laid
        # end to end with nothing shared, and the second the packed form.
        row_starts = np.cumsum(self._row_lengths, axis=0) - self._row_lengths
        self._unshared_index = row_starts + np.minimum(self._positions, self._row_lengths - 1)
        self._packed_index = self._unshared_index if tokens is None else np.array(tokens)[self._unshared_index]

        _, self._first_place = np.unique(self._packed_index, return_index=True)  # [token]
        self.is_shared = len(self._first_place) < sum(lengths)

        # These indices are cached by the number of heads.
        self._pad_heads_indices: dict[int, Tensor] = {}
        self._pack_heads_indices: dict[int, Tensor] = {}

    @classmethod
    def sharing(cls, rows: Sequence[Sequence[Hashable]], groups: Sequence[Hashable], device: torch.device) -> Self:
        """Return a packing in which the rows of one group share their common prefixes.

        A causal model gives the tokens of such a prefix the same state in every row.
        """
        trie: dict[tuple[Hashable, Hashable], int] = {}  # (parent, token) -> packed index
        packed_indices = []
        for group, row in zip(groups, rows, strict=True):
            parent: Hashable = (group,)
            for token in row:
                index = trie.setdefault((parent, token), len(trie))
                packed_indices.append(index)
                parent = index
        return cls([len(row) for row in rows], device, packed_indices)

    @cached_property
    def row(self) -> Tensor:
        """The row of each packed token. A shared token counts as its first row's."""
        return self._on_device(self._first_place // self.shape[1])

    @cached_property
    def position(self) -> Tensor:
        """The position of each packed token in its row."""
        return self._on_device(self._first_place % self.shape[1])

    def ids(self, rows: Rows) -> Tensor:
        """Return the rows' token ids in the packed form, [token]."""
        unshared_ids = np.fromiter(chain.from_iterable(rows), np.int64)
        return self._on_device(unshared_ids[self._unshared_index.flat[self._first_place]])

    def join(self, rows: Sequence[Tensor]) -> Tensor:
        """Pack a [position, ...] for each row into [token, ...]."""
        joined = torch.cat(list(rows))
        if self.is_shared:
            return self._take(joined, self._unshared_index.flat[self._first_place])
        return joined

    def split(self, packed: Tensor) -> Sequence[Tensor]:
        """Unpack [token, ...] into a [position, ...] for each row."""
        unshared = self._take(packed, self._packed_index[self._is_real]) if self.is_shared else packed
        return unshared.split(self.lengths)

    def pad(self, packed: Tensor) -> Tensor:
        """Turn [token, ...] into [row, position, ...].

        A short row repeats its last token. No mask is needed, since a causal model never looks to the right.
        """
        return self._take(packed, self._packed_index).unflatten(0, self.shape)

    def pack(self, padded: Tensor) -> Tensor:
        """Turn [row, position, ...] into [token, ...]."""
        return self._take(padded.flatten(0, 1), self._first_place)

    def pad_heads(self, packed: Tensor) -> Tensor:
        """Turn [token, head, size] into [row, head, position, size], in one copy."""
        _, heads, size = packed.shape
        if heads not in self._pad_heads_indices:
            indices = self._packed_index[:, None] * heads + np.arange(heads)[:, None]
            self._pad_heads_indices[heads] = self._on_device(indices)
        padded = packed.flatten(0, 1).index_select(0, self._pad_heads_indices[heads])
        return padded.view(self.shape[0], heads, -1, size)

    def pad_heads_with_zeros(self, packed: Tensor) -> Tensor:
        """Pad as `pad_heads` does, but put each token only at its first place, and zeros elsewhere."""
        _, heads, size = packed.shape
        padded = packed.new_zeros(self._packed_index.size * heads, size)
        padded.index_copy_(0, self._head_places(heads), packed.flatten(0, 1))
        return padded.view(self.shape[0], heads, -1, size)

    def pack_heads(self, padded: Tensor) -> Tensor:
        """Turn [row, head, position, size] into [token, head, size]."""
        _, heads, _, size = padded.shape
        return padded.reshape(-1, size).index_select(0, self._head_places(heads)).view(-1, heads, size)

    def sum_rows(self, packed: Tensor) -> Tensor:
        """Sum [token, ...] into [row, ...]. Unlike `index_add_`, this adds in the same order each time on a GPU."""
        padded = packed.new_zeros(self._packed_index.size, *packed.shape[1:])
        padded.index_copy_(0, self._on_device(self._first_place), packed)
        return padded.unflatten(0, self.shape).sum(dim=1)

    def sum_shared(self, padded: Tensor) -> Tensor:
        """Sum [row, position, ...] into [token, ...], adding up the places of each token, always in the same order."""
        real_places = np.flatnonzero(self._is_real)
        places_by_token = real_places[np.argsort(self._packed_index.flat[real_places], kind="stable")]
        token_starts = np.searchsorted(self._packed_index.flat[places_by_token], np.arange(len(self._first_place)))
        flat = padded.reshape(self._packed_index.size, -1)
        sums = embedding_bag(self._on_device(places_by_token), flat, self._on_device(token_starts), mode="sum")
        return sums.view(-1, *padded.shape[2:])

    def sum_heads(self, padded: Tensor) -> Tensor:
        """Carry a gradient back through `pad_heads`."""
        if self.is_shared:
            return self.sum_shared(padded.transpose(1, 2))
        return self.pack_heads(padded)

    def whole(self) -> "Subset":
        """Return all rows as a subset, in which they share the same tokens as here."""
        all_rows = self._on_device(np.arange(self.shape[0]))
        all_tokens = self._on_device(np.arange(len(self._first_place)))
        return Subset(self, all_rows, all_tokens)

    def only(self, rows: list[int]) -> "Subset":
        """Return these rows as a subset, in which they are padded to the same length as here and share nothing."""
        packing = Packing([self.lengths[row] for row in rows], self.device, positions=self.shape[1])
        tokens = self._packed_index[rows][self._is_real[rows]]
        return Subset(packing, self._on_device(np.array(rows)), self._on_device(tokens))

    def last(self, counts: Sequence[int]) -> Tensor:
        """Return the packed indices of each row's last tokens. `counts` says how many, for each row."""
        return self._on_device(self._packed_index[self._is_last(counts)])

    def last_places(self, counts: Sequence[int]) -> Tensor:
        """Return the places of each row's last tokens. `counts` says how many, for each row."""
        return self._on_device(np.flatnonzero(self._is_last(counts)))

    def places_of(self, rows: list[int]) -> Tensor:
        """Return the places of all tokens of these rows."""
        is_chosen = np.isin(np.arange(self.shape[0]), rows)[:, None]
        return self._on_device(np.flatnonzero(self._is_real & is_chosen))

    @property
    def _is_real(self) -> np.ndarray:
        """A mask of [row, position] that is false for padding."""
        return self._positions < self._row_lengths

    def _is_last(self, counts: Sequence[int]) -> np.ndarray:
        first_positions = self._row_lengths - np.array(counts)[:, None]
        return self._is_real & (self._positions >= first_positions)

    def _head_places(self, heads: int) -> Tensor:
        """Return the index of each [token, head] in a flattened [row, head, position]."""
        if heads not in self._pack_heads_indices:
            row, position = np.divmod(self._first_place[:, None], self.shape[1])
            indices = (row * heads + np.arange(heads)) * self.shape[1] + position
            self._pack_heads_indices[heads] = self._on_device(indices)
        return self._pack_heads_indices[heads]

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
    """Return the token ids, [token], and their packing, in which no tokens are shared."""
    packing = Packing([len(row) for row in rows], device)
    return packing.ids(rows), packing
