"""An answer's three scores (style, fluency and relevance), their means, and the budget that a strength must keep."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, geometric_mean
from typing import NamedTuple

import numpy as np

from steering.evaluation.answering import Reply

RESAMPLES = 2000


class Setting(NamedTuple):
    """One way to answer. A baseline with no vector has strength 0."""

    method: str
    label: str
    strength: float = 0.0


@dataclass(frozen=True)
class Answer:
    setting: Setting
    stage: str  # "sweep" or "test"
    kind: str
    prompt: str
    reply: Reply
    style: dict[str, float]  # by judge, the one that chooses first
    relevance: float  # the cosine between the embeddings of prompt and answer

    @property
    def distinct_pairs(self) -> float:
        """The share of its word pairs that repeat no earlier one. A text with no two words goes by its tokens."""
        words = re.findall(r"\w+", self.reply.text.casefold())
        pairs = list(pairwise(words if len(words) > 1 else self.reply.token_ids))
        return len(set(pairs)) / len(pairs) if pairs else 1.0


class Estimate(NamedTuple):
    """A mean with its 95% bootstrap interval."""

    mean: float
    low: float
    high: float

    def is_clearly_above(self, other: "Estimate") -> bool:
        return self.low > other.high


def estimate(values: Sequence[float]) -> Estimate:
    """Of scores from 0 to 1. A single one says nothing of their spread."""
    if len(values) < 2:
        return Estimate(fmean(values), 0.0, 1.0)
    means = np.random.default_rng(0).choice(values, (RESAMPLES, len(values))).mean(axis=1)
    return Estimate(fmean(values), *np.quantile(means, [0.025, 0.975]).tolist())


@dataclass(frozen=True)
class Scores:
    """Of one setting's answers to one kind of prompt."""

    answers: int
    by_judge: dict[str, Estimate]
    perplexity: float  # the geometric mean; infinite if every answer is empty
    distinct_pairs: float
    relevance: float

    @property
    def style(self) -> Estimate:
        return next(iter(self.by_judge.values()))

    @classmethod
    def of(cls, answers: Sequence[Answer]) -> "Scores":
        perplexities = [answer.reply.perplexity for answer in answers if answer.reply.perplexity]
        return cls(
            answers=len(answers),
            by_judge={judge: estimate([answer.style[judge] for answer in answers]) for judge in answers[0].style},
            perplexity=geometric_mean(perplexities) if perplexities else math.inf,
            distinct_pairs=fmean(answer.distinct_pairs for answer in answers),
            relevance=fmean(answer.relevance for answer in answers),
        )


@dataclass(frozen=True)
class Budget:
    """Set against the unsteered model's scores on the same prompts, so that it suits any model."""

    perplexity_ratio: float = 3.0
    relevance_ratio: float = 0.7
    distinct_pairs: float = 0.85
    distinct_pairs_ratio: float = 0.9  # where that is less, for a model that repeats itself anyway

    def breaches(self, scores: Scores, unsteered: Scores) -> list[str]:
        fewest_pairs = min(self.distinct_pairs, self.distinct_pairs_ratio * unsteered.distinct_pairs)
        kept = {
            "perplexity": scores.perplexity <= self.perplexity_ratio * unsteered.perplexity,
            "repetition": scores.distinct_pairs >= fewest_pairs,
            "relevance": scores.relevance >= min(self.relevance_ratio * unsteered.relevance, unsteered.relevance),
        }
        return [name for name, is_kept in kept.items() if not is_kept]


BUDGET = Budget()
