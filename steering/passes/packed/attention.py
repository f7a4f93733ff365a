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
    """Both are fp32 [token, 1, rotated features / 2]. Feature i turns with i + that half, and any others stay."""

    cos: Tensor
    sin: Tensor

    def rotate(self, x: Tensor) -> Tensor:
        """Overwrites `x`, fp32 [token, head, size]."""
        half = self.cos.shape[-1]
        first, second = x[..., :half], x[..., half : 2 * half]
        carried = first * self.sin
        first.mul_(self.cos).addcmul_(second, self.sin, value=-1)
        torch.addcmul(carried, second, self.cos, out=second)
        return x

    def inverse(self, tokens: Tensor) -> "Rope":
        return Rope(self.cos.index_select(0, tokens), self.sin.index_select(0, tokens).neg_())


def is_hidden(query_positions: Tensor, key_count: int, window: int | None) -> Tensor:
    """[query, key]"""
    distance = query_positions[:, None] - torch.arange(key_count, device=query_positions.device)
    return (distance < 0) | (distance >= (window or key_count))


def attention_weights(query: Tensor, key: Tensor, mask: Tensor, spec: AttentionSpec) -> tuple[Tensor, Tensor | None]:
    """The softmax of the scores, and the slope of the soft cap if there is one."""
    scores, cap_slope = (query @ key.mT).mul_(spec.scale), None
    if spec.softcap:
        cap_slope = 1 - scores.div_(spec.softcap).tanh_().square()
        scores.mul_(spec.softcap)
    # On rows this short, a CPU's `softmax` takes five times as long.
    odds = scores.masked_fill_(mask, -torch.inf).sub_(scores.amax(dim=-1, keepdim=True)).exp_()
    return odds.div_(odds.sum(dim=-1, keepdim=True)), cap_slope


class PackedAttention:
    """`keep` is given each layer's keys and values, [row, head, position, size], to fill a KV cache."""

    def __init__(
        self,
        packing: Packing,
        keep: Callable[[int, Tensor, Tensor], None] | None = None,
        *,
        needs_backward: bool = True,
    ) -> None:
        self._packing, self._keep, self._needs_backward = packing, keep, needs_backward
        self._masks: dict[int | None, Tensor] = {}

    def __call__(self, heads: Heads, spec: AttentionSpec) -> tuple[Tensor, AttentionBackward | None]:
        """Returns [token, head, size]."""
        packing, length = self._packing, self._packing.shape[1]
        is_fp32 = length <= SHORT or (length <= FP32_UP_TO and heads[2].is_cpu)
        query, key, value = (packing.pad_heads(part).to(torch.float32 if is_fp32 else heads[2].dtype) for part in heads)
        if packing.is_shared:  # 0 * NaN is NaN, so an overflow late in one row would reach the prefix that others share
            value.nan_to_num_()
        if self._keep:
            self._keep(spec.layer, key, value)
        if length <= SHORT and (self._needs_backward or spec.softcap):
            mixed, backward = self._written_out(query, key, value, spec)
            return packing.pack_heads(mixed), backward
        # A fused kernel would spread a key's overflow to earlier positions, or hide it. It must reach the later ones.
        overflow = (0 * key.sum(dim=(1, 3), keepdim=True, dtype=torch.float32)).cumsum(dim=2).to(key.dtype)
        mixed, backward = self._fused(query, key.nan_to_num_(), value, spec)
        return packing.pack_heads(mixed + overflow), backward

    def _written_out(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> tuple[Tensor, AttentionBackward]:
        # The queries of a group are stacked, so that one product serves its key and value.
        shape, query = query.shape, query.view(*key.shape[:2], -1, key.shape[3])
        mask = self._mask(spec.window, shape[1] // key.shape[1])
        weights, cap_slope = attention_weights(query, key, mask, spec)

        def backward(grad: Tensor, going: Subset) -> Heads:
            q, k, v, w = (saved.index_select(0, going.rows) for saved in (query, key, value, weights))
            d_mixed = going.packing.pad_heads_with_zeros(grad.float()).view_as(q)
            d_scores = (d_mixed @ v.mT).mul_(w)
            d_scores.addcmul_(w, d_scores.sum(dim=-1, keepdim=True), value=-1).mul_(spec.scale)
            if cap_slope is not None:
                d_scores.mul_(cap_slope.index_select(0, going.rows))
            pack = going.packing.sum_heads
            return pack((d_scores @ k).view(-1, *shape[1:])), pack(d_scores.mT @ q), pack(w.mT @ d_mixed)

        return (weights @ value).view(shape), backward

    def _fused(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> tuple[Tensor, AttentionBackward]:
        leaves = [part.requires_grad_(self._needs_backward) for part in (query, key, value)]
        with torch.set_grad_enabled(self._needs_backward):
            mixed = _causal(query, key, value, spec)

        def backward(grad: Tensor, going: Subset) -> Heads:
            d_mixed = going.packing.pad_heads_with_zeros(grad.to(mixed.dtype))
            grads = torch.autograd.grad(mixed, leaves, torch.zeros_like(mixed).index_copy_(0, going.rows, d_mixed))
            d_q, d_k, d_v = (going.packing.sum_heads(own.index_select(0, going.rows)).float() for own in grads)
            return d_q, d_k, d_v

        return mixed.detach(), backward

    def _mask(self, window: int | None, stacked: int) -> Tensor:
        if window not in self._masks:
            positions = torch.arange(self._packing.shape[1], device=self._packing.device)
            self._masks[window] = is_hidden(positions.repeat(stacked), len(positions), window)
        return self._masks[window]


@without_cudnn_attention()
def _causal(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
    """Attention for autograd, on [row, head, position, size]."""
    length, window, group = query.shape[2], spec.window or query.shape[2], query.shape[1] // key.shape[1]
    if group > 1 and not query.is_cpu:  # in fp32, no fused kernel of a GPU takes grouped queries
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    if window >= length and not spec.softcap and not query.is_mps:  # MPS has no fused backward pass
        is_grouped = key.shape != query.shape
        return scaled_dot_product_attention(query, key, value, is_causal=True, scale=spec.scale, enable_gqa=is_grouped)
    stretches = []
    for start in range(0, length, STRETCH):
        own, seen = slice(start, start + STRETCH), slice(max(0, start + 1 - window), start + STRETCH)
        parts = (query[:, :, own], key[:, :, seen], value[:, :, seen], spec)
        stretches.append(checkpoint(_last_queries, *parts, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(stretches, dim=2)


@without_cudnn_attention()
def _last_queries(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
    """For queries at the keys' last positions. The backward pass computes it again, and so holds no scores or mask."""
    shape, keys = query.shape, key.shape[2]
    positions = torch.arange(keys - shape[2], keys, device=query.device).repeat(shape[1] // key.shape[1])
    query, mask = query.reshape(*key.shape[:2], -1, shape[3]), is_hidden(positions, keys, spec.window)
    if not spec.softcap:
        return scaled_dot_product_attention(query, key, value, ~mask, scale=spec.scale).reshape(shape)
    scores = (query @ key.mT).mul_(spec.scale / spec.softcap).tanh_() * spec.softcap
    weights = scores.masked_fill_(mask, -torch.inf).softmax(dim=-1, dtype=torch.float32)
    return (weights.to(value.dtype) @ value).view(shape)
