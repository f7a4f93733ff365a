"""What an evaluation finds."""

from dataclasses import dataclass

from steering.evaluation.scores import Estimate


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
    over_budget: list[str]
    judges: dict[str, Estimate]


@dataclass(frozen=True)
class Recommendation:
    """The strength that the sweep chose for one style vector."""

    method: str
    label: str
    strength: float
    residual_share: float
    within_budget: bool
    same_as: str | None  # an earlier method with an equal vector, which was swept in its place
    file: str


@dataclass(frozen=True)
class Verdict:
    label: str
    favoured: str  # the method to use
    strength: float
    file: str
    winner: str | None  # the method that is clearly above all others, which may be asking in the prompt
    text: str
