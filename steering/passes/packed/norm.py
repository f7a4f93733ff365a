"""RMS normalisation and its gradient, both worked out in fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from steering.passes.packing import Subset

# From the gradient at a result to that at its input, for the tokens of some rows.
Backward = Callable[[Tensor, Subset], Tensor]


class RMSNorm:
    """A weight narrower than the input norms each head apart."""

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
