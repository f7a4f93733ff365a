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
    rejected: list[float] = field(default_factory=list)  # for losing a skill, which rules out all stronger ones too
    preferred: float = 0.0  # of near ties, the nearest to this wins: by default, the weakest

    def choice(self) -> float | None:
        """The usable strength with the most good answers, on a curve that a running median has rid of lone outliers."""
        smooth: dict[float, float] = {}
        good = {strength: point.good for strength, point in self.points.items() if point.good is not None}
        for sign in (1, -1):
            side = sorted((strength for strength in self.points if sign * strength > 0), key=abs)
            measured = [strength for strength in side if strength in good]
            values = [self.unsteered, *map(good.__getitem__, measured)]
            smooth |= {
                strength: median(window) if len(window := values[place : place + 3]) == 3 else window[-1]
                for place, strength in enumerate(measured)
                if strength in self._usable(side)
            }
        # A median flattens a true peak, so the measured share settles its ties.
        best = _nearly_best({strength: good[strength] for strength in _nearly_best(smooth)})
        return min(best, key=lambda strength: abs(strength - self.preferred), default=None)

    def next_strength(self, ladder: Sequence[float]) -> float | None:
        """Upward until a point breaks the budget, and then downward while none is usable."""
        tried = sorted(self.points)
        if tried[-1] < ladder[-1] and self.points[tried[-1]].within_budget and not self.rejected:
            return min(rung for rung in ladder if rung > tried[-1])
        if tried[0] > ladder[0] and self.choice() is None:
            return max(rung for rung in ladder if rung < tried[0])
        return None

    def _usable(self, side: Sequence[float]) -> list[float]:
        """Damage grows with strength, so the budget ends at the one cut that fits the most points, or the lowest such.

        A lucky strength above a broken one is therefore out, and an unlucky weak one does not rule out the rest.
        """
        fits = list(accumulate((1 if self.points[strength].within_budget else -1 for strength in side), initial=0))
        return [
            strength
            for strength in side[: fits.index(max(fits))]
            if self.points[strength].within_budget and not any(strength / other >= 1 for other in self.rejected)
        ]


def _nearly_best(values: Mapping[float, float]) -> list[float]:
    return [strength for strength, value in values.items() if value >= max(values.values()) - TIE]
