"""What stylevec is measured against. These loops use plain torch and transformers, and none of the engine."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from steering.model.architecture import find_blocks, hidden_of, width, with_hidden


class Attempt(NamedTuple):
    loss: float
    exact: bool
    steps: int
    vector: Tensor


@contextmanager
def steered(model: Any, layers: Sequence[int], vector: Tensor) -> Iterator[None]:
    with ExitStack() as handles:
        for index, layer in enumerate(layers):

            def add(_block: Any, _inputs: Any, output: Any, index: int = index) -> Any:
                return with_hidden(output, hidden_of(output) + vector[index].to(model.dtype))

            handles.enter_context(find_blocks(model)[layer].register_forward_hook(add))
        yield


def plain_score(
    model: Any, layers: Sequence[int], start_ids: Sequence[int], token_ids: list[int], vector: Tensor
) -> tuple[Tensor, bool]:
    """Return a sentence's loss, and whether it is reproduced exactly, from a teacher-forced pass of the whole model."""
    targets = torch.tensor(token_ids, device=model.device)
    inputs = torch.tensor([[*start_ids, *token_ids[:-1]]], device=model.device)
    with steered(model, layers, vector):
        output = model(inputs, use_cache=False)
    logits = output.logits[0, len(start_ids) - 1 :].float()
    loss = cross_entropy(logits, targets, reduction="sum")
    is_exact = bool((logits.argmax(dim=-1) == targets).all())
    return loss, is_exact


def plain_loop(
    model: Any,
    layers: Sequence[int],
    start_ids: Sequence[int],
    token_ids: list[int],
    max_loss: float,
    max_steps: int,
    step: float = 1.0,
    betas: tuple[float, float] = (0.5, 0.9),
) -> Attempt:
    """Train one sentence's vector in a well-tuned loop, with stylevec's stopping rule."""
    vector = torch.zeros(len(layers), width(model.config), device=model.device, requires_grad=True)
    optimiser = torch.optim.Adam([vector], lr=step, betas=betas)
    steps = 0
    while True:
        loss, exact = plain_score(model, layers, start_ids, token_ids, vector)
        if (exact and loss < max_loss) or steps == max_steps:
            return Attempt(loss.item(), exact, steps, vector.detach())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        steps += 1


def paper_steps(model: Any, layers: Sequence[int], first_token: int, token_ids: list[int], steps: int) -> None:
    """Take steps of the paper's procedure: from BOS, a forward pass for each token, feeding back the model's choice."""
    vector = torch.empty(len(layers), width(model.config), device=model.device)
    torch.nn.init.xavier_normal_(vector).requires_grad_()
    optimiser = torch.optim.Adam([vector], lr=0.01)
    # The cache's name depends on the version of transformers.
    cache_name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
    with steered(model, layers, vector):
        for _ in range(steps):
            token = torch.tensor([[first_token]], device=model.device)
            cache = None
            losses = []
            for target in torch.tensor(token_ids, device=model.device):
                output = model(token, use_cache=True, **{cache_name: cache})
                token = output.logits.argmax(dim=-1)
                cache = output[cache_name]
                losses.append(cross_entropy(output.logits[0, 0].float(), target))
            torch.stack(losses).sum().backward()
            optimiser.step()
