"""Causal attention within each packed row, with rotary positions and grouped queries, and its gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from steering.passes.packing import Packing


class Attended(NamedTuple):
    """What the backward pass needs. A group's queries are stacked, so that one product serves its key and value."""

    query: Tensor  # [row, group, query * position, head size]
    key: Tensor  # [row, group, position, head size]
    value: Tensor
    weights: Tensor  # [row, group, query * position, position]


def attend(qkv: Tensor, rope: Tensor, packing: Packing) -> tuple[Tensor, Attended]:
    """`qkv` is [token, group, queries + key + value, head size], and is overwritten. Returns [token, heads * size]."""
    _rotate(qkv, rope[packing.position])
    heads = packing.pad(qkv).permute(0, 2, 3, 1, 4)  # [row, group, head, position, head size]
    query, key, value = heads[:, :, :-2].flatten(2, 3), heads[:, :, -2].contiguous(), heads[:, :, -1].contiguous()
    positions = packing.shape[1]
    future = torch.full((positions, positions), -torch.inf).triu(1).repeat(qkv.shape[2] - 2, 1)
    weights = (query @ key.mT).add_(future).softmax(dim=-1)
    mixed = (weights @ value).unflatten(2, (-1, positions)).permute(0, 3, 1, 2, 4)
    return packing.pack(mixed).flatten(1), Attended(query, key, value, weights)


def attend_backward(grad: Tensor, saved: Attended, rope: Tensor, packing: Packing) -> Tensor:
    """From the gradient at the result to that at `qkv`, flattened."""
    query, key, value, weights = saved
    groups, positions, size = key.shape[1:]
    padded = packing.pad_with_zeros(grad.unflatten(1, (groups, -1, size)))
    d_mixed = padded.permute(0, 2, 3, 1, 4).flatten(2, 3)
    d_scores = (d_mixed @ value.mT).mul_(weights)
    d_scores.addcmul_(weights, d_scores.sum(dim=-1, keepdim=True), value=-1)
    d_heads = torch.cat([d_scores @ key, d_scores.mT @ query, weights.mT @ d_mixed], dim=2)
    d_qkv = d_heads.unflatten(2, (-1, positions))[packing.row, :, :, packing.position]
    _rotate(d_qkv, rope[packing.position].conj_physical())
    return d_qkv.flatten(1)


def _rotate(qkv: Tensor, rope: Tensor) -> None:
    """The weights put each rotary pair side by side, so turning queries and keys is one complex product."""
    torch.view_as_complex(qkv.unflatten(-1, (-1, 2)))[:, :, :-1].mul_(rope[:, None, None])
