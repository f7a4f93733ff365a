"""One vector's scores along the strengths: which to try next, and which to recommend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import median
from typing import NamedTuple

TIE = 0.02  # strengths this close in good answers are as good as each other


class Point(NamedTuple):
    good: float | None  # the share of good answers, unless the facts had already ruled the strength out
    within_budget: bool


@dataclass
class Curve:
    unsteered: float  # the share of good answers at strength 0
    points: dict[float, Point] = field(default_factory=dict)  # by strength
    rejected: list[float] = field(default_factory=list)  # strengths that lost a skill, which rules out higher ones too
    preferred: float = 0.0  # among near ties, the strength nearest to this wins. By default that is the weakest

    def choice(self) -> float | None:
        """Return the usable strength with the most good answers, after a running median has removed lone outliers."""
        good = {strength: point.good for strength, point in self.points.items() if point.good is not None}
        smoothed: dict[float, float] = {}
        for sign in (1, -1):
            side = sorted((strength for strength in self.points if sign * strength > 0), key=abs)
            usable = self._usable(side)
            measured = [strength for strength in side if strength in good]
            shares = [self.unsteered] + [good[strength] for strength in measured]
            for place, strength in enumerate(measured):
                if strength in usable:
                    window = shares[place : place + 3]  # the strength and its neighbours. The last has only one
                    smoothed[strength] = median(window) if len(window) == 3 else good[strength]

        # A median flattens a true peak, so the measured share settles its ties.
        tied = _nearly_best(smoothed)
        best = _nearly_best({strength: good[strength] for strength in tied})
        return min(best, key=lambda strength: abs(strength - self.preferred), default=None)

    def next_strength(self, ladder: Sequence[float]) -> float | None:
        """Go up the ladder until a strength breaks the budget, and then down while none is usable."""
        highest = max(self.points)
        lowest = min(self.points)
        if highest < ladder[-1] and self.points[highest].within_budget and not self.rejected:
            return min(rung for rung in ladder if rung > highest)
        if lowest > ladder[0] and self.choice() is None:
            return max(rung for rung in ladder if rung < lowest)
        return None

    def _usable(self, side: Sequence[float]) -> list[float]:
        """Return the strengths that may be recommended, given those of one sign from the weakest up.

        Damage grows with strength. So we find the lowest threshold that best separates passing strengths from failing
        ones, and drop all above it. One lucky result at a high strength is then never chosen, and one unlucky result
        at a low strength does not rule out the rest.
        """
        votes = [1 if self.points[strength].within_budget else -1 for strength in side]
        agreement = list(accumulate(votes, initial=0))  # by the number of strengths under the threshold
        under_threshold = side[: agreement.index(max(agreement))]
        passing = [strength for strength in under_threshold if self.points[strength].within_budget]
        return [strength for strength in passing if not self._is_ruled_out(strength)]

    def _is_ruled_out(self, strength: float) -> bool:
        """Return whether the strength has the sign of a rejected one, and is at least as large."""
        return any(strength / rejected >= 1 for rejected in self.rejected)


def _nearly_best(values: Mapping[float, float]) -> list[float]:
    return [strength for strength, value in values.items() if value >= max(values.values()) - TIE]
