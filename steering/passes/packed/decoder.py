"""Decoding on the packed path.

No vector changes the lower blocks, up to the first steered layer. So there all rows with the same tokens so far are one
row, whatever their vectors. Above, what the prompts of one vector have in common is read once.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from steering.model.devices import without_cudnn_attention
from steering.model.edits import edited
from steering.model.language_model import LanguageModel
from steering.passes.answers import Answers, States
from steering.passes.batching import BATCH_TOKENS
from steering.passes.cross_entropy import CrossEntropy
from steering.passes.packed.attention import Attend, PackedAttention
from steering.passes.packed.kv_cache import new_cache
from steering.passes.packed.stack import Stack
from steering.passes.packing import Packing, Rows, pack_rows

PREFILL_BATCHES = 4  # a prefill takes so many batches of padded tokens, since most of those are shared


class LowerBlocks:
    """The blocks up to `layer`, with a row of their cache for each distinct text so far."""

    def __init__(self, stack: Stack, layer: int, prompts: Rows, room: int) -> None:
        distinct = sorted(set(map(tuple, prompts)))
        self._stack, self._layer = stack, layer
        self._cache = new_cache(list(map(len, distinct)), len(prompts), room, stack)
        states: list[Tensor] = []
        for part in _prefills(distinct, stack):
            packing = Packing.sharing(texts := distinct[part], [None] * len(texts), stack.device)
            attend = PackedAttention(packing, keep=partial(self._cache.fill, part.start), needs_backward=False)
            states += packing.split(_prefix_states(stack, layer, packing.ids(texts), packing.position, attend))
        places = {text: place for place, text in enumerate(distinct)}
        self._places = {row: places[tuple(prompt)] for row, prompt in enumerate(prompts)}
        self.prompt_states = [states[place] for place in self._places.values()]

    def read(self, tokens: Mapping[int, int]) -> Tensor:
        """The output for one more token in each of these rows. The other rows are dropped."""
        steps = {row: (self._places[row], token) for row, token in tokens.items()}
        distinct = dict.fromkeys(steps.values())
        staying = {step[0]: step for step in distinct if step[0] < len(distinct)}
        moving = (step for step in distinct if staying.get(step[0]) != step)
        order = [staying.get(place) or next(moving) for place in range(len(distinct))]
        self._cache.keep([before for before, _ in order])
        ids = torch.tensor([token for _, token in order], device=self._stack.device)
        output = _prefix_states(self._stack, self._layer, ids, self._cache.positions, self._cache.attend)
        self._cache.advance()
        places = {step: place for place, step in enumerate(order)}
        self._places = {row: places[step] for row, step in steps.items()}
        return output[list(self._places.values())]


class PackedDecoder:
    name = "packed"

    def __init__(self, lm: LanguageModel) -> None:
        self._stack = Stack(lm, for_decoding=True)

    @without_cudnn_attention()
    def answer(
        self, prompts: Rows, layers: Sequence[int], vectors: Tensor, answers: Answers, answer_only: bool
    ) -> None:
        stack, groups = self._stack, _groups(vectors)
        live = sorted(range(len(prompts)), key=lambda row: (0 if answer_only else groups[row], list(prompts[row])))
        lower = LowerBlocks(stack, min(layers), prompts, answers.max_new_tokens)
        upper = new_cache([len(prompts[row]) for row in live], len(live), answers.max_new_tokens, stack)
        answers.add_states(range(len(prompts)), lower.prompt_states)
        for part in _prefills([prompts[row] for row in live], stack):
            rows = live[part]
            texts, ones = [prompts[row] for row in rows], [1] * len(rows)
            packing, owners = self._packed(texts, [groups[row] for row in rows], ones, answer_only)
            attend = PackedAttention(packing, keep=partial(upper.fill, part.start), needs_backward=False)
            x = packing.join([lower.prompt_states[row] for row in rows])
            x = self._final_states(x, packing.position, attend, self._added(layers, vectors[rows]), owners)
            answers.extend(rows, stack.head.logits(x[packing.last(ones)]))

        while going := answers.going(live):
            upper.keep(going)
            live = [live[place] for place in going]
            x = lower.read({row: answers.tokens[row][-1] for row in live})
            answers.add_states(live, x[:, None])
            x = self._final_states(x, upper.positions, upper.attend, self._added(layers, vectors[live]), upper.rows)
            answers.extend(live, stack.head.logits(x))
            upper.advance()

    @without_cudnn_attention()
    def cross_entropy(
        self, rows: Rows, targets: Rows, layers: Sequence[int], vectors: Tensor, answer_only: bool, states: States
    ) -> CrossEntropy:
        stack, counts, added = self._stack, list(map(len, targets)), self._added(layers, vectors)
        packing, owners = self._packed(rows, _groups(vectors), counts, answer_only)
        attend = PackedAttention(packing, needs_backward=False)
        if states:
            x = packing.join([torch.cat(own)[: len(row)] for own, row in zip(states, rows, strict=True)])
        else:
            x = _prefix_states(stack, min(layers), packing.ids(rows), packing.position, attend)
        x = self._final_states(x, packing.position, attend, added, owners)
        return stack.head.cross_entropy(x[packing.last(counts)], pack_rows(targets, x.device)[0])

    def _packed(
        self, rows: Rows, groups: Sequence[int], counts: Sequence[int], answer_only: bool
    ) -> tuple[Packing, Tensor]:
        """The packing, and each token's row of `_added`. `answer_only` steers only a row's last `count` tokens."""
        if not answer_only:
            packing = Packing.sharing(rows, groups, self._stack.device)
            return packing, packing.row
        # Only the steered tokens are marked with their group, so all groups share the others.
        marked = [
            [*row[:-count], *((token, group) for token in row[-count:])]
            for row, group, count in zip(rows, groups, counts, strict=True)
        ]
        packing = Packing.sharing(marked, [None] * len(rows), self._stack.device)
        last = packing.last(counts)
        return packing, torch.full_like(packing.row, len(rows)).index_put_((last,), packing.row[last])

    def _added(self, layers: Sequence[int], vectors: Tensor) -> dict[int, Tensor]:
        """By layer, [row, hidden], with a last row of zeros for the unsteered tokens."""
        with_zeros = torch.cat([vectors, torch.zeros_like(vectors[:1])])
        return dict(zip(layers, with_zeros.unbind(1), strict=True))

    def _final_states(
        self, x: Tensor, positions: Tensor, attend: Attend, added: Mapping[int, Tensor], rows: Tensor
    ) -> Tensor:
        """From prefix states: the first steered layer's output, before anything is added."""
        stack, first = self._stack, min(added)
        x = edited(x, added[first].index_select(0, rows))
        for output, _ in stack.run(x, positions, attend, range(first + 1, stack.depth), added, rows):
            x = output
        return stack.final_norm(x)[0]


def _prefix_states(stack: Stack, layer: int, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """The unsteered output of this layer."""
    [(output, _)] = deque(stack.run(stack.embed(ids), positions, attend, range(layer + 1), {}, positions), maxlen=1)
    return output


def _prefills(rows: Rows, stack: Stack) -> list[slice]:
    stride = max(1, PREFILL_BATCHES * BATCH_TOKENS[stack.device.type] // max(map(len, rows)))
    return [slice(start, start + stride) for start in range(0, len(rows), stride)]


def _groups(vectors: Tensor) -> list[int]:
    """A number for each row, which is the same for rows with the same vector."""
    return vectors.cpu().unique(dim=0, return_inverse=True)[1].tolist()
