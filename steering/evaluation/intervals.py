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
    """Return the mean with a bootstrap interval. A single value shows no spread, and gets a score's whole range."""
    if len(values) < 2:
        return Estimate(fmean(values), 0.0, 1.0)
    means = np.random.default_rng(0).choice(values, (RESAMPLES, len(values))).mean(axis=1)
    low, high = np.quantile(means, [0.025, 0.975]).tolist()
    return Estimate(fmean(values), low, high)


def proportion(outcomes: Sequence[bool]) -> Estimate:
    """Return the share with Wilson's interval, since a bootstrap has no width where all outcomes agree."""
    return _wilson(fmean(outcomes), len(outcomes), Z)


def _wilson(share: float, count: float, z: float) -> Estimate:
    centre = (count * share + z**2 / 2) / (count + z**2)
    half_width = z * math.sqrt(count * share * (1 - share) + z**2 / 4) / (count + z**2)
    low = max(0.0, min(share, centre - half_width))
    high = min(1.0, max(share, centre + half_width))
    return Estimate(share, low, high)


def paired_difference(first: Sequence[bool], second: Sequence[bool]) -> Estimate:
    """Return the first share minus the second, on the same prompts.

    The interval is Wald's, with one win and one loss added.
    """
    differences = [in_first - in_second for in_first, in_second in zip(first, second, strict=True)]
    count = len(differences) + 2
    wins = (differences.count(1) + 1) / count
    losses = (differences.count(-1) + 1) / count
    centre = wins - losses
    half_width = Z * math.sqrt((wins + losses - centre**2) / count)
    return Estimate(fmean(differences), max(-1.0, centre - half_width), min(1.0, centre + half_width))


def over_seeds(outcomes: np.ndarray) -> Estimate:
    """Return the mean of `outcomes`, [seed, prompt], with Wilson's interval for the effective sample size.

    That is the number of independent answers that would give the mean the same variance. All seeds answer the same
    prompts, so more seeds do not take the prompts' noise away.
    """
    share = float(outcomes.mean())
    variance, quantile = _variance_and_quantile([outcomes.mean(axis=0), outcomes.mean(axis=1)])
    if not variance:
        return _wilson(share, outcomes.shape[1], quantile)
    effective_size = min(share * (1 - share) / variance, outcomes.size)
    return _wilson(share, effective_size, quantile)


def lead_over_seeds(first: np.ndarray, second: np.ndarray) -> Estimate:
    """Return the first mean minus the second, paired by prompt, with one win and one loss added to the interval."""
    lead = float(first.mean() - second.mean())
    differences = first.mean(axis=0) - second.mean(axis=0)
    by_prompt = np.array([*differences, 1, -1])
    variance, quantile = _variance_and_quantile([by_prompt, first.mean(axis=1), second.mean(axis=1)])
    centre = float(by_prompt.mean())
    half_width = quantile * math.sqrt(variance)
    low = max(-1.0, min(lead, centre - half_width))
    high = min(1.0, max(lead, centre + half_width))
    return Estimate(lead, low, high)


def _variance_and_quantile(samples: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return the variance of the sum of the samples' means, and Student's quantile for a 95% interval around it.

    The degrees of freedom are Satterthwaite's.
    """
    samples = [sample for sample in samples if len(sample) > 1]
    variances = [float(sample.var(ddof=1)) / len(sample) for sample in samples]
    total = sum(variances)
    if total < 1e-12:
        return 0.0, Z
    terms = [variance**2 / (len(sample) - 1) for variance, sample in zip(variances, samples, strict=True)]
    degrees_of_freedom = total**2 / sum(terms)
    return total, float(stdtrit(degrees_of_freedom, 0.975))
