"""The packed path's KV cache, in which each row is at a position of its own."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from steering.passes.packed.attention import AttentionSpec, Heads, attention_weights, is_hidden


class PackedKVCache:
    def __init__(self, lengths: list[int], room: int, dtype: torch.dtype, device: torch.device) -> None:
        """Rows have read `lengths` tokens once they are filled, and may read `room` more."""
        self._shape, self._dtype = (len(lengths), max(lengths) + room), dtype
        self._layers: dict[int, Tensor] = {}  # [key or value, row, head, position, size]
        self.positions, self.rows = torch.tensor(lengths, device=device), torch.arange(len(lengths), device=device)
        self._visible = max(lengths) + 1

    def fill(self, first_row: int, layer: int, key: Tensor, value: Tensor) -> None:
        """With a prefill's [row, head, position, size]. What it padded is masked until it is overwritten."""
        rows, heads, positions, size = key.shape
        if layer not in self._layers:
            self._layers[layer] = key.new_zeros(2, self._shape[0], heads, self._shape[1], size, dtype=self._dtype)
        for buffer, new in zip(self._layers[layer], (key, value), strict=True):
            buffer[first_row : first_row + rows, :, :positions] = new

    def attend(self, heads: Heads, spec: AttentionSpec) -> tuple[Tensor, None]:
        """For one new token in each row."""
        query, *new = (part.to(self._dtype) for part in heads)
        keys, values = self._layers[spec.layer][:, : len(query), :, : self._visible]
        keys[self.rows, :, self.positions], values[self.rows, :, self.positions] = new
        grouped = query.unflatten(1, (keys.shape[1], -1))  # a group's queries stand in for positions
        mask = is_hidden(self.positions, self._visible, spec.window)[:, None, None]
        if spec.softcap:
            mixed = attention_weights(grouped.float(), keys.float(), mask, spec)[0] @ values.float()
        else:
            mixed = scaled_dot_product_attention(grouped, keys, values, ~mask, scale=spec.scale)
        return mixed.flatten(1, 2), None

    def advance(self) -> None:
        self.positions, self._visible = self.positions + 1, self._visible + 1

    def keep(self, places: list[int]) -> None:
        """Drop the other rows. Only those whose place changes are copied."""
        if moves := [(new, old) for new, old in enumerate(places) if new != old]:
            new, old = torch.tensor(moves, device=self.rows.device).T
            for layer in self._layers.values():
                layer[:, new, :, : self._visible] = layer[:, old, :, : self._visible]
        self.positions, self.rows = self.positions[places], self.rows[: len(places)]
