"""The fused blocks and head, put together behind the interface of `steering.passes`."""

from collections.abc import Sequence

import psutil
import torch
from torch import Tensor

from steering.model.architecture import find_blocks, is_plain_llama
from steering.model.language_model import MAX_SENTENCE_TOKENS, LanguageModel
from steering.passes.packed.block import Block, Saved, only
from steering.passes.packed.head import Head
from steering.passes.packed.norm import normalise, normalise_backward
from steering.passes.packing import Packing, Rows, TokenScores, pack_rows

MAX_POSITIONS = MAX_SENTENCE_TOKENS + 16  # with room for any start context
CPU = torch.device("cpu")


class PackedModel:
    @staticmethod
    def fits(lm: LanguageModel) -> bool:
        """The laid-out weights are copies, and take up to twice the model's memory again."""
        weights = list(lm.model.parameters())
        is_whole = all(w.is_cpu and w.dtype == torch.float32 and w.numel() for w in weights)  # sharded ones are empty
        has_room = 4 * sum(w.nbytes for w in weights) < psutil.virtual_memory().available
        return is_whole and has_room and is_plain_llama(lm.model, MAX_POSITIONS)

    @torch.no_grad()
    def __init__(self, lm: LanguageModel, layers: Sequence[int]) -> None:
        decoder, config = lm.model.get_decoder(), lm.model.config
        cos, sin = decoder.rotary_emb(torch.empty(0), torch.arange(MAX_POSITIONS)[None])
        rope = torch.complex(cos, sin)[0, :, : cos.shape[-1] // 2]
        self._layers, self._epsilon = layers, config.rms_norm_eps
        self._embedding, self._final_norm = lm.model.get_input_embeddings().weight, decoder.norm.weight
        self._blocks = [Block(block, config, rope) for block in find_blocks(lm.model)]
        self._head = Head(lm.model.get_output_embeddings().weight)

    @torch.no_grad()
    def residuals(self, rows: Rows) -> Sequence[Tensor]:
        return self._unsteered(rows, self._layers)

    @torch.no_grad()
    def prefix_states(self, rows: Rows) -> Sequence[Tensor]:
        return [row[:, 0] for row in self._unsteered(rows, self._layers[:1])]

    @torch.no_grad()
    def score(self, rows: Rows, prefix: Sequence[Tensor], vectors: Tensor, targets: Rows, cutoff: float) -> TokenScores:
        packing, counts = Packing([len(row) for row in rows], CPU), [len(row) for row in targets]
        first, added = self._layers[0], dict(zip(self._layers, vectors.unbind(1), strict=True))
        x, saved = torch.cat(list(prefix)), dict[int, Saved]()
        for layer in range(first, len(self._blocks)):
            if layer > first:
                x, saved[layer] = self._blocks[layer].forward(x, packing)
            if layer in added:
                x += added[layer].index_select(0, packing.row)
        normed, scale = normalise(x[packing.last(counts)], self._epsilon)
        target_ids, target_packing = pack_rows(targets, CPU)
        losses, is_first_choice, head_gradient = self._head.read(normed * self._final_norm, target_ids, cutoff)

        @torch.no_grad()
        def gradient(chosen: list[int]) -> Tensor:
            going, tokens = packing.only(chosen)
            _, own = target_packing.only(chosen)
            grad = torch.zeros(len(tokens), x.shape[1])
            grad[going.last([counts[row] for row in chosen])] = normalise_backward(
                head_gradient(own) * self._final_norm, normed[own], scale[own]
            )
            gradients = []
            for layer in reversed(range(first, len(self._blocks))):
                if layer in added:
                    gradients.append(going.pad_with_zeros(grad).sum(dim=1))
                if layer > first:
                    kept = only(saved.pop(layer), torch.tensor(chosen), tokens)
                    grad = self._blocks[layer].backward(grad, kept, going)
            return torch.stack(gradients[::-1], dim=1)

        return TokenScores(losses, is_first_choice, gradient)

    def _unsteered(self, rows: Rows, layers: Sequence[int]) -> Sequence[Tensor]:
        ids, packing = pack_rows(rows, CPU)
        x, outputs = self._embedding[ids], []
        for layer, block in enumerate(self._blocks[: layers[-1] + 1]):
            x, _ = block.forward(x, packing)
            if layer in layers:
                outputs.append(x)
        return torch.stack(outputs, dim=1).split(packing.lengths)
