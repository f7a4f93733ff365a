"""A product with a frozen matrix, and its gradient."""

import platform
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

Product = Callable[[Tensor], Tensor]

# torch's own fp32 product is MKL's, which on AMD processors is about a quarter slower than oneDNN's.
HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


def prepack(weight: Tensor, bias: Tensor | None = None) -> Product:
    """`x @ weight.T + bias`, with the weight copied once into the order that the product reads it in."""
    if not HAS_ONEDNN:
        return lambda x: torch.nn.functional.linear(x, weight, bias)
    blocked = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 512)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, blocked, bias, "none", [], "")


class FrozenLinear:
    """A linear layer. Each direction is laid out on first use, so blocks below the steered ones pay for only one."""

    def __init__(self, weight: Callable[[], Tensor], bias: Tensor | None = None) -> None:
        self._weight, self._bias = weight, bias

    @cached_property
    def forward(self) -> Product:
        return prepack(self._weight(), self._bias)

    @cached_property
    def backward(self) -> Product:
        return prepack(self._weight().T)
