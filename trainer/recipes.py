"""The two recipes, and the plan that one becomes once it is measured on a model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from steering.errors import InputError
from steering.model.language_model import LanguageModel
from steering.model.layers import choose_layers
from steering.model.start import residual_rms, start_context
from steering.passes.cross_entropy import EXACT, Sparsity

MAX_LOSS = 5.0


@dataclass(frozen=True)
class Recipe:
    name: str
    version: int  # goes up with any change to the numbers, so that no run mixes two rules
    measured: bool  # whether the start context is measured and the step is a share of the residual's RMS
    step: float  # for three layers
    step_decay: float  # with n layers the step is (3 / n) to this power times as large, since their pushes add up
    betas: tuple[float, float]
    back_off: float  # what a row's step is multiplied by when its loss rises
    sparsity: Sparsity  # of the gradient at the output head
    int8_backward: bool  # whether a half-precision model on a CPU may round its backward pass to int8
    random_start: bool
    stops_when_exact: bool  # even with the loss over the limit
    max_steps: int


FAST = Recipe(
    name="fast",
    version=2,
    measured=True,
    step=0.13,
    step_decay=0.75,
    betas=(0.5, 0.9),
    back_off=0.5,
    sparsity=Sparsity(cutoff=0.003, max_rivals=64),
    int8_backward=True,
    random_start=False,
    stops_when_exact=False,
    max_steps=100,
)
PAPER = Recipe(
    name="paper",
    version=1,
    measured=False,
    step=0.01,
    step_decay=0.0,
    betas=(0.9, 0.999),
    back_off=1.0,
    sparsity=EXACT,
    int8_backward=False,
    random_start=True,
    stops_when_exact=True,
    max_steps=400,
)
RECIPES = {recipe.name: recipe for recipe in (FAST, PAPER)}
# A stored run goes on with the version that began it.
FAST_1 = replace(FAST, version=1, step_decay=0.0, sparsity=Sparsity(cutoff=0.003), int8_backward=False)
VERSIONS = {(recipe.name, recipe.version): recipe for recipe in (FAST_1, FAST, PAPER)}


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
    step_sizes = tuple(rule.step * (3 / len(chosen)) ** rule.step_decay * unit for unit in units)
    return Plan(
        rule, chosen, tuple(start_ids), step_sizes, max_loss, rule.max_steps if max_steps is None else max_steps, seed
    )
