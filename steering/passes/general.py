"""The general path: passes through any architecture, by way of the model's own forward method."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from steering.model.architecture import find_blocks, hidden_of, with_hidden
from steering.model.devices import without_cudnn_attention
from steering.model.hooks import adding, block_outputs, overriding, stack_residuals
from steering.model.language_model import LanguageModel
from steering.passes.cross_entropy import CrossEntropy, Distribution
from steering.passes.head import Head, LogitTransform
from steering.passes.interface import Prefill, TokenScores
from steering.passes.linear import FrozenLinear, MakeLinear
from steering.passes.packed_linears import PackedLinears, is_plain, products_of
from steering.passes.packing import Packing, Rows, pack_rows
from steering.passes.products import fastest_products
from steering.passes.short_rows import SHORT, ShortRows
from steering.passes.sparsity import Sparsity


class PlainModel:
    """The whole model with hooks on it, for every step. The faster paths are checked against it."""

    name = "plain"
    is_packed = False
    shares_prefixes = False

    def __init__(self, lm: LanguageModel, layers: Sequence[int]) -> None:
        self._model = lm.model
        self._device = lm.device
        self._layers = layers

    def prefill(self, rows: Rows, *, record: bool = False) -> Prefill:
        ids, packing = pack_rows(rows, self._device)
        layers = self._layers if record else self._layers[:1]
        with self._kernels(packing):
            outputs = block_outputs(self._model, packing.pad(ids), layers)
        residuals: Sequence[Tensor] = []
        if record:
            residuals = packing.split(packing.pack(stack_residuals(self._model, outputs)))
        return Prefill(self._prefix_states(outputs[0], packing), residuals)

    @torch.enable_grad()
    def score(
        self, rows: Rows, prefix_states: Sequence[Tensor], vectors: Tensor, targets: Rows, sparsity: Sparsity
    ) -> TokenScores:
        ids, packing = pack_rows(rows, self._device)
        target_places = packing.last_places([len(row) for row in targets])
        vectors = vectors.detach().requires_grad_()
        with adding(self._model, self._layers, vectors), self._kernels(packing):
            logits = self._logits(packing.pad(ids), packing, prefix_states, target_places)
        target_ids, _ = pack_rows(targets, logits.device)
        loss = CrossEntropy(logits.detach().clone(), target_ids)

        def gradient(chosen: list[int]) -> Tensor:
            d_logits = loss.dense_grad(torch.arange(len(logits), device=logits.device), sparsity)
            # Rows share no term, so the gradient of the batch's sum gives each row its own.
            [d_vectors] = torch.autograd.grad(logits, vectors, d_logits)
            return d_vectors[chosen]

        def gradient_toward(teacher: Distribution) -> Tensor:
            [d_vectors] = torch.autograd.grad(logits, vectors, loss.scattered(*loss.grad_toward(teacher)))
            return d_vectors.sum(dim=0)

        losses = loss.losses.to(self._device)
        is_first_choice = loss.is_first_choice.to(self._device)
        return TokenScores(losses, is_first_choice, gradient, gradient_toward)

    def _kernels(self, packing: Packing) -> AbstractContextManager[None]:
        return without_cudnn_attention()

    def _prefix_states(self, output: Any, packing: Packing) -> Sequence[Tensor]:
        return [torch.empty(0)] * len(packing.lengths)

    def _logits(self, ids: Tensor, packing: Packing, prefix_states: Sequence[Tensor], places: Tensor) -> Tensor:
        """Return [place, vocabulary], for these indices into the flattened padded rows."""
        return _pick(self._model(input_ids=ids, use_cache=False).logits, places)


class GeneralModel(PlainModel):
    """The plain path with those of the packed path's savings that need no knowledge of the architecture.

    The lower blocks return their cached output, the linear layers take packed rows, and the head sees only targets.
    Masks, positions, norms and logit scaling are still the model's own.
    """

    name = "general"
    _block_output: Any = None  # shows how this model wraps a block's result

    def __init__(self, lm: LanguageModel, layers: Sequence[int], linear: MakeLinear | None = None) -> None:
        """`linear` makes the blocks' matrix products. By default they are the fastest exact ones."""
        super().__init__(lm, layers)
        self._head: Head | None = None
        self._products: dict[nn.Module, FrozenLinear] = {}
        head_module = lm.model.get_output_embeddings()
        if is_plain(head_module):
            exact_linear = fastest_products(lm.model).linear
            self._head = Head(head_module, None, exact_linear)
            self._products = products_of(lm.model, linear or exact_linear)
        self._short_rows = ShortRows(lm.model)
        self._ending = LogitTransform()
        self.shares_prefixes = bool(self._products)

    def prefill(self, rows: Rows, *, record: bool = False) -> Prefill:
        if not self._products:
            return super().prefill(rows, record=record)
        packing = Packing.sharing(rows, [None] * len(rows), self._device)
        with PackedLinears(self._products, packing).installed():
            shared = super().prefill(rows, record=record)
        # 0 * NaN is NaN, so an overflow late in one row may have reached the prefix that others share.
        states = shared.residuals or shared.prefix_states
        if torch.cat(list(states)).isfinite().all():
            return shared
        return super().prefill(rows, record=record)

    @torch.enable_grad()
    def score(
        self, rows: Rows, prefix_states: Sequence[Tensor], vectors: Tensor, targets: Rows, sparsity: Sparsity
    ) -> TokenScores:
        head = self._head
        if head is None:  # it is sharded, quantised or offloaded, and only its own forward method serves
            return super().score(rows, prefix_states, vectors, targets, sparsity)
        ids, packing = pack_rows(rows, self._device)
        target_ids, target_packing = pack_rows(targets, self._device)
        vectors = vectors.detach().requires_grad_()
        linears = PackedLinears(self._products, packing)

        def run_with_head(head_function: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
            """Run the steered model with this function as its head. Return the head's input and the logits."""
            head_inputs: list[Tensor] = []

            def head_forward(x: Tensor) -> Tensor:
                head_inputs.append(x[0])
                return head_function(x[0].detach())[None]

            replaced_head = overriding({self._model.get_output_embeddings(): head_forward})
            with adding(self._model, self._layers, vectors), self._kernels(packing), linears.installed(), replaced_head:
                padded_ids = packing.pad(ids)
                target_places = packing.last_places(target_packing.lengths)
                logits = self._logits(padded_ids, packing, prefix_states, target_places)
            return head_inputs[0], logits

        normed, logits, slopes = self._ending.logits(run_with_head, head)
        loss = CrossEntropy(logits, target_ids, slopes=slopes)

        @torch.no_grad()
        def gradient(chosen: list[int]) -> Tensor:
            chosen_targets = target_packing.only(chosen).tokens
            d_normed = torch.zeros_like(normed)
            d_normed.index_copy_(0, chosen_targets, head.backward(loss, chosen_targets, sparsity))
            linears.limit_backward_to(chosen)
            [d_vectors] = torch.autograd.grad(normed, vectors, d_normed)
            return d_vectors[chosen]

        @torch.no_grad()
        def gradient_toward(teacher: Distribution) -> Tensor:
            [d_vectors] = torch.autograd.grad(normed, vectors, head.sparse_backward(*loss.grad_toward(teacher)))
            return d_vectors.sum(dim=0)

        return TokenScores(loss.losses, loss.is_first_choice, gradient, gradient_toward)

    def _kernels(self, packing: Packing) -> AbstractContextManager[None]:
        positions = packing.shape[1]
        if self._device.type == "cpu" and positions <= SHORT:
            return self._short_rows.kernels_for(positions)
        return super()._kernels(packing)

    def _prefix_states(self, output: Any, packing: Packing) -> Sequence[Tensor]:
        self._block_output = with_hidden(output, torch.empty(0))
        return packing.split(packing.pack(hidden_of(output)))

    def _logits(self, ids: Tensor, packing: Packing, prefix_states: Sequence[Tensor], places: Tensor) -> Tensor:
        cached_output = with_hidden(self._block_output, packing.pad(packing.join(prefix_states)))
        head = self._model.get_output_embeddings()
        lower_blocks = find_blocks(self._model)[: self._layers[0] + 1]
        head_forward = head.forward

        forwards: dict[nn.Module, Callable[..., Any]] = dict.fromkeys(lower_blocks, lambda *_, **__: cached_output)
        forwards[head] = lambda x: head_forward(_pick(x, places)[None])
        with overriding(forwards):
            return self._model(input_ids=ids, use_cache=False).logits.squeeze(0)


def _pick(padded: Tensor, places: Tensor) -> Tensor:
    return padded.flatten(0, 1).index_select(0, places.to(padded.device))
