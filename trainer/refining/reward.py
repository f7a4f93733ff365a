"""The default reward: the style, less what makes an answer a poor one. Its limits follow the unsteered model."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from steering.errors import InputError
from steering.evaluation.encoders import Reader
from steering.evaluation.judges import Judge
from steering.evaluation.refusals import is_refusal
from steering.evaluation.standard import distinct_pairs
from trainer.refining.policy import Policy

Reward = Callable[[list[str], list[str]], Sequence[float]]  # from prompts and their answers to a number for each

# Log-odds rank answers even when all are far from the style. Past the upper bound, more style earns nothing.
# That bound is high, since the probe leans to one class on plain answers, which other judges find to have no style.
STYLE_WEIGHT, LOG_ODDS = 0.2, (-7.0, 4.0)
FLUENCY_WEIGHT, FREE_NATS = 0.4, 1.0  # a token's loss is free up to this much above the unsteered answers'
RELEVANCE_WEIGHT, ENOUGH_RELEVANCE = 0.65, 0.85  # as a share of the unsteered answers'
REPETITION_WEIGHT = 1.5
TOO_SHORT, SHORTEST = 0.3, 1 / 3  # as a share of the unsteered answers' length
REFUSAL = -1.6  # in place of the style, and below its lowest


class Rewards:
    def __init__(self, policy: Policy, judge: Judge, embed: Reader, prompts: list[str]) -> None:
        """The unsteered answers to `prompts` set the limits."""
        self._policy, self._judge, self._embed = policy, judge, embed
        answers = list(map(policy.text, policy.answers(prompts)))
        tokens = self._tokens(answers)
        self._max_loss = policy.losses(prompts, tokens).mean() + FREE_NATS
        self._usual_relevance = max(self._relevances(prompts, answers).mean(), 0.01)
        self._shortest = SHORTEST * np.mean(list(map(len, tokens)))

    def toward(self, label: str) -> Reward:
        if label not in self._judge.labels:
            raise InputError(f"No sentence has the vector's label, {label!r}. Give some, or a reward of your own.")
        return partial(self._rewards, self._judge.labels.index(label))

    def _rewards(self, column: int, prompts: list[str], answers: list[str]) -> list[float]:
        tokens, chance = self._tokens(answers), self._judge.score(answers)[:, column].clip(1e-9, 1 - 1e-9)
        style = np.log(chance / (1 - chance)).clip(*LOG_ODDS)
        relevance = self._relevances(prompts, answers) / self._usual_relevance
        rewards = (
            np.where([is_refusal(answer) or not answer for answer in answers], REFUSAL, STYLE_WEIGHT * style)
            + RELEVANCE_WEIGHT * relevance.clip(0, ENOUGH_RELEVANCE)
            - FLUENCY_WEIGHT * (self._policy.losses(prompts, tokens) - self._max_loss).clip(min=0)
            - REPETITION_WEIGHT * (1 - np.array(list(map(distinct_pairs, answers, tokens))))
            - TOO_SHORT * (np.array(list(map(len, tokens))) < self._shortest)
        )
        return rewards.tolist()

    def _tokens(self, answers: list[str]) -> list[list[int]]:
        return self._policy.lm.encode([answer or "." for answer in answers])

    def _relevances(self, prompts: list[str], answers: list[str]) -> np.ndarray:
        return (self._embed(prompts) * self._embed(answers)).sum(axis=1)


def rewards_of(reward: Reward, prompts: Sequence[str], answers: Sequence[str]) -> np.ndarray:
    """Checked, since the function may be a user's."""
    given = reward(list(prompts), list(answers))
    try:
        values = np.array([float(value) for value in given])
    except (TypeError, ValueError):
        values = np.empty(0)
    if len(values) != len(answers) or not np.isfinite(values).all():
        raise InputError("A reward takes a list of prompts and a list of answers, and gives a finite number for each.")
    return values
