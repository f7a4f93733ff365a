"""The recipes: how a sentence vector starts, steps and stops."""

from dataclasses import dataclass, replace

from steering.passes.sparsity import EXACT, Sparsity

MAX_LOSS = 5.0
REFINING_ROUNDS = 2

# Refining's usual work, in the unit of `steering.progress`.
ROUND_WORK = 27_000
JUDGING_WORK = 8_000  # in a round whose answers a reward chooses among
HELD_OUT_WORK = 5_000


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

# A run goes on with the version that began it, so that it never mixes two update rules.
EARLIER_VERSIONS = (replace(FAST, version=1, step_decay=0.0, sparsity=Sparsity(cutoff=0.003), int8_backward=False),)


def refining_work(rounds: int, *, has_reward: bool) -> int:
    """Estimate the work of so many rounds of refining, and of the held-out test after them."""
    round_work = ROUND_WORK + JUDGING_WORK if has_reward else ROUND_WORK
    return rounds * round_work + HELD_OUT_WORK


def recipe_of(name: str, version: int) -> Recipe | None:
    """Return this version of the recipe, or None if it is from a later release."""
    known = {(recipe.name, recipe.version): recipe for recipe in (*EARLIER_VERSIONS, *RECIPES.values())}
    return known.get((name, version))
