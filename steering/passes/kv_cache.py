"""transformers' KV cache, shared among rows and grown in place."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer


class KVCache:
    """What a batch has read so far. `model(input_ids=..., **cache.argument)` goes on from there."""

    def __init__(self, output: Any, owners: Tensor, room: int) -> None:
        """Row i continues row `owners[i]` of the model's `output`, for at most `room` more positions."""
        # The argument is named as the output's field is, which differs among models and releases of transformers.
        self.argument: dict[str, Any] = {name: value for name, value in output.items() if isinstance(value, Cache)}
        self._cache = next(iter(self.argument.values()))
        self._cache.reorder_cache(owners)
        layers = self._cache.layers
        layers[:] = [
            PreallocatedLayer(layer, room) if type(layer) is DynamicLayer and layer.get_seq_length() else layer
            for layer in layers
        ]

    def keep(self, places: list[int]) -> None:
        """Drop the other rows."""
        self._cache.reorder_cache(torch.tensor(places))


class PreallocatedLayer(DynamicLayer):
    """transformers copies the whole cache for each new token, which takes a quarter of the time on a CPU."""

    def __init__(self, layer: Any, room: int) -> None:
        vars(self).update(vars(layer))
        self._buffers = [torch.nn.functional.pad(part, (0, 0, 0, room)) for part in (layer.keys, layer.values)]
        self._show(len(layer.keys), layer.get_seq_length())

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        rows, start = len(key_states), self.get_seq_length()
        end = start + key_states.shape[-2]
        for buffer, new in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[:rows, ..., start:end, :] = new
        return self._show(rows, end)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        [moved] = torch.where(beam_idx != torch.arange(len(beam_idx)))
        for buffer in self._buffers:
            buffer[moved] = buffer[beam_idx[moved]]
        self._show(len(beam_idx), self.get_seq_length())

    def _show(self, rows: int, length: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (buffer[:rows, ..., :length, :] for buffer in self._buffers)
        return self.keys, self.values
