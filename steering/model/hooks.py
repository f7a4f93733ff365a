"""Reading and changing the residual stream, through hooks that always come off."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steering.errors import InputError
from steering.model.architecture import find_blocks, hidden_of, input_device, streams_of
from steering.model.scope import Scope, replacing
from steering.model.steered import Steering


class _SeenEnough(Exception):
    """Ends a forward pass early."""


def adding(
    model: Any,
    layers: Sequence[int],
    vectors: Tensor,
    *,
    answer_only: bool = False,
    where: Tensor | None = None,
    signature: str | None = None,
) -> AbstractContextManager[None]:
    """Add `vectors`, [layer, hidden] or [row, layer, hidden], to those layers, by default at every position.

    `answer_only` steers the positions from which `generate` chooses a token. For a single forward pass, `where` is a
    mask of the positions to steer, [row, position].
    """
    return Steering(model, layers, vectors, answer_only, where, signature).entered()


def overriding(forwards: Mapping[nn.Module, Callable[..., Any]]) -> AbstractContextManager[None]:
    """Run these functions in place of the modules' own. The modules stay, since model code reads their attributes."""

    def dispatch(override: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        forward = override if scope.is_current() else original
        return forward(*args, **kwargs)

    @contextmanager
    def replaced() -> Iterator[None]:
        with ExitStack() as changes:
            for module, forward in forwards.items():
                changes.enter_context(replacing(module, "forward", partial(dispatch, forward, module.forward)))
            yield

    scope = Scope(replaced)
    return scope.entered()


@torch.no_grad()
def block_outputs(model: Any, ids: Tensor, layers: Sequence[int]) -> list[Any]:
    """Return the raw outputs of these blocks, which must be in ascending order. Nothing above the last one runs."""
    outputs: list[Any] = []

    def keep(_: Any, __: Any, output: Any) -> None:
        if scope.is_current():
            outputs.append(output)
            if len(outputs) == len(layers):
                raise _SeenEnough

    @contextmanager
    def hooked() -> Iterator[None]:
        with ExitStack() as handles:
            for layer in layers:
                handles.enter_context(find_blocks(model)[layer].register_forward_hook(keep))
            yield

    scope = Scope(hooked)
    with scope.entered(), suppress(_SeenEnough):
        model(input_ids=ids, use_cache=False)
    if len(outputs) < len(layers):
        raise InputError(f"This model skips one of the blocks {list(layers)} when it reads text. Choose other layers.")
    return outputs


def residuals(model: Any, ids: Tensor, layers: Sequence[int]) -> Tensor:
    """Return the residual stream at these layers, as fp32 [row, position, layer, hidden]."""
    return stack_residuals(model, block_outputs(model, ids, layers))


def stack_residuals(model: Any, outputs: Sequence[Any]) -> Tensor:
    """Return the residual stream in the blocks' raw outputs, as fp32 [row, position, layer, hidden]."""
    by_layer = []
    for output in outputs:
        streams = streams_of(hidden_of(output), model.config)
        by_layer.append(streams.to(input_device(model), torch.float32).mean(dim=2))
    return torch.stack(by_layer, dim=2)
