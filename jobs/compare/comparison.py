"""A comparison's results, which `compare.json` and `answers.json` store.

Each field of `Comparison` is the key with the same name in one of those files. docs/report.md explains them.
"""

import json
import math
import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from jobs.run import upgrade
from jobs.wording import EXAMPLE_PROMPT
from steering.errors import InputError
from steering.evaluation.bench import TEST
from steering.evaluation.evaluate import Evaluation
from steering.evaluation.facts import FactSet
from steering.evaluation.intervals import Estimate
from steering.evaluation.pairs import PairChange, PairShift
from steering.evaluation.prompt_sets import CHATS, PromptSet
from steering.evaluation.results import Recommendation, Result, Verdict
from steering.evaluation.scores import Budget, Setting
from steering.evaluation.verdict import harm_in_words
from steering.files import atomic_write
from steering.model.edits import ADD
from steering.model.prompts import Prompt

FORMAT = 1
RESULTS_FILE = "compare.json"
ANSWERS_FILE = "answers.json"
DRAWN_CLASSES = 12
WEAK_JUDGE = 0.3  # a judge is weak if its accuracy is less than this share of the way from chance to 1

Outcomes = dict[tuple[str, str], list[bool]]  # by method and label, whether the answer to each test prompt is good


@dataclass(frozen=True)
class ComparisonProtocol:
    prompts: list[PromptSet]  # one set for each kind of prompt. The first decides the verdict
    own_test_prompts: int  # how many test prompts of the first set are from the user's rows
    facts: FactSet
    exercises: FactSet  # questions that test skills other than recalling facts
    budget: Budget
    contrast: dict[str, str]  # by label. It is empty unless every class has words
    ask: dict[str, str]  # by label
    judge_labels: dict[str, str]  # by label
    toward: list[str]  # the labels to steer toward. The judges know the others too
    strengths: tuple[float, ...] | None
    shares: tuple[float, ...] | None  # further strengths to sweep, as shares of the residual
    answer_only: bool
    max_new_tokens: int
    system: str | None
    prompt_template: str | None
    embedding_model: str
    thinking: bool = False
    mode: str = ADD  # in any other mode, a good answer is one without the style

    @property
    def labels(self) -> list[str]:
        return list(self.ask)

    @property
    def kinds(self) -> list[str]:
        return [prompts.kind for prompts in self.prompts]

    def prompts_and_questions(self) -> list[Prompt]:
        """Return every prompt and every question of fact, from both the sweep and the test."""
        prompts: list[Prompt] = []
        for prompt_set in self.prompts:
            prompts += prompt_set.sweep + prompt_set.test
        questions = [fact.question for fact in self.facts.sweep + self.facts.test]
        return [*prompts, *questions]


@dataclass(frozen=True)
class JudgeAccuracy:
    name: str
    accuracy: float | None
    held_out: int
    fitted_on: int
    from_the_run: int

    def is_weak(self, classes: int) -> bool:
        if self.accuracy is None:
            return False
        chance = 1 / classes
        return self.accuracy < chance + WEAK_JUDGE * (1 - chance)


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


@dataclass(frozen=True)
class Influence:
    method: str
    label: str
    text: str
    influence: float


@dataclass(frozen=True)
class SampleAnswers:
    label: str
    text: str


class MethodRow(NamedTuple):
    result: Result
    in_chats: Result | None
    remark: str


def _remark(result: Result, vector: Recommendation | None) -> str:
    if result.over_budget:
        return harm_in_words(result.over_budget)
    if vector and not vector.within_budget:
        return "no usable strength"
    if vector and not vector.helps:
        return "no clear gain"
    return ""


@dataclass(frozen=True, kw_only=True)
class Comparison(Evaluation):
    format: int = FORMAT
    model: str
    revision: str | None
    dtype: str
    layers: list[int]
    recipe: str | None = None  # None if there is no run. The fields after `notes` are then empty
    labels: list[str]
    methods: list[str]
    protocol: ComparisonProtocol = field(repr=False)
    judges: list[JudgeAccuracy]
    cost: list[Cost]
    geometry: Geometry
    notes: list[str]
    learned_from: dict[str, str] = field(default_factory=dict)  # by label, what the refined vector learned from
    pairs: list[PairShift] = field(default_factory=list, repr=False)
    pair_changes: list[PairChange] = field(default_factory=list, repr=False)
    probe: list[LayerProbe] = field(default_factory=list, repr=False)
    roc: list[RocCurve] = field(default_factory=list)
    written: list[SampleAnswers] = field(default_factory=list)
    influences: list[Influence] = field(default_factory=list, repr=False)
    losses: LossHistogram | None = None

    def save(self, folder: Path) -> None:
        results = dict(vars(self))
        answers = {name: results.pop(name) for name in ("answers", "fact_answers", "pair_changes")}
        with atomic_write(folder / ANSWERS_FILE) as file:
            file.write(json.dumps(rounded(answers)).encode())
        with atomic_write(folder / RESULTS_FILE) as file:
            file.write(json.dumps(rounded(results), indent=2).encode() + b"\n")

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """Return the comparison that was last saved in this folder, if there is one."""
        if not (folder / RESULTS_FILE).exists():
            return None
        stored: dict[str, Any] = {}
        for path in (folder / RESULTS_FILE, folder / ANSWERS_FILE):
            if path.exists():
                with _explaining_damage(path):
                    stored |= json.loads(path.read_bytes())
        with _explaining_damage(folder / RESULTS_FILE):
            stored = upgrade.comparison(stored, folder)
            for row in stored["results"] + stored["sweep"]:
                _restore_result(row)
            return msgspec.convert(stored, cls)

    def outcomes(self) -> Outcomes:
        """Return the outcomes on the test prompts that decide the verdict."""
        outcomes: Outcomes = defaultdict(list)
        for answer in self.answers:
            if (answer.stage, answer.kind) == (TEST, self.protocol.kinds[0]):
                outcomes[answer.setting.method, answer.setting.label].append(not answer.failure)
        for vector in self.best:
            if vector.same_as and (vector.same_as, vector.label) in outcomes:  # equal vectors were tested once
                outcomes[vector.method, vector.label] = outcomes[vector.same_as, vector.label]
        return dict(outcomes)

    def rows_toward(self, label: str) -> list[MethodRow]:
        """Return the table under a class's verdict."""
        results = {(row.method, row.kind): row for row in self.results if row.label == label}
        vectors = {row.method: row for row in self.best if row.label == label}
        rows = []
        for method in self.methods:
            result = results.get((method, self.protocol.kinds[0]))
            if result:
                in_chats = results.get((method, CHATS))
                remark = _remark(result, vectors.get(method))
                rows.append(MethodRow(result, in_chats, remark))
        return rows

    @property
    def recommended(self) -> set[Setting]:
        return {Setting(row.method, row.label, row.strength) for row in self.best if row.is_usable}

    @property
    def chosen_pairs(self) -> list[PairShift]:
        """Return the pair shifts at the tested strengths, in the order of the classes and methods."""
        tested = {(row.method, row.label, row.strength) for row in self.results}
        rows = (row for row in self.pairs if (row.method, row.label, row.strength) in tested)
        return sorted(rows, key=lambda row: (self.labels.index(row.label), self.methods.index(row.method)))

    @property
    def on_refining(self) -> str:
        sentences = [
            f"Toward {label}, `refined` learned from {sources}." for label, sources in self.learned_from.items()
        ]
        return " ".join(sentences)

    @property
    def drawn_labels(self) -> list[str]:
        """Return the classes that the page has room for in its figures and its answers."""
        return self.labels[:DRAWN_CLASSES]


def rounded(value: Any) -> Any:
    """Return the value as JSON holds it: with five significant digits, and null for what is not finite."""
    if isinstance(value, Estimate):
        value = value._asdict()
    elif is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: item if key in ("strength", "strengths") else rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [rounded(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    return value


@contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged. Run `stylevec compare` again, which reuses its answers.") from error


def _restore_result(row: dict[str, Any]) -> None:
    """Undo what `rounded` did to a `Result`, other than the rounding."""
    for name in ("judges", "good_by_judge"):
        row[name] = {judge: Estimate(**interval) for judge, interval in row[name].items()}
    if row["perplexity"] is None:
        row["perplexity"] = math.inf


def generate_command(file: str, verdict: Verdict, comparison: Comparison) -> str:
    """Return the command that steers as the verdict advises, with the prompt settings that the comparison used."""
    protocol = comparison.protocol
    removes_style = protocol.mode != ADD
    is_outside_run = Path(verdict.file).is_absolute()
    file_has_recommendation = not is_outside_run and not removes_style
    options = {
        "--vector": file,
        "--mode": protocol.mode if removes_style else None,
        "--strength": None if file_has_recommendation else f"{verdict.strength:g}",
        "--model": comparison.model if is_outside_run else None,
        "--prompt-template": protocol.prompt_template,
        "--system": protocol.system,
    }
    words = ["stylevec", "generate", EXAMPLE_PROMPT]
    for flag, value in options.items():
        if value:
            words += [flag, str(value)]
    if protocol.thinking:
        words.append("--thinking")
    if protocol.answer_only and not file_has_recommendation:
        words.append("--answer-only")
    return shlex.join(words)
