"""95% intervals over prompts, and over prompts and seeds."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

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
    return _wilson(fmean(outcomes), len(outcomes), Z)


def _wilson(share: float, count: float, z: float) -> Estimate:
    centre = (count * share + z**2 / 2) / (count + z**2)
    reach = z * math.sqrt(count * share * (1 - share) + z**2 / 4) / (count + z**2)
    return Estimate(share, max(0.0, min(share, centre - reach)), min(1.0, max(share, centre + reach)))


def paired_difference(first: Sequence[bool], second: Sequence[bool]) -> Estimate:
    """The first share minus the second, on the same prompts: Wald's interval, with one more win and one more loss."""
    differences = [one - other for one, other in zip(first, second, strict=True)]
    count = len(differences) + 2
    wins, losses = ((differences.count(sign) + 1) / count for sign in (1, -1))
    reach = Z * math.sqrt((wins + losses - (wins - losses) ** 2) / count)
    return Estimate(fmean(differences), max(-1.0, wins - losses - reach), min(1.0, wins - losses + reach))


def over_seeds(outcomes: np.ndarray) -> Estimate:
    """From [seed, prompt]. Wilson's interval, for as many independent answers as would give the mean's variance.

    All seeds answer the same prompts, so more seeds do not take the prompts' noise away.
    """
    share, (variance, quantile) = float(outcomes.mean()), _noise([outcomes.mean(axis=0), outcomes.mean(axis=1)])
    return _wilson(
        share, min(share * (1 - share) / variance, outcomes.size) if variance else outcomes.shape[1], quantile
    )


def lead_over_seeds(first: np.ndarray, second: np.ndarray) -> Estimate:
    """The first mean minus the second, paired by prompt. As in `paired_difference`, a win and a loss are added."""
    by_prompt = np.array([*(first.mean(axis=0) - second.mean(axis=0)), 1, -1])
    variance, quantile = _noise([by_prompt, first.mean(axis=1), second.mean(axis=1)])
    centre, reach, lead = float(by_prompt.mean()), quantile * math.sqrt(variance), float(first.mean() - second.mean())
    return Estimate(lead, max(-1.0, min(lead, centre - reach)), min(1.0, max(lead, centre + reach)))


def _noise(sources: Sequence[np.ndarray]) -> tuple[float, float]:
    """The variance of a sum of these samples' means, and Student's quantile for Satterthwaite's degrees of freedom."""
    parts = [(float(own.var(ddof=1)) / len(own), len(own) - 1) for own in sources if len(own) > 1]
    if (variance := sum(part for part, _ in parts)) < 1e-12:
        return 0.0, Z
    return variance, float(stdtrit(variance**2 / sum(part**2 / freedom for part, freedom in parts), 0.975))
