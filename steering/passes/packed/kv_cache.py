"""The keys and values of the rows that are being decoded, and attention over them for one new token a row."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad, scaled_dot_product_attention

from steering.passes.batching import BATCH_TOKENS, SHARED_PADDING
from steering.passes.packed.attention import AttentionSpec, Heads, PackedAttention, SharedPrefix, attention_mask
from steering.passes.packed.stack import Stack
from steering.passes.packing import Packing, Rows

PAGE = 64  # positions
PREFILL_BATCHES = 4  # a prefill takes so many batches of padded tokens, since most of those are shared


class KVCache:
    """Each row has a slot, which holds the tokens that it has read after the `prefix`. Rows may differ in length."""

    def __init__(self, slot_count: int, slot_positions: int, stack: Stack, prefix: SharedPrefix) -> None:
        self.prefix = prefix
        self._slot_positions = slot_positions
        self._dtype = stack.dtype
        self._keys: dict[int, Tensor] = {}  # by layer
        self._values: dict[int, Tensor] = {}  # by layer, [slot, head, position, size]
        self._all_slots = torch.arange(slot_count, device=stack.device)
        self._set_lengths([])

    def __len__(self) -> int:
        return len(self._lengths)

    def prefills(self, rows: Rows) -> Iterator[slice]:
        """Cut rows that are about to join into the parts that are read together."""
        batch_tokens = BATCH_TOKENS[self._all_slots.device.type]
        longest = max(len(row) for row in rows)
        by_tokens = PREFILL_BATCHES * batch_tokens // longest
        by_keys = SHARED_PADDING * batch_tokens // (self.prefix.length + longest)
        stride = max(1, min(by_tokens, by_keys))
        return (slice(start, start + stride) for start in range(0, len(rows), stride))

    def join(self, packing: Packing) -> PackedAttention:
        """Give these rows the next slots, and return the attention that fills those as it reads the rows."""
        fill = partial(self._fill, len(self))
        self._set_lengths(self._lengths + packing.lengths)
        return PackedAttention(packing, keep=fill, prefix=self.prefix, needs_backward=False)

    def keep(self, slots: list[int]) -> None:
        """Keep the rows in these slots, which may repeat. Only those whose slot changes are copied."""
        if slots == list(range(len(self))):
            return
        moves = [(new, old) for new, old in enumerate(slots) if new != old]
        if moves:
            new, old = torch.tensor(moves, device=self._all_slots.device).T
            for stored in (*self._keys.values(), *self._values.values()):
                stored[new] = stored[old]
        self._set_lengths([self._lengths[slot] for slot in slots])

    def attend(self, heads: Heads, spec: AttentionSpec) -> tuple[Tensor, None]:
        query, key, value = heads
        values = self._values[spec.layer]
        values[self.slots, :, self._next_places] = value.to(self._dtype)
        self._add_key(self._keys[spec.layer], key.to(self._dtype))
        if spec.window not in self._masks:
            mask = attention_mask(self.positions, self.prefix.length + self._visible, spec.window)
            self._masks[spec.window] = mask[:, None, None]
        # The queries that share a key head stand in for positions.
        grouped = query.unflatten(1, (values.shape[1], -1))
        return self._mixed(grouped, self._masks[spec.window], spec).flatten(1, 2), None

    def advance(self) -> None:
        self._set_lengths([length + 1 for length in self._lengths])

    def _set_lengths(self, lengths: list[int]) -> None:
        self._lengths = lengths
        self.slots = self._all_slots[: len(lengths)]
        self._next_places = torch.tensor(lengths, dtype=torch.long, device=self.slots.device)
        self.positions = self.prefix.length + self._next_places  # of each row's next token in its whole text
        self._visible = max(lengths, default=0) + 1  # the places that the longest row attends to
        self._masks: dict[int | None, Tensor] = {}  # by window

    def _fill(self, first_slot: int, layer: int, key: Tensor, value: Tensor) -> None:
        """Take a prefill's [row, head, position, size]. What it padded is masked until it is overwritten."""
        rows, heads, positions, size = key.shape
        if layer not in self._values:
            shape = (len(self._all_slots), heads, self._slot_positions, size)
            self._values[layer] = key.new_empty(shape, dtype=self._dtype)
            self._keys[layer] = self._empty_keys(self._values[layer])
        # A slot is cleared, since a mask would not hide the NaN of an earlier row that overflowed.
        filled = slice(first_slot, first_slot + rows)
        slot_keys = self._keys[layer][filled].zero_()
        slot_values = self._values[layer][filled].zero_()
        self._fill_keys(slot_keys, key)
        slot_values[:, :, :positions] = value

    def _mixed(self, queries: Tensor, mask: Tensor, spec: AttentionSpec) -> Tensor:
        """Return [row, head, query, size], for queries of that shape."""
        if self.prefix.length or spec.softcap:
            return self._written_out(queries, mask, spec)
        keys = self._in_use(self._keys[spec.layer])
        values = self._in_use(self._values[spec.layer])
        return scaled_dot_product_attention(queries.to(self._dtype), keys, values, ~mask, scale=spec.scale)

    def _written_out(self, queries: Tensor, mask: Tensor, spec: AttentionSpec) -> Tensor:
        prefix = self.prefix
        queries = queries * spec.scale
        scores = self._scores(queries, spec.layer)
        if prefix.length:
            scores = torch.cat([prefix.scores(queries, spec.layer), scores], dim=-1)
        if spec.softcap:
            scores = spec.softcap * torch.tanh(scores / spec.softcap)
        weights = scores.masked_fill_(mask, -torch.inf).softmax(dim=-1)
        mixed = self._weighted_values(weights[..., prefix.length :], spec.layer)
        if prefix.length:
            return mixed + prefix.weighted_values(weights[..., : prefix.length], spec.layer)
        return mixed

    def _in_use(self, stored: Tensor) -> Tensor:
        return stored[: len(self), :, : self._visible]

    def _empty_keys(self, values: Tensor) -> Tensor:
        return torch.empty_like(values)

    def _fill_keys(self, keys: Tensor, new: Tensor) -> None:
        keys[:, :, : new.shape[2]] = new

    def _add_key(self, keys: Tensor, key: Tensor) -> None:
        keys[self.slots, :, self._next_places] = key

    def _scores(self, queries: Tensor, layer: int) -> Tensor:
        return queries.float() @ self._in_use(self._keys[layer]).float().mT

    def _weighted_values(self, weights: Tensor, layer: int) -> Tensor:
        return weights.to(self._dtype) @ self._in_use(self._values[layer])


class CpuKVCache(KVCache):
    """A CPU's attention kernel is made for many queries, and for one it takes five times as long as reading the cache.

    Both of attention's products are weighted sums of a table's lines, which `embedding_bag` does as fast as it reads.
    For that, the keys are stored transposed, a page at a time: [slot, head, page, size, position].
    """

    _lines_shape: tuple[int, ...] = ()

    def _mixed(self, queries: Tensor, mask: Tensor, spec: AttentionSpec) -> Tensor:
        return self._written_out(queries, mask, spec)

    def _empty_keys(self, values: Tensor) -> Tensor:
        slots, heads, positions, size = values.shape
        return values.new_empty(slots, heads, math.ceil(positions / PAGE), size, PAGE)

    def _fill_keys(self, keys: Tensor, new: Tensor) -> None:
        pages = pad(new, (0, 0, 0, -new.shape[2] % PAGE)).unflatten(2, (-1, PAGE))
        keys[:, :, : pages.shape[2]] = pages.mT

    def _add_key(self, keys: Tensor, key: Tensor) -> None:
        keys[self.slots, :, self._next_places // PAGE, :, self._next_places % PAGE] = key

    def _scores(self, queries: Tensor, layer: int) -> Tensor:
        keys = self._keys[layer]
        self._find_lines(queries.shape, keys.shape[2])
        factors = queries.to(self._dtype)[:, :, :, None].expand_as(self._key_lines)
        return _weighted_sums(keys, self._key_lines, factors).flatten(3)[..., : self._visible].float()

    def _weighted_values(self, weights: Tensor, layer: int) -> Tensor:
        return _weighted_sums(self._values[layer], self._value_lines, weights.to(self._dtype))

    def _find_lines(self, query_shape: torch.Size, stored_pages: int) -> None:
        """Number the lines of the keys and of the values that each query reads. All layers read the same ones."""
        if self._lines_shape == (*query_shape, self._visible):
            return
        self._lines_shape = (*query_shape, self._visible)
        rows, heads, queries, size = query_shape
        head = torch.arange(rows * heads).view(rows, heads, 1, 1).expand(-1, -1, queries, -1)
        page = head * stored_pages + torch.arange(math.ceil(self._visible / PAGE))
        self._key_lines = page[..., None] * size + torch.arange(size)
        self._value_lines = head * self._slot_positions + torch.arange(self._visible)


def new_cache(slot_count: int, slot_positions: int, stack: Stack, prefix: SharedPrefix) -> KVCache:
    kind = CpuKVCache if stack.device.type == "cpu" else KVCache
    return kind(slot_count, slot_positions, stack, prefix)


def _weighted_sums(table: Tensor, lines: Tensor, weights: Tensor) -> Tensor:
    """Sum the table's `lines` with their `weights`, over the last dimension of those two."""
    sums = embedding_bag(
        lines.flatten(0, -2), table.flatten(0, -2), mode="sum", per_sample_weights=weights.flatten(0, -2).contiguous()
    )
    return sums.view(*lines.shape[:-1], -1)
