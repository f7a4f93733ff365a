"""The two recipes, and the plan that one becomes once it is measured on a model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from steering.errors import InputError
from steering.model.language_model import LanguageModel
from steering.model.layers import choose_layers
from steering.model.start import residual_rms, start_context

MAX_LOSS = 5.0


@dataclass(frozen=True)
class Recipe:
    name: str
    version: int  # goes up with any change to the numbers, so that no run mixes two rules
    measured: bool  # whether the start context is measured and the step is a share of the residual's RMS
    step: float
    betas: tuple[float, float]
    back_off: float  # what a row's step is multiplied by when its loss rises
    rival_cutoff: float  # the gradient leaves out tokens under this share of the likeliest wrong one; 0 is exact
    random_start: bool
    stops_when_exact: bool  # even with the loss over the limit
    max_steps: int


FAST = Recipe(
    name="fast",
    version=1,
    measured=True,
    step=0.13,
    betas=(0.5, 0.9),
    back_off=0.5,
    rival_cutoff=0.003,
    random_start=False,
    stops_when_exact=False,
    max_steps=100,
)
PAPER = Recipe(
    name="paper",
    version=1,
    measured=False,
    step=0.01,
    betas=(0.9, 0.999),
    back_off=1.0,
    rival_cutoff=0.0,
    random_start=True,
    stops_when_exact=True,
    max_steps=400,
)
RECIPES = {recipe.name: recipe for recipe in (FAST, PAPER)}


@dataclass(frozen=True)
class Plan:
    """With the model and a sentence, all that decides the sentence's vector."""

    recipe: Recipe
    layers: tuple[int, ...]
    start_ids: tuple[int, ...]
    step_sizes: tuple[float, ...]  # one for each layer
    max_loss: float
    max_steps: int
    seed: int

    def __post_init__(self) -> None:
        if not self.max_loss > 0 or self.max_steps < 1:
            raise InputError(f"max_loss and max_steps must be positive, not {self.max_loss} and {self.max_steps}.")
        if not all(map(math.isfinite, self.step_sizes)):
            raise InputError("The model overflows on plain text, before any steering. Use the dtype bf16 or fp32.")


def make_plan(
    lm: LanguageModel,
    recipe: str = FAST.name,
    layers: Iterable[int] | None = None,
    max_loss: float = MAX_LOSS,
    max_steps: int | None = None,
    seed: int = 0,
) -> Plan:
    if recipe not in RECIPES:
        raise InputError(f"Unknown recipe {recipe!r}. Choose from: {', '.join(RECIPES)}.")
    rule, chosen = RECIPES[recipe], choose_layers(layers, lm.depth)
    start_ids = start_context(lm, chosen) if rule.measured else [lm.first_token()]
    units = residual_rms(lm, chosen) if rule.measured else [1.0] * len(chosen)
    step_sizes = tuple(rule.step * unit for unit in units)
    return Plan(
        rule, chosen, tuple(start_ids), step_sizes, max_loss, rule.max_steps if max_steps is None else max_steps, seed
    )
