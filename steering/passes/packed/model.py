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
    name = "packed"
    is_packed = True
    shares_prefixes = True

    def __init__(self, lm: LanguageModel, layers: Sequence[int], linear: MakeLinear | None = None) -> None:
        self._stack = Stack(lm, linear)
        self._layers = layers

    @torch.no_grad()
    def prefill(self, rows: Rows, *, record: bool = False) -> Prefill:
        stack = self._stack
        layers = self._layers if record else self._layers[:1]
        packing = Packing.sharing(rows, [None] * len(rows), stack.device)
        x = stack.embed(packing.ids(rows))
        attend = PackedAttention(packing, needs_backward=False)
        steps = stack.run(x, packing.position, attend, range(layers[-1] + 1), {}, packing.row)
        outputs = [output for layer, (output, _) in enumerate(steps) if layer in layers]

        prefix_states = packing.split(outputs[0])
        if not record:
            return Prefill(prefix_states, [])
        return Prefill(prefix_states, packing.split(torch.stack(outputs, dim=1).float()))

    @torch.no_grad()
    def score(
        self, rows: Rows, prefix_states: Sequence[Tensor], vectors: Tensor, targets: Rows, sparsity: Sparsity
    ) -> TokenScores:
        stack = self._stack
        first_layer = self._layers[0]
        target_counts = [len(row) for row in targets]
        packing = Packing.sharing(rows, _sharing_groups(vectors), stack.device)
        added = dict(zip(self._layers, vectors.to(stack.dtype).unbind(1), strict=True))

        x = packing.join(prefix_states) + added[first_layer].index_select(0, packing.row)
        upper_layers = range(first_layer + 1, stack.depth)
        block_backwards = []
        steps = stack.run(x, packing.position, PackedAttention(packing), upper_layers, added, packing.row)
        for output, backward in steps:
            x = output
            block_backwards.append(backward)
        normed, norm_backward = stack.final_norm(x.index_select(0, packing.last(target_counts)))
        target_ids, target_packing = pack_rows(targets, stack.device)
        loss = stack.head.cross_entropy(normed, target_ids)

        def back_to_vectors(grad: Tensor, subset: Subset) -> Tensor:
            """Carry the gradient at the last block's output back to the vectors, [row, layer, hidden]."""
            gradients = []
            for layer in reversed(range(first_layer, stack.depth)):
                if layer in added:
                    gradients.append(subset.packing.sum_rows(grad.float()))
                if layer > first_layer:
                    grad = block_backwards.pop()(grad, subset)  # popping frees the block's saved tensors
            return torch.stack(gradients[::-1], dim=1)

        @torch.no_grad()
        def gradient(chosen: list[int]) -> Tensor:
            subset = packing.only(chosen)
            chosen_targets = target_packing.only(chosen)
            grad = x.new_zeros(len(subset.tokens), x.shape[1])
            d_targets = norm_backward(stack.head.backward(loss, chosen_targets.tokens, sparsity), chosen_targets)
            grad[subset.packing.last(chosen_targets.packing.lengths)] = d_targets
            del d_targets  # it need not stay in memory through the blocks
            return back_to_vectors(grad, subset)

        @torch.no_grad()
        def gradient_toward(teacher: Distribution) -> Tensor:
            """The rows have one vector, so the backward pass goes only once over the tokens that they share."""
            grad = x.new_zeros(*packing.shape, x.shape[1], dtype=torch.float32)
            d_targets = norm_backward(stack.head.sparse_backward(*loss.grad_toward(teacher)), target_packing.whole())
            grad.flatten(0, 1)[packing.last_places(target_counts)] = d_targets.float()
            return back_to_vectors(packing.sum_shared(grad).to(x.dtype), packing.whole()).sum(dim=0)

        return TokenScores(loss.losses, loss.is_first_choice, gradient, gradient_toward)


def _sharing_groups(vectors: Tensor) -> list[int]:
    """Return a group for each row, such that the rows of a group have the same vector and can share tokens.

    All rows whose vector is still zero are one group. So is each run of neighbours with the same vector, such as the
    samples for one prompt.
    """
    flat = vectors.flatten(1)
    differs_from_previous = (flat != flat.roll(1, dims=0)).any(dim=1)
    run_numbers = differs_from_previous.cumsum(dim=0)
    return torch.where(flat.any(dim=1), run_numbers, -1).tolist()
