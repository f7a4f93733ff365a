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

# If more than this share of the padded tokens is needed, copying them out costs more than it saves.
WORTH_PACKING = 0.9


def is_plain(module: Any) -> bool:
    """Return whether this is a linear layer with a whole, resident weight.

    A layer that is quantised, sharded, offloaded or wrapped is not plain.
    """
    if type(module).forward not in (nn.Linear.forward, Conv1D.forward) or "forward" in vars(module):
        return False
    return type(module.weight) is nn.Parameter and not module.weight.is_meta and not hasattr(module.weight, "ds_id")


def products_of(model: Any, linear: MakeLinear) -> dict[nn.Module, FrozenLinear]:
    """Return a product for each plain linear layer of the blocks that is in the head's dtype and on its device."""
    head_weight = model.get_output_embeddings().weight
    modules: list[Any] = list(find_blocks(model).modules())
    products = {}
    for module in modules:
        if is_plain(module) and module.weight.dtype == head_weight.dtype and module.weight.device == head_weight.device:
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            products[module] = linear(weight, module.bias)
    return products


class PackedLinears:
    """The model's linear layers for one forward and backward pass over some padded rows."""

    def __init__(self, products: Mapping[nn.Module, FrozenLinear], packing: Packing) -> None:
        self._products = products
        self._packing = packing
        self.limit_backward_to(list(range(packing.shape[0])))

    def installed(self) -> AbstractContextManager[None]:
        """Return a context in which these products run in place of the layers' own forward methods."""
        forwards = {module: partial(_Product.apply, self, product) for module, product in self._products.items()}
        return overriding(forwards)

    def limit_backward_to(self, rows: list[int]) -> None:
        """Make the backward pass multiply only these rows' tokens. The other rows' gradient is lost."""
        self._backward_places = self._packing.places_of(rows)

    def forward(self, product: FrozenLinear, x: Tensor) -> Tensor:
        if self._is_worth_packing(x, len(self._packing.row)):
            return self._packing.pad(product.forward(self._packing.pack(x)))
        return product.forward(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)

    def backward(self, product: FrozenLinear, grad: Tensor) -> Tensor:
        places = self._backward_places
        flat_grad = grad.reshape(-1, grad.shape[-1])
        if not self._is_worth_packing(grad, len(places)):
            return product.backward(flat_grad).view(*grad.shape[:-1], -1)
        d_packed = product.backward(flat_grad.index_select(0, places))
        d_padded = d_packed.new_zeros(len(flat_grad), d_packed.shape[1]).index_copy_(0, places, d_packed)
        return d_padded.view(*grad.shape[:-1], -1)

    def _is_worth_packing(self, x: Tensor, needed_tokens: int) -> bool:
        rows, positions = self._packing.shape
        # Only the shape shows that `x` is [row, position, feature]. A square one may have its positions first.
        has_rows_first = x.shape[:-1] == (rows, positions) and rows != positions
        return has_rows_first and needed_tokens < WORTH_PACKING * rows * positions


class _Product(torch.autograd.Function):
    """A product for autograd that saves no input, since no weight needs a gradient."""

    @staticmethod
    def forward(context: Any, linears: PackedLinears, product: FrozenLinear, x: Tensor) -> Tensor:
        context.product_backward = partial(linears.backward, product)
        # Without `detach` the result would count as a view, which the model may not change in place.
        return linears.forward(product, x).detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        return None, None, context.product_backward(grad)
