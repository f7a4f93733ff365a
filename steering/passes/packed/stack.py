"""A model's embedding, blocks and head, on packed tokens. Training, recording and decoding all run on this."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from steering.model.architecture import find_blocks
from steering.model.language_model import LanguageModel
from steering.passes.cross_entropy import CrossEntropy
from steering.passes.packed.attention import Attend, Rope
from steering.passes.packed.block import Backward, Block, RMSNorm
from steering.passes.packed.families import FAMILIES
from steering.passes.packed.linear import MakeLinear
from steering.passes.packed.products import fastest_products
from steering.passes.sparsity import Sparsity

PIECE = 2048  # tokens of the vocabulary, on a CPU


class Head:
    """The output head. Its logits are the largest tensor of a step."""

    def __init__(self, module: Any, softcap: float | None, linear: MakeLinear) -> None:
        self._weight, self._softcap = module.weight, softcap
        self._stride = PIECE if module.weight.is_cpu else len(module.weight)
        pieces = module.weight.split(self._stride)
        biases = [None] * len(pieces) if module.bias is None else module.bias.split(self._stride)
        self._pieces = [linear(piece, bias) for piece, bias in zip(pieces, biases, strict=True)]
        self._buffer = module.weight.new_empty(0, len(module.weight))

    def logits(self, x: Tensor) -> Tensor:
        """Valid until the next call. A CPU's are in one buffer, since mapping fresh pages takes a tenth of a step."""
        if len(self._pieces) == 1:
            logits = self._pieces[0].forward(x)
        else:
            if len(self._buffer) < len(x):
                self._buffer = x.new_empty(len(x) * 5 // 4, len(self._weight))  # pages that are never touched are free
            logits = self._buffer[: len(x)]
            for piece, columns in zip(self._pieces, logits.split(self._stride, dim=1), strict=True):
                columns.copy_(piece.forward(x))
        return logits.div_(self._softcap).tanh_().mul_(self._softcap) if self._softcap else logits

    def cross_entropy(self, x: Tensor, targets: Tensor) -> CrossEntropy:
        return CrossEntropy(self.logits(x), targets, self._softcap)

    def backward(self, loss: CrossEntropy, chosen: Tensor, sparsity: Sparsity) -> Tensor:
        """The gradient of the `chosen` targets' losses at the head's input."""
        if sparsity.max_rivals:
            return self.sparse_backward(*loss.sparse_grad(chosen, sparsity))
        grads = loss.dense_grad(chosen, sparsity).split(self._stride, dim=1)
        parts = [piece.backward(grad.contiguous()) for piece, grad in zip(self._pieces, grads, strict=True)]
        return torch.stack(parts).sum(dim=0)

    def sparse_backward(self, tokens: Tensor, grad: Tensor) -> Tensor:
        """From the gradient at some tokens' logits."""
        return embedding_bag(tokens, self._weight, mode="sum", per_sample_weights=grad.to(self._weight.dtype))


class Stack:
    @torch.no_grad()
    def __init__(self, lm: LanguageModel, linear: MakeLinear | None = None) -> None:
        """The blocks' products are by default the fastest exact ones."""
        model, config = lm.model, lm.model.config.get_text_config()
        family, decoder, head = FAMILIES[config.model_type], model.get_decoder(), model.get_output_embeddings()
        exact = fastest_products(model).linear
        self.device, self.dtype, self.depth = lm.device, head.weight.dtype, lm.depth
        self.embed = model.get_input_embeddings()
        self._rotary = decoder.rotary_emb
        self._blocks = [Block(block, layer, config, linear or exact) for layer, block in enumerate(find_blocks(model))]
        self.final_norm = RMSNorm(decoder.norm, config.rms_norm_eps, family.norm_offset)
        softcap = getattr(model.config, "final_logit_softcapping", None) if family.caps_logits else None
        self.head = Head(head, softcap, exact)

    def run(
        self,
        x: Tensor,
        positions: Tensor,
        attend: Attend,
        layers: range,
        added: Mapping[int, Tensor],
        rows: Tensor,
    ) -> Iterator[tuple[Tensor, Backward]]:
        """Each layer's output and backward pass. `added` has [row, hidden] by layer, and `rows` is each token's row."""
        ropes = {kind: self._rope(x, positions, kind) for kind in {block.rope_kind for block in self._blocks}}
        for layer in layers:
            block = self._blocks[layer]
            x, backward = block(x, ropes[block.rope_kind], attend)
            if layer in added:
                x += added[layer].index_select(0, rows)
            yield x, backward

    def _rope(self, x: Tensor, positions: Tensor, kind: str | None) -> Rope:
        """From the model's own module, whose tables hold each angle twice."""
        tables = self._rotary(x, positions[None], *([kind] if kind else []))
        return Rope(*(table[0, :, None, : table.shape[-1] // 2].float().contiguous() for table in tables))
