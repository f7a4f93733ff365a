"""The packed path behind the interface that training and recording use."""

from collections.abc import Sequence

import torch
from torch import Tensor

from steering.model.language_model import LanguageModel
from steering.passes.cross_entropy import Distribution
from steering.passes.interface import Prefill, TokenScores
from steering.passes.linear import MakeLinear
from steering.passes.packed.attention import PackedAttention
from steering.passes.packed.stack import Stack
from steering.passes.packing import Packing, Rows, Subset, pack_rows
from steering.passes.sparsity import Sparsity


class PackedModel:
    name, is_packed, shares_prefixes = "packed", True, True

    def __init__(self, lm: LanguageModel, layers: Sequence[int], linear: MakeLinear | None = None) -> None:
        self._stack, self._layers = Stack(lm, linear), layers

    @torch.no_grad()
    def prefill(self, rows: Rows, *, record: bool = False) -> Prefill:
        stack, layers = self._stack, self._layers if record else self._layers[:1]
        packing = Packing.sharing(rows, [None] * len(rows), stack.device)
        x, attend = stack.embed(packing.ids(rows)), PackedAttention(packing, needs_backward=False)
        steps = stack.run(x, packing.position, attend, range(layers[-1] + 1), {}, packing.row)
        outputs = [output for layer, (output, _) in enumerate(steps) if layer in layers]
        return Prefill(packing.split(outputs[0]), packing.split(torch.stack(outputs, dim=1).float()) if record else [])

    @torch.no_grad()
    def score(
        self, rows: Rows, prefix_states: Sequence[Tensor], vectors: Tensor, targets: Rows, sparsity: Sparsity
    ) -> TokenScores:
        stack, first, counts = self._stack, self._layers[0], [len(row) for row in targets]
        packing = Packing.sharing(rows, _groups(vectors), stack.device)
        added = dict(zip(self._layers, vectors.to(stack.dtype).unbind(1), strict=True))
        upper, backwards = range(first + 1, stack.depth), []

        x = packing.join(prefix_states) + added[first].index_select(0, packing.row)
        for output, backward in stack.run(x, packing.position, PackedAttention(packing), upper, added, packing.row):
            x = output
            backwards.append(backward)
        normed, norm_backward = stack.final_norm(x.index_select(0, packing.last(counts)))
        target_ids, by_target = pack_rows(targets, stack.device)
        loss = stack.head.cross_entropy(normed, target_ids)

        def at_vectors(grad: Tensor, going: Subset) -> Tensor:
            gradients = []
            for layer in reversed(range(first, stack.depth)):
                if layer in added:
                    gradients.append(going.packing.sum_rows(grad.float()))
                if layer > first:
                    grad = backwards.pop()(grad, going)
            return torch.stack(gradients[::-1], dim=1)

        @torch.no_grad()
        def gradient(chosen: list[int]) -> Tensor:
            going, own = packing.only(chosen), by_target.only(chosen)
            grad = x.new_zeros(len(going.tokens), x.shape[1])
            grad[going.packing.last(own.packing.lengths)] = norm_backward(
                stack.head.backward(loss, own.tokens, sparsity), own
            )
            return at_vectors(grad, going)

        @torch.no_grad()
        def gradient_toward(teacher: Distribution) -> Tensor:
            """It goes back once over the tokens that rows share."""
            grad = x.new_zeros(*packing.shape, x.shape[1], dtype=torch.float32)
            at_targets = norm_backward(stack.head.sparse_backward(*loss.grad_toward(teacher)), by_target.whole())
            grad.flatten(0, 1)[packing.last_places(counts)] = at_targets.float()
            return at_vectors(packing.sum_shared(grad).to(x.dtype), packing.whole()).sum(dim=0)

        return TokenScores(loss.losses, loss.is_first_choice, gradient, gradient_toward)


def _groups(vectors: Tensor) -> list[int]:
    """Rows with one vector can share tokens: those that have none yet, and neighbours such as a prompt's samples."""
    flat = vectors.flatten(1)
    runs = (flat != flat.roll(1, dims=0)).any(dim=1).cumsum(dim=0)
    return torch.where(flat.any(dim=1), runs, -1).tolist()
