"""The product with a frozen matrix, forward and backward. A GPU uses torch's own; a CPU has faster ways."""

from collections.abc import Callable, Iterator
from functools import cache, cached_property, reduce

import torch
from torch import Tensor
from torch.nn.functional import linear

PIECE = 1 << 22  # the weights that are converted to fp32 at a time
FEW_ROWS = 256  # with fewer, reading the weights is much of a product's time, so pieces are cut to stay in the cache
PREPACK_ROWS = 32  # a backward pass with fewer may be the self-check's only, and is not worth a copy of the weights

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # like `linear`


class FrozenLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self._weight, self._bias)

    def backward(self, grad: Tensor) -> Tensor:
        return grad @ self._weight


MakeLinear = Callable[[Tensor, Tensor | None], FrozenLinear]


class OneDnnLinear(FrozenLinear):
    """Multiplies in fp32 through oneDNN."""

    def forward(self, x: Tensor) -> Tensor:
        return onednn(x, self._weight, self._bias)

    def backward(self, grad: Tensor) -> Tensor:
        return onednn(grad, self._weight.T, None)


class PrepackedLinear(OneDnnLinear):
    """Keeps a copy of the weight for each direction, in the order that oneDNN reads. The numbers stay the same."""

    def forward(self, x: Tensor) -> Tensor:
        if len(x) == 1:  # For a single row, oneDNN would round differently with the copy.
            return super().forward(x)
        return onednn(x, self._prepacked, self._bias)

    def backward(self, grad: Tensor) -> Tensor:
        if len(grad) < PREPACK_ROWS:
            return super().backward(grad)
        return onednn(grad, self._prepacked_transpose, None)

    @cached_property
    def _prepacked(self) -> Tensor:
        return prepack(self._weight)

    @cached_property
    def _prepacked_transpose(self) -> Tensor:
        return prepack(self._weight.T)


class HalfLinear(FrozenLinear):
    """Multiplies in half precision, on a CPU that is fast at that."""

    def forward(self, x: Tensor) -> Tensor:
        if len(x) > 1 or not self._weight.is_contiguous():
            return super().forward(x)
        result = dot_products(x, self._weight)
        return result if self._bias is None else result.add_(self._bias)


class UpcastLinear(FrozenLinear):
    """Converts a piece of the weight at a time to fp32, for a CPU that is slow at half precision."""

    def __init__(self, weight: Tensor, bias: Tensor | None, product: Product = linear, min_rows: int = 0) -> None:
        super().__init__(weight, bias)
        self._product = product
        self._min_rows = min_rows

    def forward(self, x: Tensor) -> Tensor:
        if len(x) < self._min_rows:
            return super().forward(x)
        result = x.new_empty(len(x), len(self._weight))
        x = x.float()
        piece_size = PIECE // 4 if len(x) < FEW_ROWS else PIECE
        for rows, piece in self._pieces(piece_size):
            bias = None if self._bias is None else self._bias[rows].float()
            result[:, rows] = self._product(x, piece, bias)
        return result

    def backward(self, grad: Tensor) -> Tensor:
        products = (self._product(grad[:, rows].float(), piece.T, None) for rows, piece in self._pieces(PIECE))
        return reduce(Tensor.add_, products).to(grad.dtype)

    def _pieces(self, size: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield some rows of the weight at a time, in fp32. Each piece overwrites the one before."""
        stride = max(1, size // self._weight.shape[1])
        buffer = torch.empty_like(self._weight[:stride], dtype=torch.float32)
        for start in range(0, len(self._weight), stride):
            rows = slice(start, start + stride)
            piece = self._weight[rows]
            yield rows, buffer[: len(piece)].copy_(piece)


def onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch's own fp32 product is MKL's, which on some AMD processors has a third of this one's speed."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def dot_products(x: Tensor, weight: Tensor) -> Tensor:
    """Return `linear` of a single row, in about the time that it takes to read the weight.

    `linear` would have oneDNN rearrange the weight first, which takes as long again. This operator, the gradient of an
    embedding bag's factors, is torch's plain dot product of `x` with each line of a table.
    """
    lines, bag_start, bag_of_line = _one_bag(len(weight))
    products = torch.ops.aten._embedding_bag_per_sample_weights_backward
    return products(x.contiguous(), weight, lines, bag_start, bag_of_line, 0)[None]


@cache
def _one_bag(line_count: int) -> tuple[Tensor, Tensor, Tensor]:
    bag_of_line = torch.zeros(line_count, dtype=torch.long, device="cpu")
    return torch.arange(line_count, device="cpu"), bag_of_line[:1], bag_of_line


def prepack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 512)
