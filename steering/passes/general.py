"""The general path: passes through any architecture, by way of the model's own forward method."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from steering.model.architecture import find_blocks, hidden_of, with_hidden
from steering.model.devices import without_cudnn_attention
from steering.model.hooks import adding, block_outputs, stack_residuals
from steering.model.language_model import LanguageModel
from steering.passes.cross_entropy import CrossEntropy, Distribution
from steering.passes.interface import Prefill, TokenScores
from steering.passes.packing import Packing, Rows, pack_rows
from steering.passes.sparsity import Sparsity


class PlainModel:
    """The whole model with hooks on it, for every step. The faster paths are checked against it."""

    name, is_packed = "plain", False

    def __init__(self, lm: LanguageModel, layers: Sequence[int]) -> None:
        self._model, self._device, self._layers = lm.model, lm.device, layers

    @without_cudnn_attention()
    def prefill(self, rows: Rows, *, record: bool = False) -> Prefill:
        ids, packing = pack_rows(rows, self._device)
        outputs = block_outputs(self._model, packing.pad(ids), self._layers if record else self._layers[:1])
        residuals = packing.split(packing.pack(stack_residuals(self._model, outputs))) if record else []
        return Prefill(self._prefix_states(outputs[0], packing), residuals)

    @torch.enable_grad()
    @without_cudnn_attention()
    def score(
        self, rows: Rows, prefix_states: Sequence[Tensor], vectors: Tensor, targets: Rows, sparsity: Sparsity
    ) -> TokenScores:
        ids, packing = pack_rows(rows, self._device)
        wanted = packing.last_places([len(row) for row in targets])
        vectors = vectors.detach().requires_grad_()
        with adding(self._model, self._layers, vectors):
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

    def _prefix_states(self, output: Any, packing: Packing) -> Sequence[Tensor]:
        return [torch.empty(0)] * len(packing.lengths)

    def _logits(self, ids: Tensor, packing: Packing, prefix_states: Sequence[Tensor], wanted: Tensor) -> Tensor:
        """[wanted, vocabulary]"""
        return _pick(self._model(input_ids=ids, use_cache=False).logits, wanted)


class GeneralModel(PlainModel):
    """The same with two savings: the lower blocks return their cached output, and the head sees only targets.

    Masks, positions and logit scaling are still the model's own, so it needs no knowledge of them.
    """

    name = "general"
    _block_output: Any = None  # shows how this model wraps a block's result

    def _prefix_states(self, output: Any, packing: Packing) -> Sequence[Tensor]:
        self._block_output = with_hidden(output, torch.empty(0))
        return packing.split(packing.pack(hidden_of(output)))

    def _logits(self, ids: Tensor, packing: Packing, prefix_states: Sequence[Tensor], wanted: Tensor) -> Tensor:
        cached = with_hidden(self._block_output, packing.pad(packing.join(prefix_states)))
        head = self._model.get_output_embeddings()
        with ExitStack() as changes:
            for block in find_blocks(self._model)[: self._layers[0] + 1]:
                changes.enter_context(_returning(block, cached))
            changes.enter_context(head.register_forward_pre_hook(lambda _, args: (_pick(args[0], wanted)[None],)))
            return self._model(input_ids=ids, use_cache=False).logits.squeeze(0)


def _pick(values: Tensor, wanted: Tensor) -> Tensor:
    return values.flatten(0, 1).index_select(0, wanted.to(values.device))


@contextmanager
def _returning(block: nn.Module, output: Any) -> Iterator[None]:
    """Make a block skip its work. The module stays where it is, since model code reads its attributes."""
    own = vars(block).get("forward")  # accelerate sets one on a model spread over devices
    vars(block)["forward"] = lambda *_, **__: output
    try:
        yield
    finally:
        if own is None:
            del vars(block)["forward"]
        else:
            vars(block)["forward"] = own
