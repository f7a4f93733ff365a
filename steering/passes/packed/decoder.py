"""Decoding on the packed path.

No vector changes the lower blocks, which end at the first steered layer. So in those blocks, all rows with the same
tokens so far are computed as one, whatever their vectors. In the upper blocks, a prefix that the prompts of one vector
share is read once.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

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


class Step(NamedTuple):
    """The text in a slot of the cache, and its next token."""

    slot: int
    token: int


class LowerBlocks:
    """Runs the blocks up to `layer`. Their KV cache has one slot for each distinct text so far."""

    def __init__(self, stack: Stack, layer: int, prompts: Rows, room: int) -> None:
        self._stack = stack
        self._layer = layer
        texts = sorted({tuple(prompt) for prompt in prompts})
        self._cache = new_cache([len(text) for text in texts], len(prompts), room, stack)

        states: list[Tensor] = []
        for part in _prefills(texts, stack):
            batch = texts[part]
            packing = Packing.sharing(batch, [None] * len(batch), stack.device)
            attend = PackedAttention(packing, keep=partial(self._cache.fill, part.start), needs_backward=False)
            output = _prefix_states(stack, layer, packing.ids(batch), packing.position, attend)
            states += packing.split(output)

        slot_of_text = {text: slot for slot, text in enumerate(texts)}
        self._slot_of_row = {row: slot_of_text[tuple(prompt)] for row, prompt in enumerate(prompts)}
        self.prompt_states = [states[slot] for slot in self._slot_of_row.values()]

    def read(self, tokens: Mapping[int, int]) -> Tensor:
        """Return the output for one more token in each of these rows. The other rows are dropped."""
        step_of_row = {row: Step(self._slot_of_row[row], token) for row, token in tokens.items()}
        steps = _with_fewest_moves(list(dict.fromkeys(step_of_row.values())))
        self._cache.keep([step.slot for step in steps])

        ids = torch.tensor([step.token for step in steps], device=self._stack.device)
        output = _prefix_states(self._stack, self._layer, ids, self._cache.positions, self._cache.attend)
        self._cache.advance()

        slot_of_step = {step: slot for slot, step in enumerate(steps)}
        self._slot_of_row = {row: slot_of_step[step] for row, step in step_of_row.items()}
        return output[list(self._slot_of_row.values())]


def _with_fewest_moves(steps: list[Step]) -> list[Step]:
    """Order the steps so that as many as possible keep their slot, since a move copies keys and values."""
    staying = {step.slot: step for step in steps if step.slot < len(steps)}
    moving = (step for step in steps if staying.get(step.slot) != step)
    return [staying[slot] if slot in staying else next(moving) for slot in range(len(steps))]


class PackedDecoder:
    name = "packed"

    def __init__(self, lm: LanguageModel) -> None:
        self._stack = Stack(lm, for_decoding=True)

    @without_cudnn_attention()
    def answer(
        self, prompts: Rows, layers: Sequence[int], vectors: Tensor, answers: Answers, answer_only: bool
    ) -> None:
        stack = self._stack
        groups = _vector_groups(vectors)

        def sharing_order(row: int) -> tuple[int, list[int]]:
            """Neighbours share a prefix. With `answer_only` it is unsteered, so they need not share a vector."""
            return 0 if answer_only else groups[row], list(prompts[row])

        live = sorted(range(len(prompts)), key=sharing_order)
        lower = LowerBlocks(stack, min(layers), prompts, answers.max_new_tokens)
        answers.add_states(range(len(prompts)), lower.prompt_states)
        upper_cache = new_cache([len(prompts[row]) for row in live], len(live), answers.max_new_tokens, stack)

        # The upper blocks read the prompts, which gives each answer its first token.
        for part in _prefills([prompts[row] for row in live], stack):
            rows = live[part]
            texts = [prompts[row] for row in rows]
            one_each = [1] * len(rows)
            packing, edit_rows = self._packed(texts, [groups[row] for row in rows], one_each, answer_only)
            attend = PackedAttention(packing, keep=partial(upper_cache.fill, part.start), needs_backward=False)
            edits = _edits_by_layer(layers, vectors[rows])
            x = packing.join([lower.prompt_states[row] for row in rows])
            x = self._final_states(x, packing.position, attend, edits, edit_rows)
            answers.extend(rows, stack.head.logits(x[packing.last(one_each)]))

        # Each step gives one more token to the rows that have not ended.
        while going := answers.going(live):
            upper_cache.keep(going)
            live = [live[slot] for slot in going]
            x = lower.read({row: answers.tokens[row][-1] for row in live})
            answers.add_states(live, x[:, None])
            edits = _edits_by_layer(layers, vectors[live])
            x = self._final_states(x, upper_cache.positions, upper_cache.attend, edits, upper_cache.rows)
            answers.extend(live, stack.head.logits(x))
            upper_cache.advance()

    @without_cudnn_attention()
    def cross_entropy(
        self, rows: Rows, targets: Rows, layers: Sequence[int], vectors: Tensor, answer_only: bool, states: States
    ) -> CrossEntropy:
        stack = self._stack
        target_counts = [len(target) for target in targets]
        packing, edit_rows = self._packed(rows, _vector_groups(vectors), target_counts, answer_only)
        attend = PackedAttention(packing, needs_backward=False)
        if states:
            x = packing.join([torch.cat(pieces)[: len(row)] for pieces, row in zip(states, rows, strict=True)])
        else:
            x = _prefix_states(stack, min(layers), packing.ids(rows), packing.position, attend)
        x = self._final_states(x, packing.position, attend, _edits_by_layer(layers, vectors), edit_rows)
        target_ids, _ = pack_rows(targets, x.device)
        return stack.head.cross_entropy(x[packing.last(target_counts)], target_ids)

    def _packed(
        self, rows: Rows, groups: Sequence[int], answer_counts: Sequence[int], answer_only: bool
    ) -> tuple[Packing, Tensor]:
        """Return the packing, and for each token its row of the edits.

        With `answer_only`, only the last `answer_counts` tokens of each row are steered.
        """
        if not answer_only:
            packing = Packing.sharing(rows, groups, self._stack.device)
            return packing, packing.row

        # Only the steered tokens are marked with their group, so all groups share the others.
        marked_rows = []
        for row, group, count in zip(rows, groups, answer_counts, strict=True):
            steered = [(token, group) for token in row[-count:]]
            marked_rows.append([*row[:-count], *steered])
        packing = Packing.sharing(marked_rows, [None] * len(rows), self._stack.device)

        row_of_zeros = len(rows)
        edit_rows = torch.full_like(packing.row, row_of_zeros)
        steered_tokens = packing.last(answer_counts)
        edit_rows[steered_tokens] = packing.row[steered_tokens]
        return packing, edit_rows

    def _final_states(
        self, x: Tensor, positions: Tensor, attend: Attend, edits: Mapping[int, Tensor], edit_rows: Tensor
    ) -> Tensor:
        """Run the upper blocks and the final norm on the first steered layer's unsteered output."""
        stack = self._stack
        first_layer = min(edits)
        x = edited(x, edits[first_layer].index_select(0, edit_rows))
        for output, _ in stack.run(x, positions, attend, range(first_layer + 1, stack.depth), edits, edit_rows):
            x = output
        normed, _ = stack.final_norm(x)
        return normed


def _edits_by_layer(layers: Sequence[int], vectors: Tensor) -> dict[int, Tensor]:
    """Return [row, hidden] for each layer, with a last row of zeros for the unsteered tokens."""
    with_zeros = torch.cat([vectors, torch.zeros_like(vectors[:1])])
    return dict(zip(layers, with_zeros.unbind(1), strict=True))


def _prefix_states(stack: Stack, layer: int, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """Return the unsteered output of this layer."""
    x = stack.embed(ids)
    for output, _ in stack.run(x, positions, attend, range(layer + 1), {}, positions):
        x = output
    return x


def _prefills(rows: Rows, stack: Stack) -> list[slice]:
    """Cut the rows into the parts that are read together."""
    budget = PREFILL_BATCHES * BATCH_TOKENS[stack.device.type]
    longest = max(len(row) for row in rows)
    stride = max(1, budget // longest)
    return [slice(start, start + stride) for start in range(0, len(rows), stride)]


def _vector_groups(vectors: Tensor) -> list[int]:
    """Return a number for each row, which is the same for rows with the same vector."""
    _, groups = vectors.cpu().unique(dim=0, return_inverse=True)
    return groups.tolist()
