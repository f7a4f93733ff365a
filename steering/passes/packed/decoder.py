"""Decoding on the packed path. Prompts are read in one pass, and what they share under one vector is read once."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from steering.model.devices import without_cudnn_attention
from steering.model.language_model import LanguageModel
from steering.passes.answers import Answers
from steering.passes.batching import BATCH_TOKENS
from steering.passes.packed.attention import Attend, PackedAttention
from steering.passes.packed.kv_cache import PackedKVCache
from steering.passes.packed.stack import Keep, Stack
from steering.passes.packing import Packing, Rows, pack_rows

PREFILL_BATCHES = 4  # a prefill takes so many batches of padded tokens, since most of those are shared


class PackedDecoder:
    name = "packed"

    def __init__(self, lm: LanguageModel, stack: Stack | None = None) -> None:
        self._stack = stack or Stack(lm)

    @without_cudnn_attention()
    def answer(
        self, prompts: Rows, layers: Sequence[int], vectors: Tensor, answers: Answers, answer_only: bool
    ) -> None:
        stack, groups = self._stack, vectors.cpu().unique(dim=0, return_inverse=True)[1].tolist()
        live = sorted(range(len(prompts)), key=lambda row: (0 if answer_only else groups[row], list(prompts[row])))
        vectors = torch.cat([vectors, torch.zeros_like(vectors[:1])]).to(stack.dtype)  # row -1 adds nothing

        def added(rows: list[int]) -> dict[int, Tensor]:
            return dict(zip(layers, vectors[[*rows, -1]].unbind(1), strict=True))

        def keeper(rows: list[int], split: Callable[[Tensor], Sequence[Tensor]]) -> Keep | None:
            return (lambda states: answers.add_states(rows, split(states))) if answers.keep_states else None

        lengths = [len(prompts[row]) for row in live]
        cache = PackedKVCache(lengths, answers.max_new_tokens, stack.dtype, stack.device)
        stride = max(1, PREFILL_BATCHES * BATCH_TOKENS[stack.device.type] // max(lengths))
        for start in range(0, len(live), stride):
            rows = live[start : start + stride]
            texts = [prompts[row] for row in rows]
            packing, owners = self._packed(texts, [groups[row] for row in rows], answer_only)
            attend = PackedAttention(packing, keep=partial(cache.fill, start))
            keep = keeper(rows, packing.split)
            x = self._final_states(packing.ids(texts), packing.position, attend, added(rows), owners, keep)
            answers.extend(rows, stack.head.logits(x[packing.last([1] * len(rows))]))

        while going := answers.going(live):
            cache.keep(going)
            live = [live[place] for place in going]
            ids = torch.tensor([answers.tokens[row][-1] for row in live], device=stack.device)
            keep = keeper(live, lambda states: states.split(1))
            x = self._final_states(ids, cache.positions, cache.attend, added(live), cache.rows, keep)
            answers.extend(live, stack.head.logits(x))
            cache.advance()

    def losses(self, prompt: Sequence[int], answers: Rows) -> list[float]:
        stack, rows = self._stack, [[*prompt, *answer[:-1]] for answer in answers]
        packing = Packing.sharing(rows, [None] * len(rows), stack.device)
        x = self._final_states(packing.ids(rows), packing.position, PackedAttention(packing), {}, packing.row)
        targets, by_answer = pack_rows(answers, stack.device)
        sums = by_answer.sum_rows(stack.head.cross_entropy(x[packing.last(by_answer.lengths)], targets).losses)
        return [total / length for total, length in zip(sums.tolist(), by_answer.lengths, strict=True)]

    def _packed(self, prompts: Rows, groups: Sequence[int], answer_only: bool) -> tuple[Packing, Tensor]:
        """With each token's row of vectors. Unsteered tokens have the row after the last, and all groups share them."""
        if not answer_only:
            packing = Packing.sharing(prompts, groups, self._stack.device)
            return packing, packing.row
        marked = [[*prompt[:-1], (prompt[-1], group)] for prompt, group in zip(prompts, groups, strict=True)]
        packing = Packing.sharing(marked, [None] * len(prompts), self._stack.device)
        last = packing.last([1] * len(prompts))
        return packing, torch.full_like(packing.row, len(prompts)).index_put_((last,), packing.row[last])

    def _final_states(
        self,
        ids: Tensor,
        positions: Tensor,
        attend: Attend,
        added: Mapping[int, Tensor],
        rows: Tensor,
        keep: Keep | None = None,
    ) -> Tensor:
        stack = self._stack
        steps = stack.run(stack.embed(ids), positions, attend, range(stack.depth), added, rows, keep)
        [(x, _)] = deque(steps, maxlen=1)
        return stack.final_norm(x)[0]
