"""The update rule: Adam, with its own moments, step count and step size for each row."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from steering.noise import seeded_noise
from trainer.objective import Score
from trainer.plan import Plan

REGROWTH = 1.25  # a step that has backed off grows by this factor each time the loss falls
EPSILON = 1e-8


class TrainingState(NamedTuple):
    """All that training remembers. The first dimension is the row, and no row reads another's."""

    vector: Tensor  # [row, layer, hidden], as are the next three
    mean_gradient: Tensor
    mean_square: Tensor
    best_vector: Tensor
    best_loss: Tensor  # [row], as are the rest
    best_exact: Tensor
    last_loss: Tensor
    step_share: Tensor  # of the plan's step size
    steps: Tensor

    @classmethod
    def stacked(cls, states: Iterable["TrainingState"]) -> "TrainingState":
        return cls(*(torch.cat(parts) for parts in zip(*states, strict=True)))

    def only(self, rows: list[int] | slice) -> "TrainingState":
        return TrainingState(*(values[rows] for values in self))

    def to(self, device: torch.device | str) -> "TrainingState":
        return TrainingState(*(values.to(device) for values in self))


def initial_state(plan: Plan, text: str, width: int) -> TrainingState:
    """Return the state of one row before its first step."""
    zeros = torch.zeros(1, len(plan.layers), width)
    no_loss = torch.tensor([math.inf])
    vector = _random_start(plan.seed, text, zeros.shape) if plan.recipe.random_start else zeros
    return TrainingState(
        vector=vector,
        mean_gradient=zeros,
        mean_square=zeros,
        best_vector=vector,
        best_loss=no_loss,
        best_exact=torch.tensor([False]),
        last_loss=no_loss,
        step_share=torch.ones(1),
        steps=torch.tensor([0]),
    )


def update_best(plan: Plan, state: TrainingState, score: Score) -> tuple[TrainingState, Tensor]:
    """Keep each row's best vector so far. Return the new state, and which rows have ended, [row]."""
    loss = score.loss
    overflowed = ~loss.isfinite()
    solved = score.exact & ~overflowed & ((loss < plan.max_loss) | plan.recipe.stops_when_exact)
    better = solved | (loss < state.best_loss)
    state = state._replace(
        best_vector=torch.where(_per_row(better), state.vector, state.best_vector),
        best_loss=torch.where(better, loss, state.best_loss).masked_fill(overflowed, math.inf),
        best_exact=torch.where(better, score.exact, state.best_exact) & ~overflowed,
    )
    has_ended = solved | overflowed | (state.steps >= plan.max_steps)
    return state, has_ended


def adam_step(plan: Plan, state: TrainingState, loss: Tensor, gradient: Tensor) -> TrainingState:
    """Take one step in every row. A row's step shrinks when its loss rises, and grows back as the loss falls."""
    beta1, beta2 = plan.recipe.betas
    steps = state.steps + 1
    step_factor = torch.where(loss > state.last_loss, plan.recipe.back_off, REGROWTH)
    step_share = (state.step_share * step_factor).clamp(max=1)
    mean_gradient = state.mean_gradient.lerp(gradient, 1 - beta1)
    mean_square = state.mean_square.lerp(gradient.square(), 1 - beta2)
    unbiased_gradient = mean_gradient / _per_row(1 - beta1**steps)
    unbiased_square = mean_square / _per_row(1 - beta2**steps)
    direction = unbiased_gradient / (unbiased_square.sqrt() + EPSILON)
    step_size = _per_row(step_share) * gradient.new_tensor(plan.step_sizes)[:, None]
    return state._replace(
        vector=state.vector - step_size * direction,
        mean_gradient=mean_gradient,
        mean_square=mean_square,
        last_loss=loss,
        step_share=step_share,
        steps=steps,
    )


def _random_start(seed: int, text: str, shape: torch.Size) -> Tensor:
    """Return Xavier-normal noise for each layer. The text seeds it, so it is the same in any batch or worker."""
    return seeded_noise(shape, f"{seed}\t{text}") * math.sqrt(2 / (1 + shape[-1]))


def _per_row(values: Tensor) -> Tensor:
    """Reshape [row] to [row, 1, 1], so that it broadcasts over layers and hidden units."""
    return values[:, None, None]
