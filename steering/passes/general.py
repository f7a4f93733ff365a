"""Passes through any architecture, by way of the model's own forward method."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from steering.model.architecture import find_blocks, hidden_of, with_hidden
from steering.model.hooks import adding, block_outputs, residuals
from steering.model.language_model import LanguageModel
from steering.passes.packing import Packing, Rows, TokenScores, pack_rows

FP32_LOGITS_AT_A_TIME = {"cpu": 1 << 21, "other": 1 << 26}  # to stay in a CPU's cache; to keep a GPU busy


class PlainModel:
    """The whole model with hooks on it, for every step. It is the measure of the faster ways."""

    def __init__(self, lm: LanguageModel, layers: Sequence[int]) -> None:
        self._model, self._device, self._layers = lm.model, lm.device, layers

    def residuals(self, rows: Rows) -> Sequence[Tensor]:
        ids, packing = pack_rows(rows, self._device)
        return packing.pack(residuals(self._model, packing.pad(ids), self._layers)).split(packing.lengths)

    def prefix_states(self, rows: Rows) -> Sequence[Tensor]:
        return [torch.empty(0)] * len(rows)

    @torch.enable_grad()
    def score(self, rows: Rows, prefix: Sequence[Tensor], vectors: Tensor, targets: Rows, cutoff: float) -> TokenScores:
        ids, packing = pack_rows(rows, self._device)
        wanted = packing.place[packing.last([len(row) for row in targets])]
        vectors = vectors.detach().requires_grad_()
        with adding(self._model, self._layers, vectors):
            logits = self._logits(packing.pad(ids), packing, prefix, wanted)
        losses, is_first_choice, grads = _cross_entropy(logits.detach(), pack_rows(targets, logits.device)[0], cutoff)

        def gradient(chosen: list[int]) -> Tensor:
            # Rows share no term, so the gradient of the batch's sum gives each row its own.
            return torch.autograd.grad(logits, vectors, grads)[0][chosen]

        return TokenScores(losses.to(self._device), is_first_choice.to(self._device), gradient)

    def _logits(self, ids: Tensor, packing: Packing, prefix: Sequence[Tensor], wanted: Tensor) -> Tensor:
        """[wanted, vocabulary]"""
        return _pick(self._model(input_ids=ids, use_cache=False).logits, wanted)


class SplitModel(PlainModel):
    """The same with two savings: the lower blocks return what `prefix_states` cached, and the head sees only targets.

    Masks, positions and logit scaling are still the model's own, so it needs no knowledge of them.
    """

    _block_output: Any = None  # shows how this model wraps a block's result

    def prefix_states(self, rows: Rows) -> Sequence[Tensor]:
        ids, packing = pack_rows(rows, self._device)
        [output] = block_outputs(self._model, packing.pad(ids), self._layers[:1])
        self._block_output = with_hidden(output, torch.empty(0))
        return packing.pack(hidden_of(output)).split(packing.lengths)

    def _logits(self, ids: Tensor, packing: Packing, prefix: Sequence[Tensor], wanted: Tensor) -> Tensor:
        cached = with_hidden(self._block_output, packing.pad(torch.cat(list(prefix))))
        head = self._model.get_output_embeddings()
        with ExitStack() as changes:
            for block in find_blocks(self._model)[: self._layers[0] + 1]:
                changes.enter_context(_returning(block, cached))
            changes.enter_context(head.register_forward_pre_hook(lambda _, args: (_pick(args[0], wanted)[None],)))
            return self._model(input_ids=ids, use_cache=False).logits.squeeze(0)


def _cross_entropy(logits: Tensor, targets: Tensor, cutoff: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each target's loss, whether it is the first choice, and the loss's gradient with respect to the logits.

    Logits are the largest tensor of a step, so they turn fp32 only a few at a time.
    """
    stride = max(1, FP32_LOGITS_AT_A_TIME["cpu" if logits.is_cpu else "other"] // logits.shape[1])
    losses, is_first_choice, grads = [], [], torch.empty_like(logits)
    for part, target, grad in zip(*(t.split(stride) for t in (logits, targets[:, None], grads)), strict=True):
        log_p = part.log_softmax(dim=1, dtype=torch.float32)
        losses.append(-log_p.gather(1, target))
        # Half precision makes ties common, and greedy decoding gives a tie to the first.
        is_first_choice.append(part.max(dim=1, keepdim=True).indices == target)
        missing = -(-losses[-1]).expm1()  # the rivals' probability
        rivals = log_p.scatter_(1, target, -torch.inf)
        weights = rivals.sub_(rivals.amax(dim=1, keepdim=True)).exp_().sub_(cutoff).relu_()
        grad.copy_(weights.mul_(missing / weights.sum(dim=1, keepdim=True)).scatter_(1, target, -missing))
    return torch.cat(losses)[:, 0], torch.cat(is_first_choice)[:, 0], grads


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
