"""The keys and values of the rows that are being decoded, and attention over them for one new token a row."""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad, scaled_dot_product_attention

from steering.passes.packed.attention import AttentionSpec, Heads, attention_mask, attention_weights
from steering.passes.packed.stack import Stack

PAGE = 64  # positions


class KVCache:
    """Each row is at a position of its own."""

    def __init__(self, lengths: list[int], most_rows: int, room: int, stack: Stack) -> None:
        """Rows have read `lengths` tokens once they are filled, and may read `room` more."""
        self._most_rows = most_rows
        self._most_positions = max(lengths) + room
        self._dtype = stack.dtype
        self._keys: dict[int, Tensor] = {}  # by layer
        self._values: dict[int, Tensor] = {}  # by layer, [row, head, position, size]
        self._all_rows = torch.arange(most_rows, device=stack.device)
        self._visible = max(lengths) + 1  # the positions that the longest row attends to
        self._masks: dict[int | None, Tensor] = {}  # by window, for this step
        self.positions = torch.tensor(lengths, device=stack.device)

    @property
    def rows(self) -> Tensor:
        return self._all_rows[: len(self.positions)]

    def fill(self, first_row: int, layer: int, key: Tensor, value: Tensor) -> None:
        """Take a prefill's [row, head, position, size]. What it padded is masked until it is overwritten."""
        rows, heads, positions, size = key.shape
        if layer not in self._values:
            shape = (self._most_rows, heads, self._most_positions, size)
            self._values[layer] = key.new_zeros(shape, dtype=self._dtype)
            self._keys[layer] = self._empty_keys(self._values[layer])
        filled = slice(first_row, first_row + rows)
        self._values[layer][filled, :, :positions] = value
        self._fill_keys(self._keys[layer][filled], key)

    def attend(self, heads: Heads, spec: AttentionSpec) -> tuple[Tensor, None]:
        query, key, value = heads
        values = self._values[spec.layer]
        values[self.rows, :, self.positions] = value.to(self._dtype)
        self._add_key(self._keys[spec.layer], key.to(self._dtype))
        if spec.window not in self._masks:
            self._masks[spec.window] = attention_mask(self.positions, self._visible, spec.window)[:, None, None]
        # The queries that share a key head stand in for positions.
        grouped = query.unflatten(1, (values.shape[1], -1))
        return self._mixed(grouped, self._masks[spec.window], spec).flatten(1, 2), None

    def advance(self) -> None:
        self.positions = self.positions + 1
        self._visible += 1
        self._masks.clear()

    def keep(self, places: list[int]) -> None:
        """Keep the rows at these places, which may repeat. Only those whose place changes are copied."""
        moves = [(new, old) for new, old in enumerate(places) if new != old]
        if moves:
            new, old = torch.tensor(moves, device=self.rows.device).T
            for stored in (*self._keys.values(), *self._values.values()):
                stored[new] = stored[old]
        self.positions = self.positions[places]
        self._masks.clear()

    def _empty_keys(self, values: Tensor) -> Tensor:
        return torch.zeros_like(values)

    def _fill_keys(self, keys: Tensor, new: Tensor) -> None:
        keys[:, :, : new.shape[2]] = new

    def _add_key(self, keys: Tensor, key: Tensor) -> None:
        keys[self.rows, :, self.positions] = key

    def _mixed(self, queries: Tensor, mask: Tensor, spec: AttentionSpec) -> Tensor:
        """Return [row, head, query, size], for queries of that shape."""
        keys = self._keys[spec.layer][: len(queries), :, : self._visible]
        values = self._values[spec.layer][: len(queries), :, : self._visible]
        if spec.softcap:
            weights, _ = attention_weights(queries.float(), keys.float(), mask, spec)
            return weights @ values.float()
        return scaled_dot_product_attention(queries.to(self._dtype), keys, values, ~mask, scale=spec.scale)


class CpuKVCache(KVCache):
    """A CPU's attention kernel is made for many queries, and for one it takes five times as long as reading the cache.

    Both of attention's products are weighted sums of a table's lines, which `embedding_bag` does as fast as it reads.
    For that, the keys are stored transposed, a page at a time: [row, head, page, size, position].
    """

    _lines_shape: tuple[int, ...] = ()

    def _empty_keys(self, values: Tensor) -> Tensor:
        rows, heads, positions, size = values.shape
        return values.new_zeros(rows, heads, math.ceil(positions / PAGE), size, PAGE)

    def _fill_keys(self, keys: Tensor, new: Tensor) -> None:
        pages = pad(new, (0, 0, 0, -new.shape[2] % PAGE)).unflatten(2, (-1, PAGE))
        keys[:, :, : pages.shape[2]] = pages.mT

    def _add_key(self, keys: Tensor, key: Tensor) -> None:
        keys[self.rows, :, self.positions // PAGE, :, self.positions % PAGE] = key

    def _mixed(self, queries: Tensor, mask: Tensor, spec: AttentionSpec) -> Tensor:
        keys = self._keys[spec.layer]
        values = self._values[spec.layer]
        self._find_lines(queries.shape, keys.shape[2])

        scaled = (queries * spec.scale).to(self._dtype)
        factors = scaled[:, :, :, None].expand_as(self._key_lines)
        scores = _weighted_sums(keys, self._key_lines, factors).flatten(3)[..., : self._visible].float()
        if spec.softcap:
            scores = spec.softcap * torch.tanh(scores / spec.softcap)
        weights = scores.masked_fill_(mask, -torch.inf).softmax(dim=-1)
        return _weighted_sums(values, self._value_lines, weights.to(self._dtype))

    def _find_lines(self, query_shape: torch.Size, stored_pages: int) -> None:
        """Number the lines of the keys and of the values that each query reads. All layers read the same ones."""
        if self._lines_shape == (*query_shape, self._visible):
            return
        self._lines_shape = (*query_shape, self._visible)
        rows, heads, queries, size = query_shape
        head = torch.arange(rows * heads).view(rows, heads, 1, 1).expand(-1, -1, queries, -1)
        page = head * stored_pages + torch.arange(math.ceil(self._visible / PAGE))
        self._key_lines = page[..., None] * size + torch.arange(size)
        self._value_lines = head * self._most_positions + torch.arange(self._visible)


def new_cache(lengths: list[int], most_rows: int, room: int, stack: Stack) -> KVCache:
    kind = CpuKVCache if stack.device.type == "cpu" else KVCache
    return kind(lengths, most_rows, room, stack)


def _weighted_sums(table: Tensor, lines: Tensor, weights: Tensor) -> Tensor:
    """Sum the table's `lines` with their `weights`, over the last dimension of those two."""
    sums = embedding_bag(
        lines.flatten(0, -2), table.flatten(0, -2), mode="sum", per_sample_weights=weights.flatten(0, -2).contiguous()
    )
    return sums.view(*lines.shape[:-1], -1)
