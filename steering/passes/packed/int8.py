"""Products in int8, which many CPUs multiply several times as fast. Only approximate work may use them."""

import math
from collections.abc import Callable, Iterator
from functools import cache, cached_property

import torch
from torch import Tensor

from steering.passes.packed.linear import FrozenLinear, MakeLinear

PIECE = 1 << 19  # the values that are rounded at a time, so that they stay in the cache
ROTATED = 64  # the channels that are mixed with each other
LARGEST_IN_7_BITS = 64  # two such weights times 255 still fit in 16 bits


class Int8Forward(FrozenLinear):
    """It keeps a quantised copy of the weight, since decoding has too few rows to pay for quantising it anew.

    A few channels of a model's activations dwarf the rest, which would round to nothing. So both sides are first
    rotated by a Hadamard matrix, which spreads those channels and leaves the product as it is (Ashkboos et al. 2024).
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self._rounded, self._steps = _rotated_and_rounded(weight)

    def forward(self, x: Tensor) -> Tensor:
        rounded, steps = _rotated_and_rounded(x)
        result = x.new_empty(len(x), len(self._weight))
        for piece, target, step in _pieces(torch._int_mm(rounded, self._rounded.T), result, steps):
            target.copy_(piece.float().mul_(step).mul_(self._steps.T))
        return result if self._bias is None else result.add_(self._bias)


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


class Int7Linear(FrozenLinear):
    """For an x86 CPU without int8 instructions, through oneDNN. It copies the weight for each direction in use.

    Such a CPU adds pairs of products in 16 bits. So that they cannot overflow, the weights get 7 bits.
    """

    def forward(self, x: Tensor) -> Tensor:
        result = self._forward(x)
        return result if self._bias is None else result.add_(self._bias)

    def backward(self, grad: Tensor) -> Tensor:
        return self._backward(grad)

    @cached_property
    def _forward(self) -> Callable[[Tensor], Tensor]:
        return _int7_product(self._weight)

    @cached_property
    def _backward(self) -> Callable[[Tensor], Tensor]:
        return _int7_product(self._weight.T)


def _int7_product(weight: Tensor) -> Callable[[Tensor], Tensor]:
    rounded, steps = _rotated_and_rounded(weight, LARGEST_IN_7_BITS)
    quantised = torch.ops.onednn.qlinear_prepack(rounded, None), steps[:, 0], torch.zeros(len(weight), dtype=torch.long)

    def product(x: Tensor) -> Tensor:
        rounded, steps = _rotated_and_rounded(x)
        unsigned = rounded.view(torch.uint8).add_(128)
        sums = torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, *quantised, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return sums.mul_(steps).to(x.dtype)

    return product


def _rotated_and_rounded(matrix: Tensor, largest: int = 127) -> tuple[Tensor, Tensor]:
    """In int8, and what one unit of each row stands for."""
    rotation = _hadamard(math.gcd(matrix.shape[1], ROTATED))
    rounded = matrix.new_empty(matrix.shape, dtype=torch.int8)
    steps = matrix.new_empty(len(matrix), 1, dtype=torch.float32)
    for piece, target, step in _pieces(matrix, rounded, steps):
        rotated = (piece.float().reshape(-1, len(rotation)) @ rotation).view(piece.shape)
        target.copy_(rotated.div_(step.copy_(_peaks(rotated) / largest).clamp(min=1e-30)).round_())
    return rounded, steps


@cache
def _hadamard(size: int) -> Tensor:
    """Orthonormal, for a power of two."""
    pair = torch.tensor([[1, 1], [1, -1]], dtype=torch.float32) / math.sqrt(2)
    return torch.kron(pair, _hadamard(size // 2)) if size > 1 else torch.ones(1, 1, dtype=torch.float32)


def _peaks(matrix: Tensor) -> Tensor:
    return torch.maximum(matrix.amax(dim=1, keepdim=True), -matrix.amin(dim=1, keepdim=True))


def _pieces(*matrices: Tensor) -> Iterator[tuple[Tensor, ...]]:
    stride = max(1, PIECE // matrices[0].shape[1])
    return zip(*(matrix.split(stride) for matrix in matrices), strict=True)
