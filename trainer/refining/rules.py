"""From an answer's qualities to its reward: a lenient rule that finds the style, and a strict one that polishes it."""

from typing import NamedTuple

import numpy as np


class Qualities(NamedTuple):
    """A value for each answer."""

    log_odds: np.ndarray  # of the style
    declines: np.ndarray
    extra_loss: np.ndarray  # a token's, in nats above the unsteered answers'
    relevance: np.ndarray  # this and the length are shares of the unsteered answers'
    distinct_pairs: np.ndarray
    length: np.ndarray


class Limit(NamedTuple):
    """A soft threshold, so that answers on one side of it still have an order."""

    at: float
    width: float  # negative where less is better

    def met(self, values: np.ndarray) -> np.ndarray:
        """From 0 to 1, and a half at the limit."""
        return (1 + np.tanh((values - self.at) / (2 * self.width))) / 2


# Log-odds rank answers even when all are far from the style. Past the upper bound, more style earns nothing.
# That bound is high, since the probe leans to one class on plain answers, which other judges find to have no style.
STYLE_WEIGHT, LOG_ODDS = 0.2, (-7.0, 4.0)
FLUENCY_WEIGHT, FREE_NATS = 0.4, 1.0
RELEVANCE_WEIGHT, ENOUGH_RELEVANCE = 0.65, 0.85
REPETITION_WEIGHT = 1.5
TOO_SHORT, SHORTEST = 0.3, 1 / 3
REFUSAL = -1.6  # in place of the style, and below its lowest

CLEAR_STYLE = Limit(1.0, 0.7)  # around log-odds of zero, other judges find the style in only half of the answers
RANKING, RANKED = 0.3, (-4.0, 4.0)  # that share of the style is linear between these, for answers far from the limit
FLUENT, RELEVANT, VARIED = Limit(1.45, -0.2), Limit(0.62, 0.09), Limit(0.86, 0.035)


def lenient(answers: Qualities) -> np.ndarray:
    """A sum. Far from the style, the strict rule's limits would drown the little that tells the way to it."""
    return (
        np.where(answers.declines, REFUSAL, STYLE_WEIGHT * answers.log_odds.clip(*LOG_ODDS))
        + RELEVANCE_WEIGHT * answers.relevance.clip(0, ENOUGH_RELEVANCE)
        - FLUENCY_WEIGHT * (answers.extra_loss - FREE_NATS).clip(min=0)
        - REPETITION_WEIGHT * (1 - answers.distinct_pairs)
        - TOO_SHORT * (answers.length < SHORTEST)
    )


def strict(answers: Qualities) -> np.ndarray:
    """A product, in which no amount of style makes up for a fault."""
    return (
        ((1 - RANKING) * CLEAR_STYLE.met(answers.log_odds) + RANKING * np.interp(answers.log_odds, RANKED, (0, 1)))
        * FLUENT.met(answers.extra_loss)
        * RELEVANT.met(answers.relevance)
        * VARIED.met(answers.distinct_pairs)
        * (answers.length / SHORTEST).clip(max=1)
        * ~answers.declines
    )
