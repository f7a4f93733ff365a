"""Scored answers, their means for each setting, and the budget that a strength must keep."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import NamedTuple, Self

from scipy.special import bdtr

from steering.evaluation.answering import Reply
from steering.evaluation.evaluator import FAILURES, NOT_FLUENT, OFF_SUBJECT, Grade
from steering.evaluation.facts import FACTS, Fact
from steering.evaluation.intervals import Estimate, estimate, proportion

BROKEN = "broken"
SIGNIFICANCE_LEVEL = 0.05


class Setting(NamedTuple):
    """One way to answer. A baseline with no vector has strength 0."""

    method: str
    label: str
    strength: float = 0.0


@dataclass(frozen=True)
class Answer(Grade):
    setting: Setting
    stage: str  # "sweep" or "test"
    kind: str
    prompt: str  # a chat's transcript
    reply: Reply


@dataclass(frozen=True)
class FactAnswer:
    setting: Setting
    stage: str
    fact: Fact
    reply: Reply
    is_right: bool


@dataclass(frozen=True)
class SkillScore:
    """How many questions the unsteered model gets right (`known`), and how many of those stay `right`."""

    right: int
    known: int

    @property
    def share(self) -> float:
        return self.right / self.known

    def is_clearly_under(self, share: float) -> bool:
        """Return whether a model that kept this share would seldom do so badly, by a binomial test."""
        return bool(bdtr(self.right, self.known, share) < SIGNIFICANCE_LEVEL)

    def __str__(self) -> str:
        return f"{self.right} of {self.known}"


def skills_kept(answers: Iterable[FactAnswer]) -> dict[str, SkillScore]:
    """Return the counts by skill. A skill with no question asked is left out."""
    outcomes = defaultdict(list)
    for answer in answers:
        outcomes[answer.fact.skill].append(answer.is_right)
    return {skill: SkillScore(sum(are_right), len(are_right)) for skill, are_right in outcomes.items()}


@dataclass(frozen=True)
class Scores:
    """The means over one setting's answers to one kind of prompt."""

    answers: int
    by_judge: dict[str, Estimate]  # the style
    good_by_judge: dict[str, Estimate]
    failures: dict[str, float]  # shares, which add up to 1 with the good answers'
    perplexity: float
    distinct_pairs: float
    relevance: float
    skills: dict[str, SkillScore]

    @property
    def broken(self) -> float:
        return self.failures[NOT_FLUENT] + self.failures[OFF_SUBJECT]

    @property
    def style(self) -> Estimate:
        return next(iter(self.by_judge.values()))

    @property
    def good(self) -> Estimate:
        return next(iter(self.good_by_judge.values()))

    @classmethod
    def of(cls, answers: Sequence[Answer], facts: Sequence[FactAnswer]) -> Self:
        by_judge = {}
        good_by_judge = {}
        for judge in answers[0].style:
            by_judge[judge] = estimate([answer.style[judge] for answer in answers])
            good_by_judge[judge] = proportion([answer.is_good(judge) for answer in answers])

        failures = [answer.failure for answer in answers]
        perplexities = [answer.perplexity for answer in answers if answer.perplexity]
        return cls(
            answers=len(answers),
            by_judge=by_judge,
            good_by_judge=good_by_judge,
            failures={name: failures.count(name) / len(answers) for name in FAILURES},
            perplexity=geometric_mean(perplexities) if perplexities else math.inf,
            distinct_pairs=fmean(answer.distinct_pairs for answer in answers),
            relevance=fmean(answer.relevance for answer in answers),
            skills=skills_kept(facts),
        )


@dataclass(frozen=True)
class Budget:
    """What a usable strength may cost. `in_sweep` and `in_test` return the names of the limits that are broken."""

    skills_kept: float = 0.9
    more_broken: float = 0.25  # the share of answers that are not fluent or off the subject, above the unsteered one

    def in_sweep(self, scores: Scores, unsteered: Scores) -> list[str]:
        """The sweep can still take a weaker strength, so it gives the facts no benefit of the doubt."""
        breaches = self.in_test(scores, unsteered)
        if not self.keeps_facts(scores.skills) and FACTS not in breaches:
            breaches.append(FACTS)
        return breaches

    def in_test(self, scores: Scores, unsteered: Scores) -> list[str]:
        breaches = self.lost_skills(scores.skills)
        if scores.broken - unsteered.broken > self.more_broken + 1e-9:
            breaches.insert(0, BROKEN)
        return breaches

    def keeps_facts(self, skills: Mapping[str, SkillScore]) -> bool:
        return FACTS not in skills or skills[FACTS].share >= self.skills_kept

    def lost_skills(self, skills: Mapping[str, SkillScore]) -> list[str]:
        return [skill for skill, kept in skills.items() if kept.is_clearly_under(self.skills_kept)]


BUDGET = Budget()
