"""95% intervals over prompts."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000
Z = 1.96


class Estimate(NamedTuple):
    """A mean with its 95% interval."""

    mean: float
    low: float
    high: float

    def is_clearly_above(self, other: "Estimate") -> bool:
        return self.low > other.high


def estimate(values: Sequence[float]) -> Estimate:
    """A bootstrap. A single value says nothing of the spread, and gets a score's whole range."""
    if len(values) < 2:
        return Estimate(fmean(values), 0.0, 1.0)
    means = np.random.default_rng(0).choice(values, (RESAMPLES, len(values))).mean(axis=1)
    return Estimate(fmean(values), *np.quantile(means, [0.025, 0.975]).tolist())


def proportion(outcomes: Sequence[bool]) -> Estimate:
    """Wilson's interval. A bootstrap would have no width where all outcomes agree."""
    count, share = len(outcomes), fmean(outcomes)
    centre = (count * share + Z**2 / 2) / (count + Z**2)
    reach = Z * math.sqrt(count * share * (1 - share) + Z**2 / 4) / (count + Z**2)
    return Estimate(share, max(0.0, min(share, centre - reach)), min(1.0, max(share, centre + reach)))


def paired_difference(first: Sequence[bool], second: Sequence[bool]) -> Estimate:
    """The first share minus the second, on the same prompts: Wald's interval, with one more win and one more loss."""
    differences = [one - other for one, other in zip(first, second, strict=True)]
    count = len(differences) + 2
    wins, losses = ((differences.count(sign) + 1) / count for sign in (1, -1))
    reach = Z * math.sqrt((wins + losses - (wins - losses) ** 2) / count)
    return Estimate(fmean(differences), max(-1.0, wins - losses - reach), min(1.0, wins - losses + reach))
