"""Causal attention within each packed row, with RoPE and grouped queries, and its gradient.

The scores of short rows are written out in fp32, which costs little and needs no kernel for each new shape. Those of
long rows are never held whole, so that memory grows in proportion to length.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from steering.model.devices import without_cudnn_attention
from steering.passes.packing import Packing, Subset
from steering.passes.short_rows import SHORT

FP32_UP_TO = 512  # positions, below which a CPU's fused backward pass is slower in half precision
STRETCH = 256  # the queries that are taken at a time, where no fused kernel serves a whole row

Heads = tuple[Tensor, Tensor, Tensor]  # queries, keys and values, each [token, head, size]
AttentionBackward = Callable[[Tensor, Subset], Heads]


class AttentionSpec(NamedTuple):
    layer: int
    scale: float
    window: int | None  # the positions that a token sees, its own among them
    softcap: float | None


Attend = Callable[[Heads, AttentionSpec], tuple[Tensor, AttentionBackward | None]]


class Rope(NamedTuple):
    """The tables of rotary position embedding, both fp32 [token, 1, rotated features / 2].

    Each feature in the first half of the rotated ones is paired with the same feature in the second half. Any features
    after those are not rotated.
    """

    cos: Tensor
    sin: Tensor

    def rotate(self, x: Tensor) -> Tensor:
        """Rotate `x`, fp32 [token, head, size], in place."""
        half = self.cos.shape[-1]
        first = x[..., :half]
        second = x[..., half : 2 * half]
        first_times_sin = first * self.sin
        first.mul_(self.cos).addcmul_(second, self.sin, value=-1)
        torch.addcmul(first_times_sin, second, self.cos, out=second)
        return x

    def inverse(self, tokens: Tensor) -> "Rope":
        return Rope(self.cos.index_select(0, tokens), self.sin.index_select(0, tokens).neg_())


def attention_mask(query_positions: Tensor, key_count: int, window: int | None) -> Tensor:
    """Return a mask of [query, key] that is true where the key is after the query or outside its window."""
    distance = query_positions[:, None] - torch.arange(key_count, device=query_positions.device)
    return (distance < 0) | (distance >= (window or key_count))


def attention_weights(query: Tensor, key: Tensor, mask: Tensor, spec: AttentionSpec) -> tuple[Tensor, Tensor | None]:
    """Return the softmax of the scores, and the slope of the soft cap if there is one."""
    scores = (query @ key.mT).mul_(spec.scale)
    cap_slope = None
    if spec.softcap:
        scores.div_(spec.softcap).tanh_()
        cap_slope = 1 - scores.square()
        scores.mul_(spec.softcap)
    scores.masked_fill_(mask, -torch.inf)
    # The softmax is written out, since on rows this short a CPU's `softmax` takes five times as long.
    odds = scores.sub_(scores.amax(dim=-1, keepdim=True)).exp_()
    return odds.div_(odds.sum(dim=-1, keepdim=True)), cap_slope


class SharedPrefix:
    """The keys and values of the `length` tokens that all rows begin with, which are stored once. It may be empty."""

    def __init__(self, length: int = 0) -> None:
        self.length = length
        self._keys: dict[int, Tensor] = {}  # by layer, fp32 [head, position, size]
        self._values: dict[int, Tensor] = {}

    def reader(self, packing: Packing) -> "PackedAttention":
        """Return the attention that stores them as it reads the prefix, which is the packing's one row."""

        def keep(layer: int, key: Tensor, value: Tensor) -> None:
            self._keys[layer] = key[0].to(torch.float32, copy=True)
            self._values[layer] = value[0].to(torch.float32, copy=True)

        return PackedAttention(packing, keep, needs_backward=False)

    def before(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """Return these rows' keys and values, [row, head, position, size], with the prefix's in front."""
        prefix_key = self._keys[layer].to(key.dtype).expand(len(key), -1, -1, -1)
        prefix_value = self._values[layer].to(value.dtype).expand(len(value), -1, -1, -1)
        return torch.cat([prefix_key, key], dim=2), torch.cat([prefix_value, value], dim=2)

    def scores(self, queries: Tensor, layer: int) -> Tensor:
        """Return [row, head, query, position], in one product for the queries of all rows."""
        return torch.einsum("rhqs,hps->rhqp", queries.float(), self._keys[layer])

    def weighted_values(self, weights: Tensor, layer: int) -> Tensor:
        return torch.einsum("rhqp,hps->rhqs", weights, self._values[layer])


class PackedAttention:
    """Attention over the rows of one packing, for any layer.

    `keep` is called with each layer's keys and values, [row, head, position, size], to fill a KV cache. Rows that
    follow a `prefix` have no backward pass.
    """

    def __init__(
        self,
        packing: Packing,
        keep: Callable[[int, Tensor, Tensor], None] | None = None,
        *,
        prefix: SharedPrefix | None = None,
        needs_backward: bool = True,
    ) -> None:
        self._packing = packing
        self._prefix = prefix or SharedPrefix()
        self._keep = keep
        self._needs_backward = needs_backward
        self._masks: dict[int | None, Tensor] = {}  # by window

    def __call__(self, heads: Heads, spec: AttentionSpec) -> tuple[Tensor, AttentionBackward | None]:
        """Return the attention output, [token, head, size], and its backward pass."""
        packing = self._packing
        length = packing.shape[1]
        _, _, packed_value = heads
        is_fp32 = length <= SHORT or (length <= FP32_UP_TO and packed_value.is_cpu)
        dtype = torch.float32 if is_fp32 else packed_value.dtype
        query, key, value = (packing.pad_heads(part).to(dtype) for part in heads)
        if packing.is_shared:  # 0 * NaN is NaN, so an overflow late in one row would reach the prefix that others share
            value.nan_to_num_()
        if self._keep:
            self._keep(spec.layer, key, value)

        if self._prefix.length:
            key, value = self._prefix.before(key, value, spec.layer)
        elif length <= SHORT and (self._needs_backward or spec.softcap):
            output, backward = self._written_out(query, key, value, spec)
            return packing.pack_heads(output), backward

        # A fused kernel would spread a key's overflow to earlier positions, or hide it. It must reach the later ones.
        # So the kernel gets finite keys, and `overflow` is NaN from a row's first overflow on, and 0 before it.
        overflow = (0 * key.sum(dim=(1, 3), keepdim=True, dtype=torch.float32)).cumsum(dim=2).to(key.dtype)
        output, backward = self._fused(query, key.nan_to_num_(), value, spec)
        return packing.pack_heads(output + overflow[:, :, -length:]), backward

    def _written_out(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> tuple[Tensor, AttentionBackward]:
        # The queries of a group are stacked, so that one product serves its key and value.
        query_shape = query.shape
        group_size = query.shape[1] // key.shape[1]
        query = query.view(*key.shape[:2], -1, key.shape[3])
        mask = self._mask(spec.window, group_size)
        weights, cap_slope = attention_weights(query, key, mask, spec)

        def backward(grad: Tensor, subset: Subset) -> Heads:
            q, k, v, w = (saved.index_select(0, subset.rows) for saved in (query, key, value, weights))
            d_output = subset.packing.pad_heads_with_zeros(grad.float()).view_as(q)
            # Through the softmax, d_scores = w * d_w - w * sum(w * d_w), where d_w = d_output @ v.mT.
            d_scores = (d_output @ v.mT).mul_(w)
            d_scores.addcmul_(w, d_scores.sum(dim=-1, keepdim=True), value=-1).mul_(spec.scale)
            if cap_slope is not None:
                d_scores.mul_(cap_slope.index_select(0, subset.rows))
            d_query = subset.packing.sum_heads((d_scores @ k).view(-1, *query_shape[1:]))
            d_key = subset.packing.sum_heads(d_scores.mT @ q)
            d_value = subset.packing.sum_heads(w.mT @ d_output)
            return d_query, d_key, d_value

        return (weights @ value).view(query_shape), backward

    def _fused(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> tuple[Tensor, AttentionBackward]:
        leaves = [part.requires_grad_(self._needs_backward) for part in (query, key, value)]
        with torch.set_grad_enabled(self._needs_backward):
            output = _causal_attention(query, key, value, spec)

        def backward(grad: Tensor, subset: Subset) -> Heads:
            d_output = subset.packing.pad_heads_with_zeros(grad.to(output.dtype))
            # Autograd goes back over all rows, so those outside the subset get a gradient of zero.
            grads = torch.autograd.grad(output, leaves, torch.zeros_like(output).index_copy_(0, subset.rows, d_output))
            d_query, d_key, d_value = (
                subset.packing.sum_heads(d_padded.index_select(0, subset.rows)).float() for d_padded in grads
            )
            return d_query, d_key, d_value

        return output.detach(), backward

    def _mask(self, window: int | None, group_size: int) -> Tensor:
        if window not in self._masks:
            positions = torch.arange(self._packing.shape[1], device=self._packing.device)
            self._masks[window] = attention_mask(positions.repeat(group_size), len(positions), window)
        return self._masks[window]


@without_cudnn_attention()
def _causal_attention(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
    """Return attention that autograd can go back through.

    All tensors are [row, head, position, size], and the queries are at the keys' last positions.
    """
    length = query.shape[2]
    past = key.shape[2] - length
    window = spec.window or past + length
    group_size = query.shape[1] // key.shape[1]
    if group_size > 1 and not query.is_cpu:  # in fp32, no fused kernel of a GPU takes grouped queries
        key = key.repeat_interleave(group_size, dim=1)
        value = value.repeat_interleave(group_size, dim=1)
    is_plain = not past and window >= length and not spec.softcap
    if is_plain and not query.is_mps:  # MPS has no fused backward pass
        is_grouped = key.shape != query.shape
        return scaled_dot_product_attention(query, key, value, is_causal=True, scale=spec.scale, enable_gqa=is_grouped)

    stretches = []
    for start in range(0, length, STRETCH):
        asking = slice(start, start + STRETCH)
        visible = slice(max(0, past + start + 1 - window), past + start + STRETCH)
        arguments = (query[:, :, asking], key[:, :, visible], value[:, :, visible], spec)
        stretches.append(checkpoint(_stretch_attention, *arguments, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(stretches, dim=2)


@without_cudnn_attention()
def _stretch_attention(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
    """Return attention for queries at the keys' last positions.

    It runs under a checkpoint, so the backward pass computes it again, and no scores or mask are held until then.
    """
    query_shape = query.shape
    _, query_heads, query_count, head_size = query_shape
    rows, key_heads, key_count, _ = key.shape
    # The queries of a group are stacked, so that one product serves its key and value.
    positions = torch.arange(key_count - query_count, key_count, device=query.device).repeat(query_heads // key_heads)
    query = query.reshape(rows, key_heads, -1, head_size)
    mask = attention_mask(positions, key_count, spec.window)
    if not spec.softcap:
        return scaled_dot_product_attention(query, key, value, ~mask, scale=spec.scale).reshape(query_shape)
    scores = (query @ key.mT).mul_(spec.scale / spec.softcap).tanh_() * spec.softcap
    weights = scores.masked_fill_(mask, -torch.inf).softmax(dim=-1, dtype=torch.float32)
    return (weights.to(value.dtype) @ value).view(query_shape)
