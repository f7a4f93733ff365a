"""Reading and changing the residual stream, through hooks that always come off."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from steering.errors import InputError
from steering.model.architecture import find_blocks, hidden_of, input_device, streams_of, with_hidden


class _SeenEnough(Exception):
    """Ends a forward pass early."""


@contextmanager
def hooked(model: Any, hooks: Mapping[int, Callable[[Any], Any]]) -> Iterator[None]:
    """Pass each layer's raw output through its hook, which returns a new output or None."""
    blocks = find_blocks(model)
    with ExitStack() as handles:
        for layer, hook in hooks.items():
            handles.enter_context(blocks[layer].register_forward_hook(lambda _, __, output, hook=hook: hook(output)))
        yield


@contextmanager
def adding(model: Any, layers: Sequence[int], vectors: Tensor, *, answer_only: bool = False) -> Iterator[None]:
    """Add `vectors`, [layer, hidden] or [row, layer, hidden], to those layers.

    That is at every position, or with `answer_only` at those from which `generate` chooses a token.
    """
    answer = _Answer()

    def add(vector: Tensor, output: Any) -> Any:
        hidden = hidden_of(output).clone()
        streams = streams_of(hidden, model.config)
        rows, positions = streams.shape[:2]
        first = positions - answer.positions if answer_only else 0
        streams[:, first:].add_(_for_each_row(vector.to(hidden), rows)[..., None, None, :])
        return with_hidden(output, hidden)

    with ExitStack() as hooks:
        if answer_only:
            hooks.enter_context(
                model.get_input_embeddings().register_forward_pre_hook(lambda _, args: answer.see(*args))
            )
        adders = {layer: partial(add, vector) for layer, vector in zip(layers, vectors.unbind(-2), strict=True)}
        hooks.enter_context(hooked(model, adders))
        yield


def _for_each_row(vector: Tensor, rows: int) -> Tensor:
    if vector.ndim == 1 or len(vector) == rows:
        return vector
    if rows % len(vector):
        raise InputError(f"There are {len(vector)} strengths for a batch of {rows}. Give one, or one for each row.")
    return vector.repeat_interleave(rows // len(vector), dim=0)  # as `generate` repeats rows for beams and samples


class _Answer:
    """How many of a pass's last positions choose the answer: one with a cache, and one more each pass without."""

    def __init__(self) -> None:
        self.positions = 0
        self._prompt = torch.empty(0, 0)

    def see(self, ids: Tensor) -> None:
        length = self._prompt.shape[1]
        if not (length and ids.shape[1] == length + self.positions and torch.equal(ids[:, :length], self._prompt)):
            self._prompt, self.positions = ids, 0
        self.positions += 1


@torch.no_grad()
def block_outputs(model: Any, ids: Tensor, layers: Sequence[int]) -> list[Any]:
    """The raw outputs of these blocks, given in ascending order. Nothing above the last one runs."""
    outputs: list[Any] = []

    def keep(output: Any) -> None:
        outputs.append(output)
        if len(outputs) == len(layers):
            raise _SeenEnough

    with hooked(model, dict.fromkeys(layers, keep)), suppress(_SeenEnough):
        model(input_ids=ids, use_cache=False)
    if len(outputs) < len(layers):
        raise InputError(f"This model skips one of the blocks {list(layers)} when it reads text. Choose other layers.")
    return outputs


def residuals(model: Any, ids: Tensor, layers: Sequence[int]) -> Tensor:
    """The residual stream at these layers, as fp32 [row, position, layer, hidden]."""
    return stack_residuals(model, block_outputs(model, ids, layers))


def stack_residuals(model: Any, outputs: Sequence[Any]) -> Tensor:
    """`residuals`, from the blocks' raw outputs."""
    streams = (streams_of(hidden_of(output), model.config) for output in outputs)
    return torch.stack([stream.to(input_device(model), torch.float32).mean(dim=2) for stream in streams], dim=2)
