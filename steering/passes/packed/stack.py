"""A model's embedding, blocks and head, on packed tokens. Training, recording and decoding all run on this."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from steering.model.architecture import find_blocks
from steering.model.edits import change
from steering.model.language_model import LanguageModel
from steering.passes.head import Head
from steering.passes.linear import MakeLinear
from steering.passes.packed.attention import Attend, Rope
from steering.passes.packed.block import Backward, Block, RMSNorm
from steering.passes.packed.families import FAMILIES
from steering.passes.products import fastest_products


class Stack:
    @torch.no_grad()
    def __init__(self, lm: LanguageModel, linear: MakeLinear | None = None, *, prepacks: bool = True) -> None:
        """`linear` makes the blocks' matrix products. By default they are the fastest exact ones."""
        model = lm.model
        config = model.config.get_text_config()
        family = FAMILIES[config.model_type]
        decoder = model.get_decoder()
        head = model.get_output_embeddings()
        exact_linear = fastest_products(model, prepacks=prepacks).linear
        block_linear = linear or exact_linear

        self.device = lm.device
        self.dtype = head.weight.dtype
        self.depth = lm.depth
        self.embed = model.get_input_embeddings()
        self._rotary = decoder.rotary_emb
        self._blocks = [Block(block, layer, config, block_linear) for layer, block in enumerate(find_blocks(model))]
        self.final_norm = RMSNorm(decoder.norm, config.rms_norm_eps, family.norm_offset)
        softcap = getattr(model.config, "final_logit_softcapping", None) if family.caps_logits else None
        self.head = Head(head, softcap, exact_linear)

    def run(
        self,
        x: Tensor,
        positions: Tensor,
        attend: Attend,
        layers: range,
        added: Mapping[int, Tensor],
        rows: Tensor,
    ) -> Iterator[tuple[Tensor, Backward]]:
        """Yield each layer's output and backward pass.

        `added` has the steering vectors, [row, hidden], by layer. `rows` gives each token's row in them.
        """
        rope_kinds = {block.rope_kind for block in self._blocks}
        ropes = {kind: self._rope(x, positions, kind) for kind in rope_kinds}
        for layer in layers:
            block = self._blocks[layer]
            x, backward = block(x, ropes[block.rope_kind], attend)
            if layer in added:
                x += change(x, added[layer].index_select(0, rows))
            yield x, backward

    def _rope(self, x: Tensor, positions: Tensor, kind: str | None) -> Rope:
        """Return the RoPE tables from the model's own module. That holds each angle twice, so half is taken."""
        tables = self._rotary(x, positions[None], kind) if kind else self._rotary(x, positions[None])
        cos, sin = (table[0, :, None, : table.shape[-1] // 2].float().contiguous() for table in tables)
        return Rope(cos, sin)
