"""Choosing each vector's strength on a few prompts and questions, and testing that choice on the others."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from steering.evaluation.baselines import PROMPTED, RANDOM, UNSTEERED
from steering.evaluation.bench import REJECTED, SWEEP, TEST, Arm, Bench
from steering.evaluation.curve import Curve, Point
from steering.evaluation.scores import BUDGET, Answer, FactAnswer, Scores, Setting, share_right

log = logging.getLogger(__name__)

# Sizes of what is added, as shares of the residual's, each 1.4 times the last.
LADDER = (0.003, 0.0045, 0.006, 0.009, 0.013, 0.018, 0.025, 0.035, 0.05, 0.07, 0.1, 0.14, 0.2, 0.28, 0.4, 0.56, 0.8)
FIRST_SHARE, USUAL_LAYERS = 0.05, 3  # a vector with more layers begins lower, since their effects add up
RUNGS_BELOW = 2
# A refined vector's strengths, as factors of the one at which refining tested it on whole answers. A stronger one
# could pass on a comparison's shorter answers, and loop in real use.
UP_TO_REFINED = (0.2, 0.3, 0.45, 0.6, 0.8, 1.0)

Scored = TypeVar("Scored", Answer, FactAnswer)


@dataclass(frozen=True)
class Choice:
    strength: float
    within_budget: bool  # if no strength is usable, the choice is the weakest, and is no recommendation
    rejected: list[float]


class Swept(NamedTuple):
    choices: dict[Arm, Choice]
    answers: list[Answer]
    facts: list[FactAnswer]


class Sweep:
    """Without `strengths` or `shares` of the residual, each vector climbs the ladder until it breaks the budget."""

    def __init__(self, bench: Bench, strengths: Sequence[float] = (), shares: Sequence[float] = ()) -> None:
        self._bench, self._strengths, self._shares = bench, strengths, shares
        self._curves: dict[Arm, Curve] = {}
        self._answers: dict[str, dict[Setting, list[Answer]]] = {SWEEP: {}, TEST: {}}
        self._facts: dict[str, dict[Setting, list[FactAnswer]]] = {SWEEP: {}, TEST: {}}

    def run(self, baselines: Collection[str]) -> Swept:
        """The test never looks for the best strength. It only rejects one that breaks the budget there."""
        bench = self._bench
        plain = [Setting(UNSTEERED, label) for label in bench.requests]
        asked = [Setting(PROMPTED, label) for label, text in bench.requests.items() if text and PROMPTED in baselines]
        arms = [arm for arm in bench.styles if arm[0] != RANDOM]
        self._sweep(plain + [Setting(*arm, own) for arm in arms for own in self._first(arm)])
        while True:
            while following := self._following():
                self._sweep(following)
            choices = {arm: _choice(curve) for arm, curve in self._curves.items()}
            chosen = [Setting(*arm, choice.strength) for arm, choice in choices.items()]
            usable = [setting for setting in chosen if choices[setting[:2]].within_budget]
            self._ask_facts(chosen, TEST)  # first, since they cost least and reject most
            if not (failed := [own for own in usable if not BUDGET.keeps_facts(share_right(self._facts[TEST][own]))]):
                # A random vector is as long as the first method's choice.
                first = {own.label: own._replace(method=RANDOM) for own in reversed(chosen) if RANDOM in baselines}
                final = [*chosen, *asked, *reversed(first.values()), *plain]
                self._answer(final, TEST)
                self._ask_facts(final, TEST)
                if not (failed := [setting for setting in usable if self._breaches(TEST, setting)]):
                    return Swept(choices, _joined(self._answers, final), _joined(self._facts, final))
            for setting in failed:
                self._curves[setting[:2]].rejected.append(setting.strength)

    def _sweep(self, settings: Sequence[Setting]) -> None:
        """The facts come first, since they cost least. A step of the ladder that loses them is not answered."""
        self._ask_facts(settings, SWEEP)
        is_fixed, facts = self._strengths or self._shares, self._facts[SWEEP]
        self._answer([own for own in settings if is_fixed or BUDGET.keeps_facts(share_right(facts[own]))], SWEEP)
        for setting in (setting for setting in settings if setting.strength):
            unsteered, point = self._scores(SWEEP, Setting(UNSTEERED, setting.label)), Point(None, False)
            if setting in self._answers[SWEEP]:
                point = Point(self._scores(SWEEP, setting).good.mean, not self._breaches(SWEEP, setting))
            preferred = self._bench.held_out_strength(setting)
            curve = self._curves.setdefault(setting[:2], Curve(unsteered.good.mean, preferred=preferred))
            curve.points[setting.strength] = point

    def _answer(self, settings: Sequence[Setting], stage: str) -> None:
        if new := [setting for setting in settings if setting not in self._answers[stage]]:
            log.info("%s %d settings", "Sweeping" if stage == SWEEP else "Testing", len(new))
            self._answers[stage] |= _by_setting(new, self._bench.answers(new, stage))

    def _ask_facts(self, settings: Sequence[Setting], stage: str) -> None:
        new = [setting for setting in settings if setting not in self._facts[stage]]
        self._facts[stage] |= _by_setting(new, self._bench.fact_answers(new, stage))

    def _scores(self, stage: str, setting: Setting) -> Scores:
        """On the kind of prompt that decides."""
        answers = [own for own in self._answers[stage][setting] if own.kind == self._bench.prompts[0].kind]
        return Scores.of(answers, self._facts[stage][setting])

    def _breaches(self, stage: str, setting: Setting) -> list[str]:
        return BUDGET.breaches(self._scores(stage, setting), self._scores(stage, Setting(UNSTEERED, setting.label)))

    def _first(self, arm: Arm) -> list[float]:
        return sorted({*self._strengths, *self._as_strengths(arm, self._shares, 3)}) or [self._ladder(arm)[1]]

    def _following(self) -> list[Setting]:
        if self._strengths or self._shares:
            return []
        following = {arm: curve.next_strength(self._ladder(arm)[0]) for arm, curve in self._curves.items()}
        return [Setting(*arm, strength) for arm, strength in following.items() if strength]

    def _ladder(self, arm: Arm) -> tuple[list[float], float]:
        """The strengths that may be tried, and the one to begin with."""
        if own := self._bench.held_out_strength(Setting(*arm)):
            ladder = [float(f"{own * factor:.3g}") for factor in UP_TO_REFINED]
            return ladder, ladder[-1]
        share = FIRST_SHARE * min(1, USUAL_LAYERS / len(self._bench.styles[arm].layers))
        first = LADDER.index(min(LADDER[RUNGS_BELOW:], key=lambda rung: abs(rung - share)))
        ladder = self._as_strengths(arm, LADDER[first - RUNGS_BELOW :], 2)
        return ladder, ladder[RUNGS_BELOW]

    def _as_strengths(self, arm: Arm, shares: Sequence[float], digits: int) -> list[float]:
        """In few digits, since a user will type them."""
        unit = self._bench.share(Setting(*arm, 1.0)) or 1e-4
        return [float(f"{share / unit:.{digits}g}") for share in shares]


def _choice(curve: Curve) -> Choice:
    strength = curve.choice()
    return Choice(strength or min(curve.points, key=abs), strength is not None, list(curve.rejected))


def _by_setting(settings: Sequence[Setting], answers: Sequence[Scored]) -> dict[Setting, list[Scored]]:
    groups: dict[Setting, list[Scored]] = {setting: [] for setting in settings}
    for answer in answers:
        groups[answer.setting].append(answer)
    return groups


def _joined(by_stage: Mapping[str, Mapping[Setting, list[Scored]]], final: Sequence[Setting]) -> list[Scored]:
    answers: list[Scored] = [answer for group in by_stage[SWEEP].values() for answer in group]
    for setting in final:
        answers += by_stage[TEST][setting]
    for setting, group in by_stage[TEST].items():
        answers += [replace(answer, stage=REJECTED) for answer in group if setting not in final]
    return answers
