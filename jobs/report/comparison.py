"""A run's comparison. Each field is the key of compare.json with the same name; docs/report.md explains them."""

from dataclasses import dataclass, field

from steering.evaluation.evaluate import Evaluation
from steering.evaluation.facts import FactSet
from steering.evaluation.pairs import PairShift
from steering.evaluation.prompt_sets import PromptSet
from steering.evaluation.scores import Budget, Setting

FORMAT = 1
DRAWN_CLASSES = 12


@dataclass(frozen=True)
class Protocol:
    prompts: list[PromptSet]
    facts: FactSet
    budget: Budget
    contrast: dict[str, str]  # these three by label
    ask: dict[str, str]
    judge_labels: dict[str, str]
    strengths: tuple[float, ...] | None
    shares: tuple[float, ...] | None  # of the residual, to sweep as well
    answer_only: bool
    max_new_tokens: int
    system: str | None
    prompt_template: str | None
    embedding_model: str
    thinking: bool = False

    @property
    def labels(self) -> list[str]:
        return list(self.ask)

    @property
    def kinds(self) -> list[str]:
        return [prompts.kind for prompts in self.prompts]


@dataclass(frozen=True)
class JudgeAccuracy:
    name: str
    accuracy: float | None
    held_out: int
    fitted_on: int
    from_the_run: int


@dataclass(frozen=True)
class LayerProbe:
    method: str
    sentences: int
    layer: int
    auc: float


@dataclass(frozen=True)
class RocCurve(LayerProbe):
    low: float
    high: float
    shuffled_auc: float
    true_positive_rates: list[float] = field(repr=False)


@dataclass(frozen=True)
class VectorSize:
    method: str
    label: str
    sentences: int
    residual_share: float
    halves_cosine: float | None
    sentences_to_settle: int | None


@dataclass(frozen=True)
class MethodCosine:
    label: str
    first: str
    second: str
    cosine: float | None


@dataclass(frozen=True)
class ClassCosine:
    method: str
    first: str
    second: str
    cosine: float | None


@dataclass(frozen=True)
class Geometry:
    vectors: list[VectorSize]
    between_methods: list[MethodCosine]
    between_classes: list[ClassCosine]


@dataclass(frozen=True)
class LossHistogram:
    max_loss: float
    done: int
    kept: int
    bin_width: float
    counts: list[int]


@dataclass(frozen=True)
class Cost:
    method: str
    sentences: int = 0
    tokens: int = 0
    seconds: float = 0.0
    answers: int = 0
    answer_tokens: int = 0
    answer_seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Comparison(Evaluation):
    format: int = FORMAT
    model: str
    revision: str | None
    dtype: str
    layers: list[int]
    recipe: str
    labels: list[str]
    methods: list[str]
    protocol: Protocol = field(repr=False)
    judges: list[JudgeAccuracy]
    reward_judge: str | None  # of refining. It is none of `judges`
    pairs: list[PairShift] = field(repr=False)
    probe: list[LayerProbe] = field(repr=False)
    roc: list[RocCurve]
    notes: list[str]
    geometry: Geometry
    losses: LossHistogram | None
    cost: list[Cost]

    @property
    def recommended(self) -> set[Setting]:
        return {Setting(row.method, row.label, row.strength) for row in self.best if row.within_budget}

    @property
    def chosen_pairs(self) -> list[PairShift]:
        """At the strengths that were tested, in the order of the classes and methods."""
        tested = {(row.method, row.label, row.strength) for row in self.results}
        rows = (row for row in self.pairs if (row.method, row.label, row.strength) in tested)
        return sorted(rows, key=lambda row: (self.labels.index(row.label), self.methods.index(row.method)))

    @property
    def on_reward(self) -> str:
        if not self.reward_judge:
            return ""
        return (
            f"The reward of refining had the {self.reward_judge} judge, a linear probe on the model's own activations. "
            f"The verdicts rest on the {self.judges[0].name} judge, which was not in the reward."
        )

    @property
    def drawn_labels(self) -> list[str]:
        """The classes that the page has room for in its figures and its answers."""
        return self.labels[:DRAWN_CLASSES]
