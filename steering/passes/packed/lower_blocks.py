"""The blocks up to the first steered layer, while answers are decoded.

No vector changes them. So all rows with the same tokens so far are computed as one, whatever their vectors.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steering.passes.packed.attention import Attend, SharedPrefix
from steering.passes.packed.kv_cache import new_cache
from steering.passes.packed.stack import Stack
from steering.passes.packing import Packing


class Step(NamedTuple):
    """The text in a slot of the cache, and its next token if it reads one."""

    slot: int
    token: int | None = None


class LowerBlocks:
    """Runs the blocks up to `layer`. Their KV cache has one slot for each distinct text so far."""

    def __init__(self, stack: Stack, layer: int, prefix_ids: Sequence[int], slot_count: int, longest_text: int) -> None:
        """Read the tokens that every prompt begins with."""
        self._stack = stack
        self._layer = layer
        prefix = SharedPrefix(len(prefix_ids))
        self.shared_prefix_output: list[Tensor] = []  # in one piece or none
        if prefix_ids:
            packing = Packing([prefix.length], stack.device)
            ids = packing.ids([prefix_ids])
            self.shared_prefix_output.append(lower_output(stack, layer, ids, packing.position, prefix.reader(packing)))
        self._cache = new_cache(slot_count, longest_text - prefix.length, stack, prefix)
        self._slot_of_row: dict[int, int] = {}

    def join(self, prompts: Mapping[int, Sequence[int]], staying: Iterable[int]) -> dict[int, list[Tensor]]:
        """Drop all rows but those `staying`, and read the new rows' prompts. Return each one's output, in pieces."""
        cache = self._cache
        prefix_length = cache.prefix.length
        self._rearrange({row: Step(self._slot_of_row[row]) for row in staying})
        text_of_row = {row: tuple(prompt[prefix_length:]) for row, prompt in prompts.items()}
        texts = sorted(set(text_of_row.values()))
        slot_of_text = {text: slot for slot, text in enumerate(texts, len(cache))}
        self._slot_of_row |= {row: slot_of_text[text] for row, text in text_of_row.items()}

        outputs: dict[tuple[int, ...], Tensor] = {}
        for part in cache.prefills(texts):
            batch = texts[part]
            packing = Packing.sharing(batch, [None] * len(batch), self._stack.device)
            positions = prefix_length + packing.position
            output = lower_output(self._stack, self._layer, packing.ids(batch), positions, cache.join(packing))
            outputs.update(zip(batch, packing.split(output), strict=True))
        return {row: [*self.shared_prefix_output, outputs[text]] for row, text in text_of_row.items()}

    def read(self, tokens: Mapping[int, int]) -> Tensor:
        """Return the output for one more token in each of these rows. The other rows are dropped."""
        cache = self._cache
        steps = self._rearrange({row: Step(self._slot_of_row[row], token) for row, token in tokens.items()})
        ids = torch.tensor([step.token for step in steps], device=self._stack.device)
        output = lower_output(self._stack, self._layer, ids, cache.positions, cache.attend)
        cache.advance()
        return output[list(self._slot_of_row.values())]

    def _rearrange(self, step_of_row: Mapping[int, Step]) -> list[Step]:
        """Give each distinct step a slot of its own, and return the steps by slot."""
        steps = _with_fewest_moves(list(dict.fromkeys(step_of_row.values())))
        self._cache.keep([step.slot for step in steps])
        slot_of_step = {step: slot for slot, step in enumerate(steps)}
        self._slot_of_row = {row: slot_of_step[step] for row, step in step_of_row.items()}
        return steps


def lower_output(stack: Stack, layer: int, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """Return the unsteered output of this layer."""
    x = stack.embed(ids)
    for output, _ in stack.run(x, positions, attend, range(layer + 1), {}, positions):
        x = output
    return x


def _with_fewest_moves(steps: list[Step]) -> list[Step]:
    """Order the steps so that as many as possible keep their slot, since a move copies keys and values."""
    staying = {step.slot: step for step in steps if step.slot < len(steps)}
    moving = (step for step in steps if staying.get(step.slot) != step)
    return [staying[slot] if slot in staying else next(moving) for slot in range(len(steps))]
