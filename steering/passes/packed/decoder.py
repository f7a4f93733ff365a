"""Decoding on the packed path, with continuous batching: a row that ends gives its slot to one that waits.

A long prefix of all prompts is read and stored once. Rows that join together share their other common tokens too, in
the lower blocks whatever their vectors, and in the upper blocks if they have the same vector.
"""

from collections import deque
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from steering.model.devices import without_cudnn_attention
from steering.model.edits import edited
from steering.model.language_model import LanguageModel
from steering.passes.answers import Answers, States
from steering.passes.batching import LONG_PROMPT, decoding_slots
from steering.passes.cross_entropy import CrossEntropy
from steering.passes.packed.attention import Attend, PackedAttention, SharedPrefix
from steering.passes.packed.kv_cache import new_cache
from steering.passes.packed.lower_blocks import LowerBlocks, lower_output
from steering.passes.packed.stack import Stack
from steering.passes.packing import Packing, Rows, pack_rows

JOINING_SHARE = 1 / 8  # Rows join once this share of the slots is free, since reading their prompts is a pass.


class PackedDecoder:
    name = "packed"

    def __init__(self, lm: LanguageModel, *, prepacks: bool = True) -> None:
        self._lm = lm
        self._stack = Stack(lm, prepacks=prepacks)

    @without_cudnn_attention()
    def answer(
        self, prompts: Rows, layers: Sequence[int], vectors: Tensor, answers: Answers, answer_only: bool
    ) -> None:
        batch = RunningBatch(self._lm, self._stack, prompts, layers, vectors, answers, answer_only)
        waiting = deque(range(len(prompts)))
        while waiting or batch.rows:
            free_slots = batch.slot_count - len(batch.rows)
            joining = min(free_slots, len(waiting))
            is_worth_a_pass = joining == len(waiting) or joining >= JOINING_SHARE * batch.slot_count
            if joining and is_worth_a_pass:
                batch.join([waiting.popleft() for _ in range(joining)])
            else:
                batch.step()
            batch.drop_ended()

    @without_cudnn_attention()
    def cross_entropy(
        self, rows: Rows, targets: Rows, layers: Sequence[int], vectors: Tensor, answer_only: bool, states: States
    ) -> CrossEntropy:
        stack = self._stack
        target_counts = [len(target) for target in targets]
        packing, edit_rows = _packed(rows, _vector_groups(vectors), target_counts, answer_only, stack.device)
        attend = PackedAttention(packing, needs_backward=False)
        if states:
            x = packing.join([torch.cat(pieces)[: len(row)] for pieces, row in zip(states, rows, strict=True)])
        else:
            x = lower_output(stack, min(layers), packing.ids(rows), packing.position, attend)
        x = _upper_output(stack, x, packing.position, attend, _edits_by_layer(layers, vectors), edit_rows)
        target_ids, _ = pack_rows(targets, x.device)
        return stack.head.cross_entropy(x[packing.last(target_counts)], target_ids)


class RunningBatch:
    """The rows that are being decoded. A row is known by its index in `prompts`."""

    def __init__(
        self,
        lm: LanguageModel,
        stack: Stack,
        prompts: Rows,
        layers: Sequence[int],
        vectors: Tensor,
        answers: Answers,
        answer_only: bool,
    ) -> None:
        self._stack = stack
        self._prompts = prompts
        self._layers = layers
        self._vectors = vectors
        self._answers = answers
        self._answer_only = answer_only
        self._groups = _vector_groups(vectors)
        self.rows: list[int] = []  # by slot

        prefix_ids = _long_shared_prefix(prompts)
        is_steered_alike = answer_only or len(set(self._groups)) == 1
        upper_prefix = SharedPrefix(len(prefix_ids) if is_steered_alike else 0)
        longest_text = max(map(len, prompts)) + answers.max_new_tokens
        slot_positions = longest_text - upper_prefix.length
        self.slot_count = min(answers.rows_at_a_time, decoding_slots(lm, slot_positions))
        self._lower = LowerBlocks(stack, min(layers), prefix_ids, self.slot_count, longest_text)
        self._upper_cache = new_cache(self.slot_count, slot_positions, stack, upper_prefix)
        if upper_prefix.length:
            self._read_prefix(upper_prefix)

    def join(self, new_rows: list[int]) -> None:
        """Read these rows' prompts, which gives each answer its first token."""
        stack = self._stack
        cache = self._upper_cache
        skipped = cache.prefix.length
        lower_states = self._lower.join({row: self._prompts[row] for row in new_rows}, staying=self.rows)
        new_rows = sorted(new_rows, key=self._sharing_order)
        self.rows += new_rows
        texts = [self._prompts[row][skipped:] for row in new_rows]

        for part in cache.prefills(texts):
            rows = new_rows[part]
            one_each = [1] * len(rows)
            groups = [self._groups[row] for row in rows]
            packing, edit_rows = _packed(texts[part], groups, one_each, self._answer_only, stack.device)
            edits = _edits_by_layer(self._layers, self._vectors[rows])
            x = packing.join([torch.cat(lower_states[row])[skipped:] for row in rows])
            x = _upper_output(stack, x, skipped + packing.position, cache.join(packing), edits, edit_rows)
            for row in rows:
                self._answers.add_states(row, lower_states[row])
            self._answers.extend(rows, stack.head.logits(x[packing.last(one_each)]))

    def step(self) -> None:
        """Give each row one more token."""
        answers = self._answers
        cache = self._upper_cache
        x = self._lower.read({row: answers.tokens[row][-1] for row in self.rows})
        for row, state in zip(self.rows, x[:, None], strict=True):
            answers.add_states(row, [state])
        edits = _edits_by_layer(self._layers, self._vectors[self.rows])
        x = _upper_output(self._stack, x, cache.positions, cache.attend, edits, cache.slots)
        answers.extend(self.rows, self._stack.head.logits(x))
        cache.advance()

    def drop_ended(self) -> None:
        """The last rows fill the gaps that ended rows leave, so that as few rows as possible move in the cache."""
        unfinished = [slot for slot, row in enumerate(self.rows) if row not in self._answers.ended]
        count = len(unfinished)
        to_move = [slot for slot in unfinished if slot >= count]
        slots = [to_move.pop() if self.rows[slot] in self._answers.ended else slot for slot in range(count)]
        self._upper_cache.keep(slots)
        self.rows = [self.rows[slot] for slot in slots]

    def _read_prefix(self, prefix: SharedPrefix) -> None:
        packing = Packing([prefix.length], self._stack.device)
        vector = torch.zeros_like(self._vectors[:1]) if self._answer_only else self._vectors[:1]
        edits = _edits_by_layer(self._layers, vector)
        [x] = self._lower.shared_prefix_output
        _upper_output(self._stack, x, packing.position, prefix.reader(packing), edits, packing.row)

    def _sharing_order(self, row: int) -> tuple[int, list[int]]:
        """Neighbours share tokens. With `answer_only` those are unsteered, so they need not share a vector."""
        return 0 if self._answer_only else self._groups[row], list(self._prompts[row])


def _long_shared_prefix(prompts: Rows) -> list[int]:
    """Return the tokens that all prompts begin with, if they are many. A prompt's last token stays its own."""
    shared = []
    for tokens in zip(*(prompt[:-1] for prompt in prompts), strict=False):
        if len(set(tokens)) > 1:
            break
        shared.append(tokens[0])
    is_worth_sharing = len(prompts) > 1 and len(shared) > LONG_PROMPT
    return shared if is_worth_sharing else []


def _packed(
    rows: Rows, groups: Sequence[int], answer_counts: Sequence[int], answer_only: bool, device: torch.device
) -> tuple[Packing, Tensor]:
    """Return the packing, and for each token its row of the edits.

    With `answer_only`, only the last `answer_counts` tokens of each row are steered.
    """
    if not answer_only:
        packing = Packing.sharing(rows, groups, device)
        return packing, packing.row

    # Only the steered tokens are marked with their group, so all groups share the others.
    marked_rows = []
    for row, group, count in zip(rows, groups, answer_counts, strict=True):
        steered = [(token, group) for token in row[-count:]]
        marked_rows.append([*row[:-count], *steered])
    packing = Packing.sharing(marked_rows, [None] * len(rows), device)

    row_of_zeros = len(rows)
    edit_rows = torch.full_like(packing.row, row_of_zeros)
    steered_tokens = packing.last(answer_counts)
    edit_rows[steered_tokens] = packing.row[steered_tokens]
    return packing, edit_rows


def _upper_output(
    stack: Stack, x: Tensor, positions: Tensor, attend: Attend, edits: Mapping[int, Tensor], edit_rows: Tensor
) -> Tensor:
    """Run the upper blocks and the final norm on the first steered layer's unsteered output."""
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


def _vector_groups(vectors: Tensor) -> list[int]:
    """Return a number for each row, which is the same for rows with the same vector."""
    keys = [vector.tobytes() for vector in vectors.float().cpu().numpy()]
    number_of_key = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return [number_of_key[key] for key in keys]
