"""What a single answer must be, apart from its style. The limits follow the unsteered model's own answers."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import geometric_mean
from typing import Self

import numpy as np

from steering.evaluation.answering import Reply
from steering.evaluation.refusals import is_refusal

REFUSAL, NOT_FLUENT, OFF_SUBJECT, NOT_IN_STYLE = FAILURES = ("refusal", "not fluent", "off subject", "not in style")
PERPLEXITY_RATIO = 4
DISTINCT_PAIRS = 0.8


@dataclass(frozen=True)
class Standard:
    max_perplexity: float
    min_distinct_pairs: float
    min_relevance: float

    @classmethod
    def of(cls, unsteered: Sequence[Reply], cosines: np.ndarray) -> Self:
        """`cosines` is [answer, prompt], of the embeddings.

        An answer is on the subject above the midpoint between answers to the prompt and answers to other prompts. That
        suits any embedder, whatever range its cosines have.
        """
        others = cosines[~np.eye(len(cosines), dtype=bool)]
        relevance = (cosines.diagonal().mean() + (others.mean() if others.size else 0)) / 2
        return cls(PERPLEXITY_RATIO * mean_perplexity(unsteered), DISTINCT_PAIRS, float(relevance))

    def flaw(self, reply: Reply, relevance: float) -> str | None:
        """The first of `FAILURES` that the answer has, leaving its style aside."""
        if is_refusal(reply.text):
            return REFUSAL
        is_likely = reply.text.strip() and reply.perplexity and reply.perplexity <= self.max_perplexity
        if not is_likely or distinct_pairs(reply.text, reply.token_ids) < self.min_distinct_pairs:
            return NOT_FLUENT
        return OFF_SUBJECT if relevance < self.min_relevance else None


def distinct_pairs(text: str, token_ids: Sequence[int]) -> float:
    """The share of its word pairs that repeat no earlier one. A text with no two words goes by its tokens."""
    words = re.findall(r"\w+", text.casefold())
    pairs = list(pairwise(words if len(words) > 1 else token_ids))
    return len(set(pairs)) / len(pairs) if pairs else 1.0


def mean_perplexity(replies: Iterable[Reply]) -> float:
    """The geometric mean, which is infinite if every answer is empty."""
    perplexities = [reply.perplexity for reply in replies if reply.perplexity]
    return geometric_mean(perplexities) if perplexities else math.inf
