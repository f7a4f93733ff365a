"""The backward product in int8, which many CPUs multiply several times as fast. Losses never pass through it."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from steering.passes.linear import FrozenLinear, MakeLinear

PIECE = 1 << 19  # the values that are rounded at a time, so that they stay in the cache


class Int8Backward(FrozenLinear):
    """A linear layer whose backward product is in int8. Its forward product is the one that `forward` makes.

    The weight is quantised anew for each product, so that only one copy of it stays in memory.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, forward: MakeLinear = FrozenLinear) -> None:
        super().__init__(weight, bias)
        self._forward = forward(weight, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self._forward.forward(x)

    def backward(self, grad: Tensor) -> Tensor:
        int8_grad = torch.empty_like(grad, dtype=torch.int8)
        grad_steps = grad.new_empty(len(grad), 1, dtype=torch.float32)  # what one unit of each row stands for
        for piece, out, step in _pieces(grad, int8_grad, grad_steps):
            scaled = piece.to(torch.float32, copy=True).mul_(self._weight_steps)
            step.copy_(_peaks(scaled) / 127)
            out.copy_(scaled.div_(step.clamp(min=1e-30)).round_())

        int8_weight = torch.empty_like(self._weight, dtype=torch.int8)
        for piece, out, gain in _pieces(self._weight, int8_weight, self._gains):
            out.copy_((piece * gain).round_())

        result = grad.new_empty(len(grad), int8_weight.shape[1])
        for piece, out, step in _pieces(torch._int_mm(int8_grad, int8_weight), result, grad_steps):
            out.copy_(piece.float().mul_(step))
        return result

    @cached_property
    def _gains(self) -> Tensor:
        """The factor that scales each row of the weight to the range of int8.

        126 leaves room for rounding in half precision, and the cap keeps fp16 finite.
        """
        return (126 / _peaks(self._weight).float()).clamp(max=2**15).to(self._weight.dtype)

    @cached_property
    def _weight_steps(self) -> Tensor:
        """The value of one unit in each quantised row. The gradient is multiplied by it before being quantised."""
        return 1 / self._gains.float().T


def _peaks(matrix: Tensor) -> Tensor:
    """Return each row's largest absolute value."""
    return torch.maximum(matrix.amax(dim=1, keepdim=True), -matrix.amin(dim=1, keepdim=True))


def _pieces(*matrices: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split the matrices into the same chunks of rows, and yield their chunks side by side."""
    chunk_rows = max(1, PIECE // matrices[0].shape[1])
    return zip(*(matrix.split(chunk_rows) for matrix in matrices), strict=True)
