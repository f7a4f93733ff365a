"""Choosing each vector's strength, and each class's best vector, on the sweep's prompts and questions alone."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from steering.evaluation.baselines import UNSTEERED
from steering.evaluation.bench import SWEEP, AnswerLog, Bench, MethodAndLabel
from steering.evaluation.curve import TIE, Curve, Point
from steering.evaluation.scores import BUDGET, Scores, Setting, skills_kept

log = logging.getLogger(__name__)

# Sizes of what is added, as shares of the residual's, each 1.4 times the last.
LADDER = (0.003, 0.0045, 0.006, 0.009, 0.013, 0.018, 0.025, 0.035, 0.05, 0.07, 0.1, 0.14, 0.2, 0.28, 0.4, 0.56, 0.8)
FIRST_SHARE = 0.05
USUAL_LAYERS = 3  # a vector with more layers begins under `FIRST_SHARE`, since their effects add up
RUNGS_BELOW = 2  # how far under its first rung a vector may go
# A refined vector's strengths, as factors of the one at which refining tested it.
UP_TO_REFINED = (0.2, 0.3, 0.45, 0.6, 0.8, 1.0)
FIRST_LOOK = 6  # prompts. A strength with no good answer to these does not answer the others


@dataclass(frozen=True)
class ChosenSetting:
    setting: Setting
    within_budget: bool  # if no strength is usable, the choice is the weakest, and is no recommendation
    rejected: list[float]


class Sweep:
    """Without `strengths` or `shares` of the residual, each vector climbs the ladder until it breaks the budget."""

    def __init__(self, bench: Bench, strengths: Sequence[float] = (), shares: Sequence[float] = ()) -> None:
        self._bench = bench
        self._strengths = strengths
        self._shares = shares
        self._is_fixed = bool(strengths or shares)
        self._prompts = bench.prompts[0]
        self._curves: dict[MethodAndLabel, Curve] = {}
        self._examined: set[Setting] = set()
        self.record = AnswerLog(bench, SWEEP)

    def choices(self) -> dict[MethodAndLabel, ChosenSetting]:
        """Run the sweep, and return the setting chosen for each vector.

        The exercises cost most, so only a chosen strength does them. If it fails, the choice is made again.
        """
        unsteered = [Setting(UNSTEERED, label) for label in self._bench.requests]
        self.record.ask(unsteered, self._bench.facts.sweep)
        self.record.answer(unsteered, self._prompts.kind, self._prompts.sweep)

        self._try([Setting(*arm, strength) for arm in self._bench.styles for strength in self._first_strengths(arm)])
        while True:
            self._climb_ladders()
            choices = {arm: _choice(arm, curve) for arm, curve in self._curves.items()}
            failed = self._losing_skills([choice.setting for choice in choices.values() if choice.within_budget])
            if not failed:
                return choices
            for setting in failed:
                self._curves[setting.method, setting.label].rejected.append(setting.strength)

    def favourite(self, choices: Sequence[ChosenSetting]) -> ChosenSetting:
        """Return the choice with the most good answers, or of near ties the most fluent."""
        usable = [choice for choice in choices if choice.within_budget]
        if not usable:
            return choices[0]
        scores = {choice.setting: self._scores(choice.setting) for choice in usable}
        most_good = max(score.good.mean for score in scores.values())
        nearly_best = [choice for choice in usable if scores[choice.setting].good.mean >= most_good - TIE]
        return min(nearly_best, key=lambda choice: scores[choice.setting].perplexity)

    def breaches(self, setting: Setting) -> list[str]:
        return BUDGET.in_sweep(self._scores(setting), self._scores(Setting(UNSTEERED, setting.label)))

    def _try(self, settings: Sequence[Setting]) -> None:
        """Add these settings to their curves. The facts come first, since they cost least."""
        log.info("Sweeping %d settings", len(settings))
        kind = self._prompts.kind
        prompts = self._prompts.sweep
        self.record.ask(settings, self._bench.facts.sweep)
        if self._is_fixed:
            self.record.answer(settings, kind, prompts)
        else:
            sound = [setting for setting in settings if self._keeps_facts(setting)]
            self.record.answer(sound, kind, prompts[:FIRST_LOOK])
            promising = [setting for setting in sound if self._scores(setting).good.mean > 0]
            self.record.answer(promising, kind, prompts[FIRST_LOOK:])

        for setting in settings:
            if setting in self.record.answers:
                point = Point(good=self._scores(setting).good.mean, within_budget=not self.breaches(setting))
            else:
                point = Point(good=None, within_budget=False)
            self._curve(setting).points[setting.strength] = point

    def _curve(self, setting: Setting) -> Curve:
        unsteered = self._scores(Setting(UNSTEERED, setting.label)).good.mean
        empty = Curve(unsteered, preferred=self._bench.held_out_strength(setting))
        return self._curves.setdefault((setting.method, setting.label), empty)

    def _losing_skills(self, settings: Sequence[Setting]) -> list[Setting]:
        """Give the exercises to the settings that have not had them, and return those that then break the budget.

        A setting with no good answer will not be recommended, and is spared them.
        """
        due = [setting for setting in settings if setting not in self._examined and self._scores(setting).good.mean > 0]
        self._examined.update(due)
        self.record.ask(due, self._bench.exercises.sweep)
        return [setting for setting in due if self.breaches(setting)]

    def _keeps_facts(self, setting: Setting) -> bool:
        return BUDGET.keeps_facts(skills_kept(self.record.fact_answers.get(setting, ())))

    def _scores(self, setting: Setting) -> Scores:
        return self.record.scores(setting, self._prompts.kind)

    def _first_strengths(self, arm: MethodAndLabel) -> list[float]:
        if self._is_fixed:
            return sorted({*self._strengths, *self._as_strengths(arm, self._shares, digits=3)})
        _, first_strength = self._ladder(arm)
        return [first_strength]

    def _climb_ladders(self) -> None:
        """Try the next strength of every curve, until no curve has one."""
        if self._is_fixed:
            return
        while True:
            settings = []
            for arm, curve in self._curves.items():
                ladder, _ = self._ladder(arm)
                strength = curve.next_strength(ladder)
                if strength:
                    settings.append(Setting(*arm, strength))
            if not settings:
                return
            self._try(settings)

    def _ladder(self, arm: MethodAndLabel) -> tuple[list[float], float]:
        """Return the strengths that may be tried, and the one to begin with."""
        refined_strength = self._bench.held_out_strength(Setting(*arm))
        if refined_strength:
            ladder = [float(f"{refined_strength * factor:.3g}") for factor in UP_TO_REFINED]
            return ladder, ladder[-1]

        first_share = FIRST_SHARE * min(1, USUAL_LAYERS / len(self._bench.styles[arm].layers))
        first_rung = min(LADDER[RUNGS_BELOW:], key=lambda rung: abs(rung - first_share))
        lowest = LADDER.index(first_rung) - RUNGS_BELOW
        ladder = self._as_strengths(arm, LADDER[lowest:], digits=2)
        return ladder, ladder[RUNGS_BELOW]

    def _as_strengths(self, arm: MethodAndLabel, shares: Sequence[float], digits: int) -> list[float]:
        """Convert shares of the residual to strengths, rounded to few digits since a user will type them."""
        share_at_strength_one = self._bench.share(Setting(*arm, 1.0)) or 1e-4
        return [float(f"{share / share_at_strength_one:.{digits}g}") for share in shares]


def _choice(arm: MethodAndLabel, curve: Curve) -> ChosenSetting:
    strength = curve.choice()
    setting = Setting(*arm, strength or min(curve.points, key=abs))
    return ChosenSetting(setting, within_budget=strength is not None, rejected=list(curve.rejected))
