"""The backward product in int8, which many CPUs multiply several times as fast. Losses never pass through it."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from steering.passes.linear import FrozenLinear, MakeLinear

PIECE = 1 << 19  # the values that are rounded at a time, so that they stay in the cache


class Int8Backward(FrozenLinear):
    """The weight is quantised anew for each product, so it is still held once. `forward` makes the other direction."""

    def __init__(self, weight: Tensor, bias: Tensor | None, forward: MakeLinear = FrozenLinear) -> None:
        super().__init__(weight, bias)
        self._forward = forward(weight, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self._forward.forward(x)

    def backward(self, grad: Tensor) -> Tensor:
        rounded, steps = torch.empty_like(grad, dtype=torch.int8), grad.new_empty(len(grad), 1, dtype=torch.float32)
        for piece, target, step in _pieces(grad, rounded, steps):
            scaled = piece.to(torch.float32, copy=True).mul_(self._weight_steps)
            target.copy_(scaled.div_(step.copy_(_peaks(scaled) / 127).clamp(min=1e-30)).round_())
        weight = torch.empty_like(self._weight, dtype=torch.int8)
        for piece, target, gain in _pieces(self._weight, weight, self._gains):
            target.copy_((piece * gain).round_())
        result = grad.new_empty(len(grad), weight.shape[1])
        for piece, target, step in _pieces(torch._int_mm(rounded, weight), result, steps):
            target.copy_(piece.float().mul_(step))
        return result

    @cached_property
    def _gains(self) -> Tensor:
        """For each row. 126 leaves room for rounding in half precision, and the cap keeps fp16 finite."""
        return (126 / _peaks(self._weight).float()).clamp(max=2**15).to(self._weight.dtype)

    @cached_property
    def _weight_steps(self) -> Tensor:
        """What one unit of each quantised row stands for. It goes into the gradient, before that is quantised."""
        return 1 / self._gains.float().T


def _peaks(matrix: Tensor) -> Tensor:
    return torch.maximum(matrix.amax(dim=1, keepdim=True), -matrix.amin(dim=1, keepdim=True))


def _pieces(*matrices: Tensor) -> Iterator[tuple[Tensor, ...]]:
    stride = max(1, PIECE // matrices[0].shape[1])
    return zip(*(matrix.split(stride) for matrix in matrices), strict=True)
