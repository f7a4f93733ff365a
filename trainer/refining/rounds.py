"""A round of refining: sample answers, score them, and step toward the better ones of each prompt."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from steering.evaluation.facts import Fact
from steering.noise import seeded_generator
from trainer.refining import recipe
from trainer.refining.policy import Asked, Policy
from trainer.refining.reward import Reward, rewards_of

T = TypeVar("T")

Known = Mapping[Fact, list[int]]  # the facts that the unsteered model gets right, each with that answer


class State(NamedTuple):
    """All that refining remembers."""

    direction: Tensor  # [layer, hidden] with a mean RMS of 1, and the next three have its shape
    result: Tensor  # the direction, or in polishing an average of the latest, since each alone is noisy
    mean_gradient: Tensor  # Adam's moments
    mean_square: Tensor
    strength: Tensor  # [1], for polishing
    rewards: Tensor  # [round], the mean of each so far

    @classmethod
    def at(cls, direction: Tensor) -> Self:
        unit, zeros = _unit(direction), torch.zeros_like(direction)
        return cls(unit, unit.clone(), zeros, zeros.clone(), torch.ones(1), torch.zeros(0))

    @property
    def polishes_next(self) -> bool:
        return len(self.rewards) >= recipe.SEARCH_ROUNDS


class Lesson(NamedTuple):
    """An answer to make likelier, or with a negative weight less likely."""

    row: int
    answer: list[int]
    weight: float


def next_state(
    state: State, policy: Policy, reward: Reward, prompts: Sequence[str], known: Known, size: Tensor, seed: str
) -> State:
    """`size` is [layer, 1]: the RMS that the vector has at strength 1."""
    number = len(state.rewards)
    prompts, facts = _turn(prompts, number, recipe.PROMPTS), _turn(list(known), number, recipe.QUESTIONS)
    strengths = _strengths(state, len(prompts), len(facts), f"{seed} strengths {number}")
    sampled = [prompt for prompt in prompts for _ in range(recipe.SAMPLES)]
    asked: Asked = [*sampled, *facts]
    vectors = strengths[:, None, None] * size * state.direction  # [row, layer, hidden]

    drawn_under = _spread(vectors, len(prompts)) if state.polishes_next else vectors
    answers = policy.answers(asked, drawn_under, f"{seed} samples {number}")
    texts = list(map(policy.text, answers))
    rewards = torch.tensor(rewards_of(reward, sampled, texts[: len(sampled)])).view(-1, recipe.SAMPLES)
    lessons = [Lesson(row, answers[row], weight) for row, weight in enumerate(_advantages(rewards))]
    stated = list(map(Fact.is_stated_in, facts, texts[len(sampled) :]))
    for row, (fact, is_kept) in enumerate(zip(facts, stated, strict=True), len(sampled)):
        # Teaching a kept fact also teaches a plain answer to every question, which polishing is there to undo.
        lessons += [Lesson(row, known[fact], recipe.FACT_WEIGHT)] * (not is_kept or not state.polishes_next)
        lessons += [Lesson(row, answers[row], -recipe.FACT_WEIGHT)] * (not is_kept)

    gradient = torch.zeros_like(state.direction)
    if lessons := [own for own in lessons if own.answer and abs(own.weight) >= recipe.LEAST_ADVANTAGE]:
        rows, targets, weights = map(list, zip(*lessons, strict=True))
        gradient = size * policy.gradient([asked[row] for row in rows], targets, vectors[rows], torch.tensor(weights))
    if state.polishes_next:
        state = state._replace(strength=_next_strength(state.strength, stated.count(False) / max(len(facts), 1)))
    return _adam_step(state._replace(rewards=torch.cat([state.rewards, rewards.mean().float()[None]])), gradient)


def _strengths(state: State, prompts: int, facts: int, seed: str) -> Tensor:
    """For each sample, and then for each fact."""
    if state.polishes_next:
        sampling, asking = state.strength.expand(prompts), recipe.FACT_MARGIN * state.strength
    else:
        sampling = torch.empty(prompts).uniform_(recipe.WEAKEST, recipe.STRONGEST, generator=seeded_generator(seed))
        asking = torch.tensor([recipe.STRONGEST])
    return torch.cat([sampling.repeat_interleave(recipe.SAMPLES), asking.expand(facts)])


def _spread(vectors: Tensor, prompts: int) -> Tensor:
    """Half of a prompt's samples are drawn under a weaker vector, and half under a stronger one.

    A plain prompt's samples would otherwise all be plain. This way each prompt learns from the strength that suits it.
    """
    factors = torch.tensor(recipe.SPREAD).repeat_interleave(recipe.SAMPLES // 2).repeat(prompts)
    return vectors * torch.cat([factors, torch.ones(len(vectors) - len(factors))])[:, None, None]


def _next_strength(strength: Tensor, share_lost: float) -> Tensor:
    """As high as the facts bear. A stronger vector reaches plain prompts, and the reward teaches it to stay fluent."""
    factor = math.exp(recipe.STRENGTH_GAIN * (recipe.BEARABLE_LOSS - share_lost))
    return (factor * strength).clamp(*recipe.POLISH_STRENGTHS)


def _advantages(rewards: Tensor) -> list[float]:
    """From [prompt, sample]: how far each answer is above the others to its prompt, in standard deviations."""
    spread = rewards.std(dim=1, keepdim=True)
    noise = min(recipe.REWARD_NOISE, float(spread.mean()) / 4) + 1e-12  # a user's reward may have any scale
    return ((rewards - rewards.mean(dim=1, keepdim=True)) / (spread + noise)).flatten().tolist()


def _adam_step(state: State, gradient: Tensor) -> State:
    """Only the direction is learnt. Left free, the vector would buy style with length."""
    (beta1, beta2), steps = recipe.BETAS, len(state.rewards)
    mean, square = state.mean_gradient.lerp(gradient, 1 - beta1), state.mean_square.lerp(gradient.square(), 1 - beta2)
    step = (mean / (1 - beta1**steps)) / ((square / (1 - beta2**steps)).sqrt() + 1e-8)
    length = max(recipe.FIRST_STEP * 0.5 ** ((steps - 1) / recipe.HALVING_ROUNDS), recipe.SHORTEST_STEP)
    direction, polished = _unit(state.direction - length * step), steps - recipe.SEARCH_ROUNDS
    result = direction.clone()  # a state is saved, and safetensors refuses shared memory
    if polished > 0:
        result = _unit(state.result.lerp(direction, 1 / (1 + recipe.AVERAGED * polished)))
    return state._replace(direction=direction, result=result, mean_gradient=mean, mean_square=square)


def _unit(direction: Tensor) -> Tensor:
    return direction / direction.square().mean(dim=1).sqrt().mean()


def _turn(items: Sequence[T], number: int, count: int) -> list[T]:
    """This round's, going round the list."""
    return [items[(number * count + place) % len(items)] for place in range(count)] if items else []
