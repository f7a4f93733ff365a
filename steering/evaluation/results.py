"""What an evaluation finds."""

from dataclasses import dataclass

from steering.evaluation.baselines import PROMPTED, UNSTEERED
from steering.evaluation.intervals import Estimate
from steering.evaluation.scores import SkillScore

LEVEL = 0.1  # a difference in good answers under this is too small to matter


@dataclass(frozen=True)
class Result:
    """The scores of one method at one strength, toward one class, on one kind of prompt."""

    method: str
    label: str
    strength: float
    residual_share: float
    kind: str
    answers: int
    style: float
    low: float  # these two bound the style's 95% interval
    high: float
    clear_gain: bool  # over the unsteered model
    perplexity: float
    distinct_pairs: float
    relevance: float
    over_budget: list[str]  # like `skills`, this is the same for all of a setting's kinds of prompt
    judges: dict[str, Estimate]
    good: float  # the share of good answers, by the first judge
    good_low: float
    good_high: float
    good_by_judge: dict[str, Estimate]
    failures: dict[str, float]  # the other answers' shares, by their first fault
    skills: dict[str, SkillScore]  # those that were tested
    facts_known: int  # the questions of fact that the unsteered model gets right
    facts_kept: float | None  # the share of those that are still right

    @property
    def good_count(self) -> str:
        return f"{round(self.good * self.answers)} of {self.answers}"


@dataclass(frozen=True)
class Difference:
    """The first method's share of good answers minus the second's, paired by prompt, with its 95% interval."""

    label: str
    judge: str
    first: str
    second: str
    mean: float
    low: float
    high: float

    @property
    def is_clear_gain(self) -> bool:
        return self.low > 0


@dataclass(frozen=True)
class Recommendation:
    """The strength that the sweep chose for one style vector."""

    method: str
    label: str
    strength: float
    residual_share: float
    within_budget: bool  # in both the sweep and the test
    helps: bool  # whether it clearly beats the unsteered model on the test
    same_as: str | None  # an earlier method with an equal vector, which was swept in its place
    file: str
    rejected: list[float]  # earlier choices, which lost a skill in the sweep

    @property
    def is_usable(self) -> bool:
        return self.within_budget and self.helps


@dataclass(frozen=True)
class Verdict:
    label: str
    advice: str  # the method to use, which is `unsteered` if nothing helps
    text: str  # the advice as one sentence
    cautions: list[str]
    favoured: str  # the vector that did best in the sweep
    strength: float
    file: str
    usable: bool  # whether that vector passed the test
    winner: str | None  # the method that is clearly above all others, which may be asking in the prompt
    ranking: str  # a sentence on the winner, or on why there is none
    judges_agree: bool

    @property
    def advises_vector(self) -> bool:
        return self.advice not in (PROMPTED, UNSTEERED)
