"""The plan that a recipe becomes once it is measured on a model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from steering.errors import InputError
from steering.model.architecture import choose_layers
from steering.model.language_model import LanguageModel
from steering.model.start import residual_rms, start_context
from trainer.recipes import FAST, MAX_LOSS, RECIPES, Recipe


@dataclass(frozen=True)
class Plan:
    """Everything that decides a sentence's vector, other than the model and the sentence."""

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
    rule = RECIPES[recipe]
    steered_layers = choose_layers(layers, lm.depth)
    if max_steps is None:
        max_steps = rule.max_steps

    if rule.measured:
        start_ids = start_context(lm, steered_layers)
        layer_scales = residual_rms(lm, steered_layers)
    else:
        start_ids = [lm.first_token()]
        layer_scales = [1.0] * len(steered_layers)
    step = rule.step * (3 / len(steered_layers)) ** rule.step_decay
    step_sizes = tuple(step * scale for scale in layer_scales)
    return Plan(rule, steered_layers, tuple(start_ids), step_sizes, max_loss, max_steps, seed)
