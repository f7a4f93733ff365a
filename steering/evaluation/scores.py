"""Scored answers, their means for each setting, and the budget that a strength must keep."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Self

from steering.evaluation.answering import Reply
from steering.evaluation.facts import Fact
from steering.evaluation.intervals import Estimate, estimate, proportion
from steering.evaluation.standard import FAILURES, NOT_IN_STYLE, distinct_pairs, mean_perplexity


class Setting(NamedTuple):
    """One way to answer. A baseline with no vector has strength 0."""

    method: str
    label: str
    strength: float = 0.0


@dataclass(frozen=True)
class Answer:
    setting: Setting
    stage: str  # "sweep", "test", or "rejected" for a test that its strength failed
    kind: str
    prompt: str
    reply: Reply
    style: dict[str, float]  # by judge, the one that chooses first
    in_style: dict[str, bool]
    relevance: float  # the cosine between the embeddings of prompt and answer
    flaw: str | None  # apart from its style

    @property
    def distinct_pairs(self) -> float:
        return distinct_pairs(self.reply.text, self.reply.token_ids)

    @property
    def failure(self) -> str | None:
        """Why it is no good answer, by the first judge."""
        return self.flaw or (None if next(iter(self.in_style.values())) else NOT_IN_STYLE)

    def is_good(self, judge: str) -> bool:
        return self.in_style[judge] and not self.flaw


@dataclass(frozen=True)
class FactAnswer:
    setting: Setting
    stage: str
    fact: Fact
    reply: Reply
    is_right: bool


def share_right(facts: Sequence[FactAnswer]) -> float | None:
    return fmean(fact.is_right for fact in facts) if facts else None


@dataclass(frozen=True)
class Scores:
    """Of one setting's answers to one kind of prompt."""

    answers: int
    by_judge: dict[str, Estimate]  # the style
    good_by_judge: dict[str, Estimate]
    failures: dict[str, float]  # shares, which add up to 1 with the good answers'
    perplexity: float
    distinct_pairs: float
    relevance: float
    facts_known: int  # the questions that the unsteered model gets right
    facts_kept: float | None  # the share of those that are still right

    @property
    def style(self) -> Estimate:
        return next(iter(self.by_judge.values()))

    @property
    def good(self) -> Estimate:
        return next(iter(self.good_by_judge.values()))

    @classmethod
    def of(cls, answers: Sequence[Answer], facts: Sequence[FactAnswer]) -> Self:
        judges = answers[0].style
        return cls(
            answers=len(answers),
            by_judge={judge: estimate([answer.style[judge] for answer in answers]) for judge in judges},
            good_by_judge={judge: proportion([answer.is_good(judge) for answer in answers]) for judge in judges},
            failures={name: fmean(answer.failure == name for answer in answers) for name in FAILURES},
            perplexity=mean_perplexity(answer.reply for answer in answers),
            distinct_pairs=fmean(answer.distinct_pairs for answer in answers),
            relevance=fmean(answer.relevance for answer in answers),
            facts_known=len(facts),
            facts_kept=share_right(facts),
        )


def scores_of(answers: Iterable[Answer], facts: Iterable[FactAnswer]) -> dict[tuple[Setting, str], Scores]:
    """By setting and kind of prompt."""
    groups, by_setting = defaultdict(list), defaultdict(list)
    for answer in answers:
        groups[answer.setting, answer.kind].append(answer)
    for fact in facts:
        by_setting[fact.setting].append(fact)
    return {key: Scores.of(group, by_setting[key[0]]) for key, group in groups.items()}


@dataclass(frozen=True)
class Budget:
    """Set against the unsteered model's scores on the same prompts, so that it suits any model."""

    perplexity_ratio: float = 3.0
    relevance_ratio: float = 0.7
    distinct_pairs: float = 0.85
    distinct_pairs_ratio: float = 0.9  # where that is less, for a model that repeats itself anyway
    facts_kept: float = 0.9

    def keeps_facts(self, share: float | None) -> bool:
        return share is None or share >= self.facts_kept

    def breaches(self, scores: Scores, unsteered: Scores) -> list[str]:
        fewest_pairs = min(self.distinct_pairs, self.distinct_pairs_ratio * unsteered.distinct_pairs)
        kept = {
            "perplexity": scores.perplexity <= self.perplexity_ratio * unsteered.perplexity,
            "repetition": scores.distinct_pairs >= fewest_pairs,
            "relevance": scores.relevance >= min(self.relevance_ratio * unsteered.relevance, unsteered.relevance),
            "facts": self.keeps_facts(scores.facts_kept),
        }
        return [name for name, is_kept in kept.items() if not is_kept]


BUDGET = Budget()
