"""Gives any model's linear layers the fast products, on packed rows, while the rest of it runs on padded ones."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from steering.model.architecture import find_blocks
from steering.model.hooks import overriding
from steering.passes.linear import FrozenLinear, MakeLinear
from steering.passes.packing import Packing

WORTH_PACKING = 0.9  # of the padded tokens. If more are needed, copying them costs more than it saves


def is_plain(module: Any) -> bool:
    """Whether this is a product with a whole, resident matrix: not quantised, sharded, offloaded or wrapped."""
    if type(module).forward not in (nn.Linear.forward, Conv1D.forward) or "forward" in vars(module):
        return False
    return type(module.weight) is nn.Parameter and not module.weight.is_meta and not hasattr(module.weight, "ds_id")


def products_of(model: Any, linear: MakeLinear) -> dict[nn.Module, FrozenLinear]:
    """For the blocks' plain linear layers that are in the head's dtype and on its device."""
    head = model.get_output_embeddings().weight
    return {
        own: linear(own.weight.T if isinstance(own, Conv1D) else own.weight, own.bias)
        for own in list[Any](find_blocks(model).modules())
        if is_plain(own) and (own.weight.dtype, own.weight.device) == (head.dtype, head.device)
    }


class PackedLinears:
    """For one pass over some padded rows, forward and back."""

    def __init__(self, products: Mapping[nn.Module, FrozenLinear], packing: Packing) -> None:
        self._products, self._packing = products, packing
        self.go_back_for(list(range(packing.shape[0])))

    def in_place(self) -> AbstractContextManager[None]:
        return overriding({own: partial(_Product.apply, self, product) for own, product in self._products.items()})

    def go_back_for(self, rows: list[int]) -> None:
        """The backward pass multiplies only these rows' tokens. The other rows' gradient is lost."""
        self._places = self._packing.places_of(rows)

    def forward(self, product: FrozenLinear, x: Tensor) -> Tensor:
        if self._has_spare_tokens(x, len(self._packing.row)):
            return self._packing.pad(product.forward(self._packing.pack(x)))
        return product.forward(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)

    def backward(self, product: FrozenLinear, grad: Tensor) -> Tensor:
        flat = grad.reshape(-1, grad.shape[-1])
        if not self._has_spare_tokens(grad, len(self._places)):
            return product.backward(flat).view(*grad.shape[:-1], -1)
        own = product.backward(flat.index_select(0, self._places))
        return own.new_zeros(len(flat), own.shape[1]).index_copy_(0, self._places, own).view(*grad.shape[:-1], -1)

    def _has_spare_tokens(self, x: Tensor, needed: int) -> bool:
        """Only the shape shows that `x` is [row, position, feature]. A square one may have its positions first."""
        rows, positions = self._packing.shape
        return x.shape[:-1] == (rows, positions) and rows != positions and needed < WORTH_PACKING * rows * positions


class _Product(torch.autograd.Function):
    """It saves no input, since no weight needs a gradient."""

    @staticmethod
    def forward(context: Any, linears: PackedLinears, product: FrozenLinear, x: Tensor) -> Tensor:
        context.go_back = partial(linears.backward, product)
        return linears.forward(product, x).detach()  # or it would count as a view, which may not be changed in place

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        return None, None, context.go_back(grad)
