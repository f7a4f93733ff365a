"""One decoder block on packed tokens. Each part returns its result and a function for its backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from steering.passes.linear import FrozenLinear, MakeLinear
from steering.passes.packed.attention import Attend, AttentionSpec, Rope
from steering.passes.packed.families import ACTIVATIONS, FAMILIES, Family, activation_name
from steering.passes.packing import Subset

# Takes the gradient at a part's result, and returns that at its input, for the tokens of a subset of the rows.
Backward = Callable[[Tensor, Subset], Tensor]

Part = Callable[[Tensor], tuple[Tensor, Backward]]


class RMSNorm:
    """RMS normalisation in fp32. A weight that is narrower than the input normalises each head by itself."""

    def __init__(self, module: Any, epsilon: float, offset: float) -> None:
        self._weight = module.weight.float() + offset
        self._epsilon = epsilon

    def __call__(self, x: Tensor) -> tuple[Tensor, Backward]:
        """`x` is [token, feature], and must stay as it is until the backward pass."""
        size = len(self._weight)
        groups = x.unflatten(1, (-1, size))
        normed = groups.to(torch.float32, copy=True)
        mean_square = torch.linalg.vector_norm(normed, dim=2, keepdim=True).square_().div_(size)
        inverse_rms = mean_square.add_(self._epsilon).rsqrt_()

        def backward(grad: Tensor, subset: Subset) -> Tensor:
            subset_inverse_rms = inverse_rms.index_select(0, subset.tokens)
            normed = groups.index_select(0, subset.tokens).float().mul_(subset_inverse_rms)
            grad = grad.unflatten(1, (-1, size)) * self._weight
            # The input's length does not matter to the result, so the gradient loses its part along the input.
            along_input = (grad * normed).mean(dim=2, keepdim=True)
            grad.addcmul_(normed, along_input, value=-1).mul_(subset_inverse_rms)
            return grad.flatten(1).to(x.dtype)

        normed.mul_(inverse_rms).mul_(self._weight)
        return normed.flatten(1).to(x.dtype), backward


class Block:
    def __init__(self, block: Any, layer: int, config: Any, linear: MakeLinear) -> None:
        family = FAMILIES[config.model_type]
        attention = block.self_attn
        mlp = block.mlp

        def norm(owner: Any, name: str | None) -> Part:
            module = getattr(owner, name, None) if name else None
            if not module:
                return _identity
            return RMSNorm(module, config.rms_norm_eps, family.norm_offset)

        self._head_size = attention.head_dim
        query_width = config.num_attention_heads * self._head_size
        key_width = config.num_key_value_heads * self._head_size
        qkv_widths = {"q": query_width, "k": key_width, "v": key_width}
        mlp_widths = {"gate": config.intermediate_size, "up": config.intermediate_size}
        self._query, self._key, self._value = _projections(attention, qkv_widths, linear)
        self._gate, self._up = _projections(mlp, mlp_widths, linear)
        self._out = linear(attention.o_proj.weight, attention.o_proj.bias)
        self._down = linear(mlp.down_proj.weight, mlp.down_proj.bias)
        self._activation, self._activation_backward = ACTIVATIONS[activation_name(config)]

        self._attention_norms = [norm(block, name) for name in family.attention_norms]
        self._mlp_norms = [norm(block, name) for name in family.mlp_norms]
        self._query_norm = norm(attention, "q_norm")
        self._key_norm = norm(attention, "k_norm")

        self._uses_rope = getattr(attention, "use_rope", True)  # SmolLM3 leaves it out of some layers
        self.rope_kind = config.layer_types[layer] if family.rope_by_layer_type else None
        is_capped = family.caps_attention and config._attn_implementation != "sdpa"  # SDPA drops the cap
        softcap = config.attn_logit_softcapping if is_capped else None
        self._spec = AttentionSpec(layer, attention.scaling, _sliding_window(family, config, layer), softcap)

    def __call__(self, x: Tensor, rope: Rope, attend: Attend) -> tuple[Tensor, Backward]:
        """`x` is [token, hidden]."""
        attention = partial(self._attention, rope=rope if self._uses_rope else None, attend=attend)
        x, attention_backward = _residual(x, self._attention_norms, attention)
        x, mlp_backward = _residual(x, self._mlp_norms, self._mlp)

        def backward(grad: Tensor, subset: Subset) -> Tensor:
            return attention_backward(mlp_backward(grad, subset), subset)

        return x, backward

    def _attention(self, x: Tensor, rope: Rope | None, attend: Attend) -> tuple[Tensor, Backward]:
        q = self._query.forward(x)
        k = self._key.forward(x)
        v = self._value.forward(x)
        q, query_norm_backward = self._query_norm(q)
        k, key_norm_backward = self._key_norm(k)
        q, k, v = map(self._by_head, (q, k, v))
        if rope:
            q = rope.rotate(q.float())
            k = rope.rotate(k.float())
        attended, attend_backward = attend((q, k, v), self._spec)
        dtype = x.dtype  # `backward` must not name `x`, or it would keep `x` in memory

        def backward(grad: Tensor, subset: Subset) -> Tensor:
            assert attend_backward
            d_q, d_k, d_v = attend_backward(self._by_head(self._out.backward(grad)), subset)
            if rope:
                d_q, d_k = map(rope.inverse(subset.tokens).rotate, (d_q, d_k))
            d_q = query_norm_backward(d_q.flatten(1), subset)
            d_k = key_norm_backward(d_k.flatten(1), subset)
            d_v = d_v.flatten(1)
            d_q = self._query.backward(d_q.to(dtype))
            d_k = self._key.backward(d_k.to(dtype))
            d_v = self._value.backward(d_v.to(dtype))
            return d_q.add_(d_k).add_(d_v)

        return self._out.forward(attended.flatten(1).to(dtype)), backward

    def _mlp(self, x: Tensor) -> tuple[Tensor, Backward]:
        """Compute down(activation(gate(x)) * up(x))."""
        gate = self._gate.forward(x)
        up = self._up.forward(x)

        def backward(grad: Tensor, subset: Subset) -> Tensor:
            d_inner = self._down.backward(grad)
            subset_gate = gate.index_select(0, subset.tokens)
            d_gate = self._activation_backward(up.index_select(0, subset.tokens).mul_(d_inner), subset_gate)
            d_x = self._gate.backward(d_gate)
            d_up = d_inner.mul_(self._activation(subset_gate))
            return d_x.add_(self._up.backward(d_up))

        return self._down.forward(self._activation(gate).mul_(up)), backward

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self._head_size))


def _projections(owner: Any, widths: dict[str, int], linear: MakeLinear) -> list[FrozenLinear]:
    """Return the product of `owner.NAME_proj` for each name in `widths`.

    Phi-3 holds them as one matrix, such as `qkv_proj` or `gate_up_proj`. Its rows are split with no copy.
    """
    names = list(widths)
    for fused_name in ("".join(names), "_".join(names)):
        if hasattr(owner, f"{fused_name}_proj"):
            fused_weight = getattr(owner, f"{fused_name}_proj").weight
            return [linear(weight, None) for weight in fused_weight.split(list(widths.values()))]
    modules = [getattr(owner, f"{name}_proj") for name in names]
    return [linear(module.weight, module.bias) for module in modules]


def _sliding_window(family: Family, config: Any, layer: int) -> int | None:
    if family.sliding_window == "every layer":
        return config.sliding_window
    if family.sliding_window == "by layer type" and config.layer_types[layer] == "sliding_attention":
        return config.sliding_window
    return None


def _residual(x: Tensor, norms: list[Part], body: Part) -> tuple[Tensor, Backward]:
    """Compute x + norm_after(body(norm_before(x)))."""
    norm_before, norm_after = norms
    branch = x
    backwards = []
    for part in (norm_before, body, norm_after):
        branch, part_backward = part(branch)
        backwards.append(part_backward)

    def backward(grad: Tensor, subset: Subset) -> Tensor:
        d_branch = grad
        for part_backward in reversed(backwards):
            d_branch = part_backward(d_branch, subset)
        return d_branch.add_(grad)

    return branch.add_(x), backward


def _identity(x: Tensor) -> tuple[Tensor, Backward]:
    return x, lambda grad, _: grad
