"""One decoder block on packed tokens. Each part returns its result and a function for its backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from steering.passes.linear import FrozenLinear, MakeLinear
from steering.passes.packed.attention import Attend, AttentionSpec, Rope
from steering.passes.packed.families import ACTIVATIONS, FAMILIES, activation_name
from steering.passes.packing import Subset

# From the gradient at a result to that at its input, for the tokens of some rows.
Backward = Callable[[Tensor, Subset], Tensor]

Part = Callable[[Tensor], tuple[Tensor, Backward]]


class RMSNorm:
    """Computed in fp32. A weight that is narrower than the input normalises each head by itself."""

    def __init__(self, module: Any, epsilon: float, offset: float) -> None:
        self._weight, self._epsilon = module.weight.float() + offset, epsilon

    def __call__(self, x: Tensor) -> tuple[Tensor, Backward]:
        """`x` is [token, feature], and must stay as it is until the backward pass."""
        size = len(self._weight)
        groups = x.unflatten(1, (-1, size))
        normed = groups.to(torch.float32, copy=True)
        scale = torch.linalg.vector_norm(normed, dim=2, keepdim=True).square_().div_(size).add_(self._epsilon).rsqrt_()

        def backward(grad: Tensor, going: Subset) -> Tensor:
            own_scale = scale.index_select(0, going.tokens)
            normed = groups.index_select(0, going.tokens).float().mul_(own_scale)
            grad = grad.unflatten(1, (-1, size)) * self._weight
            along = (grad * normed).mean(dim=2, keepdim=True)
            return grad.addcmul_(normed, along, value=-1).mul_(own_scale).flatten(1).to(x.dtype)

        return normed.mul_(scale).mul_(self._weight).flatten(1).to(x.dtype), backward


class Block:
    def __init__(self, block: Any, layer: int, config: Any, linear: MakeLinear) -> None:
        family, attention, mlp = FAMILIES[config.model_type], block.self_attn, block.mlp

        def norm(owner: Any, name: str | None) -> Part:
            module = getattr(owner, name or "", None)
            return RMSNorm(module, config.rms_norm_eps, family.norm_offset) if module else _identity

        def projections(owner: Any, names: list[str], widths: list[int]) -> list[FrozenLinear]:
            """Phi-3 holds some as one matrix, such as `qkv_proj`. Its rows are split with no copy."""
            for fused in ("".join(names), "_".join(names)):
                if len(names) > 1 and hasattr(owner, f"{fused}_proj"):
                    return [linear(part, None) for part in getattr(owner, f"{fused}_proj").weight.split(widths)]
            return [linear(own.weight, own.bias) for own in (getattr(owner, f"{name}_proj") for name in names)]

        self._head_size = attention.head_dim
        heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self._qkv = projections(attention, ["q", "k", "v"], [count * self._head_size for count in heads])
        self._gate, self._up = projections(mlp, ["gate", "up"], [config.intermediate_size] * 2)
        self._out, self._down = (linear(own.weight, own.bias) for own in (attention.o_proj, mlp.down_proj))
        self._activation, self._activation_backward = ACTIVATIONS[activation_name(config)]
        self._attention_norms = [norm(block, name) for name in family.attention_norms]
        self._mlp_norms = [norm(block, name) for name in family.mlp_norms]
        self._qk_norms = [norm(attention, name) for name in ("q_norm", "k_norm")]

        self._uses_rope = getattr(attention, "use_rope", True)  # SmolLM3 leaves it out of some layers
        self.rope_kind = config.layer_types[layer] if family.rope_by_layer_type else None
        slides = family.sliding_window == "every layer" or (
            family.sliding_window == "by layer type" and config.layer_types[layer] == "sliding_attention"
        )
        is_capped = family.caps_attention and config._attn_implementation != "sdpa"  # SDPA drops the cap
        window, softcap = (
            config.sliding_window if slides else None,
            config.attn_logit_softcapping if is_capped else None,
        )
        self._spec = AttentionSpec(layer, attention.scaling, window, softcap)

    def __call__(self, x: Tensor, rope: Rope, attend: Attend) -> tuple[Tensor, Backward]:
        """`x` is [token, hidden]."""
        attention = partial(self._attention, rope=rope if self._uses_rope else None, attend=attend)
        x, attention_backward = _residual(x, self._attention_norms, attention)
        x, mlp_backward = _residual(x, self._mlp_norms, self._mlp)
        return x, lambda grad, going: attention_backward(mlp_backward(grad, going), going)

    def _attention(self, x: Tensor, rope: Rope | None, attend: Attend) -> tuple[Tensor, Backward]:
        q, k, v = (projection.forward(x) for projection in self._qkv)
        (q, q_backward), (k, k_backward) = self._qk_norms[0](q), self._qk_norms[1](k)
        q, k, v = map(self._by_head, (q, k, v))
        if rope:
            q, k = rope.rotate(q.float()), rope.rotate(k.float())
        mixed, attend_backward = attend((q, k, v), self._spec)
        dtype = x.dtype

        def backward(grad: Tensor, going: Subset) -> Tensor:
            assert attend_backward
            d_q, d_k, d_v = attend_backward(self._by_head(self._out.backward(grad)), going)
            if rope:
                d_q, d_k = map(rope.inverse(going.tokens).rotate, (d_q, d_k))
            d_q, d_k, d_v = q_backward(d_q.flatten(1), going), k_backward(d_k.flatten(1), going), d_v.flatten(1)
            d_q, d_k, d_v = (own.backward(d.to(dtype)) for own, d in zip(self._qkv, (d_q, d_k, d_v), strict=True))
            return d_q.add_(d_k).add_(d_v)

        return self._out.forward(mixed.flatten(1).to(dtype)), backward

    def _mlp(self, x: Tensor) -> tuple[Tensor, Backward]:
        gate, up = self._gate.forward(x), self._up.forward(x)

        def backward(grad: Tensor, going: Subset) -> Tensor:
            d_inner, own_gate = self._down.backward(grad), gate.index_select(0, going.tokens)
            d_gate = self._activation_backward(up.index_select(0, going.tokens).mul_(d_inner), own_gate)
            return self._gate.backward(d_gate).add_(self._up.backward(d_inner.mul_(self._activation(own_gate))))

        return self._down.forward(self._activation(gate).mul_(up)), backward

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self._head_size))


def _residual(x: Tensor, norms: list[Part], body: Part) -> tuple[Tensor, Backward]:
    """x + after(body(before(x)))"""
    branch, backwards = x, []
    for part in (norms[0], body, norms[1]):
        branch, part_backward = part(branch)
        backwards.append(part_backward)

    def backward(grad: Tensor, going: Subset) -> Tensor:
        d_branch = grad
        for part_backward in reversed(backwards):
            d_branch = part_backward(d_branch, going)
        return d_branch.add_(grad)

    return branch.add_(x), backward


def _identity(x: Tensor) -> tuple[Tensor, Backward]:
    return x, lambda grad, _: grad
