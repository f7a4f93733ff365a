"""The general path: passes through any architecture, by way of the model's own forward method."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from steering.model.architecture import find_blocks, hidden_of, with_hidden
from steering.model.devices import without_cudnn_attention
from steering.model.hooks import adding, block_outputs, overriding, stack_residuals
from steering.model.language_model import LanguageModel
from steering.passes.cross_entropy import CrossEntropy, Distribution
from steering.passes.head import Ending, Head
from steering.passes.interface import Prefill, TokenScores
from steering.passes.linear import FrozenLinear, MakeLinear
from steering.passes.packed_linears import PackedLinears, is_plain, products_of
from steering.passes.packing import Packing, Rows, pack_rows
from steering.passes.products import fastest_products
from steering.passes.short_rows import SHORT, ShortRows
from steering.passes.sparsity import Sparsity


class PlainModel:
    """The whole model with hooks on it, for every step. The faster paths are checked against it."""

    name, is_packed, shares_prefixes = "plain", False, False

    def __init__(self, lm: LanguageModel, layers: Sequence[int]) -> None:
        self._model, self._device, self._layers = lm.model, lm.device, layers

    def prefill(self, rows: Rows, *, record: bool = False) -> Prefill:
        ids, packing = pack_rows(rows, self._device)
        with self._kernels(packing):
            outputs = block_outputs(self._model, packing.pad(ids), self._layers if record else self._layers[:1])
        residuals = packing.split(packing.pack(stack_residuals(self._model, outputs))) if record else []
        return Prefill(self._prefix_states(outputs[0], packing), residuals)

    @torch.enable_grad()
    def score(
        self, rows: Rows, prefix_states: Sequence[Tensor], vectors: Tensor, targets: Rows, sparsity: Sparsity
    ) -> TokenScores:
        ids, packing = pack_rows(rows, self._device)
        wanted = packing.last_places([len(row) for row in targets])
        vectors = vectors.detach().requires_grad_()
        with adding(self._model, self._layers, vectors), self._kernels(packing):
            logits = self._logits(packing.pad(ids), packing, prefix_states, wanted)
        loss = CrossEntropy(logits.detach().clone(), pack_rows(targets, logits.device)[0])

        def gradient(chosen: list[int]) -> Tensor:
            grad = loss.dense_grad(torch.arange(len(logits), device=logits.device), sparsity)
            # Rows share no term, so the gradient of the batch's sum gives each row its own.
            return torch.autograd.grad(logits, vectors, grad)[0][chosen]

        def gradient_toward(teacher: Distribution) -> Tensor:
            return torch.autograd.grad(logits, vectors, loss.scattered(*loss.grad_toward(teacher)))[0].sum(dim=0)

        losses, is_first_choice = loss.losses.to(self._device), loss.is_first_choice.to(self._device)
        return TokenScores(losses, is_first_choice, gradient, gradient_toward)

    def _kernels(self, packing: Packing) -> AbstractContextManager[None]:
        return without_cudnn_attention()

    def _prefix_states(self, output: Any, packing: Packing) -> Sequence[Tensor]:
        return [torch.empty(0)] * len(packing.lengths)

    def _logits(self, ids: Tensor, packing: Packing, prefix_states: Sequence[Tensor], wanted: Tensor) -> Tensor:
        """[wanted, vocabulary]"""
        return _pick(self._model(input_ids=ids, use_cache=False).logits, wanted)


class GeneralModel(PlainModel):
    """The same with the packed path's savings, as far as they need no knowledge of the architecture.

    The lower blocks return their cached output, the linear layers take packed rows, and the head sees only targets.
    Masks, positions, norms and logit scaling are still the model's own.
    """

    name = "general"
    _block_output: Any = None  # shows how this model wraps a block's result

    def __init__(self, lm: LanguageModel, layers: Sequence[int], linear: MakeLinear | None = None) -> None:
        """The blocks' products are by default the fastest exact ones."""
        super().__init__(lm, layers)
        head = lm.model.get_output_embeddings()
        exact = fastest_products(lm.model).linear if is_plain(head) else FrozenLinear
        self._head = Head(head, None, exact) if is_plain(head) else None
        self._products = products_of(lm.model, linear or exact) if self._head else {}
        self._short_rows, self._ending = ShortRows(lm.model), Ending()
        self.shares_prefixes = bool(self._products)

    def prefill(self, rows: Rows, *, record: bool = False) -> Prefill:
        if not self._products:
            return super().prefill(rows, record=record)
        with PackedLinears(self._products, Packing.sharing(rows, [None] * len(rows), self._device)).in_place():
            found = super().prefill(rows, record=record)
        # 0 * NaN is NaN, so an overflow late in one row may have reached the prefix that others share.
        is_finite = torch.cat([*(found.residuals or found.prefix_states)]).isfinite().all()
        return found if is_finite else super().prefill(rows, record=record)

    @torch.enable_grad()
    def score(
        self, rows: Rows, prefix_states: Sequence[Tensor], vectors: Tensor, targets: Rows, sparsity: Sparsity
    ) -> TokenScores:
        if not (head := self._head):  # it is sharded, quantised or offloaded, and only its own forward method serves
            return super().score(rows, prefix_states, vectors, targets, sparsity)
        (ids, packing), (target_ids, by_target) = pack_rows(rows, self._device), pack_rows(targets, self._device)
        vectors, linears = vectors.detach().requires_grad_(), PackedLinears(self._products, packing)

        def through(at_head: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
            seen: list[Tensor] = []

            def forward(x: Tensor) -> Tensor:
                seen.append(x[0])
                return at_head(x[0].detach())[None]

            own_head = overriding({self._model.get_output_embeddings(): forward})
            with adding(self._model, self._layers, vectors), self._kernels(packing), linears.in_place(), own_head:
                logits = self._logits(packing.pad(ids), packing, prefix_states, packing.last_places(by_target.lengths))
            return seen[0], logits

        normed, logits, slopes = self._ending.logits(through, head)
        loss = CrossEntropy(logits, target_ids, slopes=slopes)

        @torch.no_grad()
        def gradient(chosen: list[int]) -> Tensor:
            own = by_target.only(chosen).tokens
            grad = torch.zeros_like(normed).index_copy_(0, own, head.backward(loss, own, sparsity))
            linears.go_back_for(chosen)
            return torch.autograd.grad(normed, vectors, grad)[0][chosen]

        @torch.no_grad()
        def gradient_toward(teacher: Distribution) -> Tensor:
            return torch.autograd.grad(normed, vectors, head.sparse_backward(*loss.grad_toward(teacher)))[0].sum(dim=0)

        return TokenScores(loss.losses, loss.is_first_choice, gradient, gradient_toward)

    def _kernels(self, packing: Packing) -> AbstractContextManager[None]:
        is_short = self._device.type == "cpu" and packing.shape[1] <= SHORT
        return self._short_rows.of(packing.shape[1]) if is_short else super()._kernels(packing)

    def _prefix_states(self, output: Any, packing: Packing) -> Sequence[Tensor]:
        self._block_output = with_hidden(output, torch.empty(0))
        return packing.split(packing.pack(hidden_of(output)))

    def _logits(self, ids: Tensor, packing: Packing, prefix_states: Sequence[Tensor], wanted: Tensor) -> Tensor:
        cached = with_hidden(self._block_output, packing.pad(packing.join(prefix_states)))
        head = self._model.get_output_embeddings()
        lower, at_head = find_blocks(self._model)[: self._layers[0] + 1], head.forward
        returning_cached = dict.fromkeys(lower, lambda *_, **__: cached)
        with overriding({**returning_cached, head: lambda x: at_head(_pick(x, wanted)[None])}):
            return self._model(input_ids=ids, use_cache=False).logits.squeeze(0)


def _pick(values: Tensor, wanted: Tensor) -> Tensor:
    return values.flatten(0, 1).index_select(0, wanted.to(values.device))
