"""One Llama block on packed tokens, forward and backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from steering.passes.packed.attention import Attended, attend, attend_backward
from steering.passes.packed.linear import FrozenLinear
from steering.passes.packed.norm import normalise, normalise_backward
from steering.passes.packing import Packing


class Saved(NamedTuple):
    """What the backward pass needs. All but the first are [token, ...]."""

    attended: Attended
    attention_input: Tensor
    attention_scale: Tensor
    mlp_input: Tensor
    mlp_scale: Tensor
    gate: Tensor
    up: Tensor


class Block:
    def __init__(self, block: Any, config: Any, rope: Tensor) -> None:
        attention, mlp = block.self_attn, block.mlp
        self._rope, self._epsilon = rope, config.rms_norm_eps
        self._heads = (config.num_key_value_heads, -1, attention.head_dim)

        def joined(name: str) -> Tensor:
            """Queries, key and value, group by group. Attention's scale goes into the queries."""
            q, k, v = (getattr(p, name) for p in (attention.q_proj, attention.k_proj, attention.v_proj))
            q, k = (self._in_pairs(part) for part in (q * attention.scaling, k))
            return torch.cat([q, k, v.unflatten(0, self._heads)], dim=1).flatten(0, 2)

        has_bias = attention.q_proj.bias is not None
        before_mlp = block.post_attention_layernorm.weight
        self._qkv = FrozenLinear(
            lambda: joined("weight") * block.input_layernorm.weight, joined("bias") if has_bias else None
        )
        self._out = FrozenLinear(lambda: attention.o_proj.weight, attention.o_proj.bias)
        self._gate = FrozenLinear(lambda: mlp.gate_proj.weight * before_mlp, mlp.gate_proj.bias)
        self._up = FrozenLinear(lambda: mlp.up_proj.weight * before_mlp, mlp.up_proj.bias)
        self._down = FrozenLinear(lambda: mlp.down_proj.weight, mlp.down_proj.bias)

    def forward(self, x: Tensor, packing: Packing) -> tuple[Tensor, Saved]:
        attention_input, attention_scale = normalise(x, self._epsilon)
        mixed, attended = attend(self._qkv.forward(attention_input).unflatten(1, self._heads), self._rope, packing)
        x = self._out.forward(mixed).add_(x)

        mlp_input, mlp_scale = normalise(x, self._epsilon)
        gate, up = self._gate.forward(mlp_input), self._up.forward(mlp_input)
        x = self._down.forward(silu(gate).mul_(up)).add_(x)
        return x, Saved(attended, attention_input, attention_scale, mlp_input, mlp_scale, gate, up)

    def backward(self, grad: Tensor, saved: Saved, packing: Packing) -> Tensor:
        """From the gradient at the block's output to that at its input. Overwrites `saved`."""
        d_inner = self._down.backward(grad)
        d_gate = torch.ops.aten.silu_backward(saved.up.mul_(d_inner), saved.gate)
        d_up = d_inner.mul_(silu(saved.gate, inplace=True))
        d_input = self._gate.backward(d_gate).add_(self._up.backward(d_up))
        grad = normalise_backward(d_input, saved.mlp_input, saved.mlp_scale).add_(grad)

        d_qkv = attend_backward(self._out.backward(grad), saved.attended, self._rope, packing)
        return normalise_backward(self._qkv.backward(d_qkv), saved.attention_input, saved.attention_scale).add_(grad)

    def _in_pairs(self, weight: Tensor) -> Tensor:
        """By head, with features i and i + size / 2, which turn together, side by side."""
        return weight.unflatten(0, self._heads).unflatten(2, (2, -1)).transpose(2, 3).flatten(2, 3)


def only(saved: Saved, rows: Tensor, tokens: Tensor) -> Saved:
    attended, *others = saved
    return Saved(Attended(*(t.index_select(0, rows) for t in attended)), *(t.index_select(0, tokens) for t in others))
