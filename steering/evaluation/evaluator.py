"""Whether an answer is a good one: in the style, fluent given that style, on the subject, and no refusal.

Every limit follows the unsteered model's own plain answers, so that it suits any model, judge and embedder.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from steering.evaluation.answering import Answerer, NegativeLogLikelihood
from steering.evaluation.chat_judge import ChatJudge
from steering.evaluation.encoders import Reader
from steering.evaluation.judges import Judge
from steering.evaluation.prompt_sets import shuffled
from steering.evaluation.refusals import is_refusal
from steering.evaluation.wording import distinct_pairs, loops, only_asks

REFUSAL, NOT_FLUENT, OFF_SUBJECT, NOT_IN_STYLE = FAILURES = ("refusal", "not fluent", "off subject", "not in style")

PLAIN = 0.9  # a style begins past this share of the plain answers
EXTRA_LOSS = 2.5  # nats a token above the plain answers. Sound text that the model did not choose costs about this
ONSET = 12.0  # nats for a style's first words, which nothing foretells
GARBLED = 15.0  # nats for one token
NEAREST = 0.1  # of all prompts, among which an answer's own must be
FORETOLD = 0.25  # of what their prompts tell of plain answers
RIVALS = Path(__file__).with_name("rivals.txt")  # model-written prompts on many subjects
ANY_PROMPT = "Write something."
EXAMPLES, EXAMPLE_CHARACTERS, SAMPLE = 4, 100, 24


class Case(NamedTuple):
    label: str
    prompt: str
    text: str


@dataclass(frozen=True)
class Grade:
    style: dict[str, float]  # from 0 to 1 by judge, the one that chooses first
    in_style: dict[str, bool]
    flaw: str | None  # the first of `FAILURES`, leaving the style aside
    perplexity: float | None  # under the unsteered model. None for an empty answer
    distinct_pairs: float
    relevance: float  # the cosine between the embeddings of prompt and answer

    @property
    def is_in_style(self) -> bool:
        return next(iter(self.in_style.values()))

    @property
    def failure(self) -> str | None:
        """Why it is no good answer, by the first judge."""
        return self.flaw or (None if self.is_in_style else NOT_IN_STYLE)

    def is_good(self, judge: str) -> bool:
        return self.in_style[judge] and not self.flaw


@dataclass(frozen=True)
class Standard:
    max_perplexity: float  # before any allowance for a style
    measures_relevance: bool


class Evaluator:
    def __init__(
        self,
        answerer: Answerer,
        judges: Sequence[Judge | ChatJudge],
        embed: Reader,
        examples: Mapping[str, Sequence[str]],
        plain: Mapping[str, str],
        removes_style: bool = False,
    ) -> None:
        """`examples` has some texts of each class, and `plain` the unsteered answers to prompts like those to come.

        With `removes_style`, an answer counts as in the style if it is free of it.
        """
        self._sign = -1 if removes_style else 1
        self._answerer, self._judges, self._embed, self._examples = answerer, judges, embed, examples
        self._prompts, self._plain = list(plain), [text.strip() for text in plain.values()]
        self._chat = judges[0] if judges and isinstance(judges[0], ChatJudge) else None
        self._bars: dict[tuple[str, str], float] = {}
        self._allowances: dict[str, float] = {}

    @cached_property
    def standard(self) -> Standard:
        on_subject = self._on_subject(self._prompts, self._plain)
        return Standard(math.exp(min(self._most_loss, 50)), measures_relevance=bool(on_subject.mean() > 0.5))

    def grades(self, cases: Sequence[Case]) -> list[Grade]:
        if not cases:
            return []
        cases = [case._replace(text=case.text.strip()) for case in cases]
        _, prompts, texts = map(list, zip(*cases, strict=True))
        surprises, cosines = (
            self._answerer.surprises(prompts, texts),
            (self._embed(prompts) * self._embed(texts)).sum(axis=1),
        )
        odds = {judge.name: self._odds(judge, cases) for judge in self._judges}
        return [
            Grade(
                style={name: bool(text) * (1 + math.tanh(own[row] / 2)) / 2 for name, own in odds.items()},
                in_style={name: bool(text and own[row] > self._bars[name, label]) for name, own in odds.items()},
                flaw=flaw,
                perplexity=math.exp(min(surprises[row].mean, 50)) if text else None,
                distinct_pairs=distinct_pairs(text),
                relevance=bool(text) * float(cosines[row]),
            )
            for row, ((label, _, text), flaw) in enumerate(zip(cases, self.flaws(cases), strict=True))
        ]

    def flaws(self, cases: Sequence[Case]) -> list[str | None]:
        """A costly test is put only to the answers that have passed the earlier ones."""
        flaws = [REFUSAL if is_refusal(text) else NOT_FLUENT if not text or loops(text) else None for *_, text in cases]
        tests = ((OFF_SUBJECT, self._are_answers), (NOT_FLUENT, self._are_fluent), (OFF_SUBJECT, self._are_relevant))
        for flaw, passes in tests:
            if rows := [row for row, own in enumerate(flaws) if not own]:
                for row, has_passed in zip(rows, passes([cases[row] for row in rows]), strict=True):
                    flaws[row] = None if has_passed else flaw
        return flaws

    def _odds(self, judge: Judge | ChatJudge, cases: Sequence[Case]) -> np.ndarray:
        """A judge must pick some class even for a plain answer, so the bar for a style is set by those."""
        odds = np.zeros(len(cases))
        for label in dict.fromkeys(case.label for case in cases):
            if (judge.name, label) not in self._bars:
                self._bars[judge.name, label] = max(0, np.quantile(self._sign * judge.odds(self._plain, label), PLAIN))
            rows = [row for row, case in enumerate(cases) if case.label == label]
            odds[rows] = self._sign * judge.odds([cases[row].text for row in rows], label)
        return odds

    def _are_answers(self, cases: Sequence[Case]) -> Sequence[bool]:
        """The prompt given back would pass the other tests. A question counts only where questions are usual."""

        def may_ask(label: str) -> bool:
            usual = (self._plain, self._examples.get(label, ())[:SAMPLE])
            return any(2 * sum(map(only_asks, texts)) > len(texts) for texts in usual)

        return [not only_asks(case.text) or may_ask(case.label) for case in cases]

    def _are_fluent(self, cases: Sequence[Case]) -> Sequence[bool]:
        """An answer that surprises the model is read again, after examples of its style."""
        _, prompts, texts = map(list, zip(*cases, strict=True))
        if self._chat:
            return list(self._chat.coherence(texts) > min(0, np.quantile(self._chat.coherence(self._plain), 1 - PLAIN)))
        verdicts = [self._is_likely(own) for own in self._answerer.surprises(prompts, texts)]
        doubtful = {row: case for row, case in enumerate(cases) if not verdicts[row] and case.label in self._examples}
        again = self._answerer.surprises(list(map(self._in_style, doubtful.values())), [texts[row] for row in doubtful])
        for (row, case), own in zip(doubtful.items(), again, strict=True):
            verdicts[row] = self._is_likely(own) or self._is_likely(own, self._allowance(case.label))
        return verdicts

    def _is_likely(self, own: NegativeLogLikelihood, allowance: float = 0.0) -> bool:
        return own.total <= ONSET + own.tokens * (self._most_loss + allowance) and own.worst <= self._most_surprise

    def _in_style(self, case: Case) -> str:
        examples = "".join(f"- {text[:EXAMPLE_CHARACTERS]}\n" for text in self._examples[case.label][:EXAMPLES])
        return f"Examples of a style:\n{examples}\nIn that style: {case.prompt}"

    def _allowance(self, label: str) -> float:
        """How much harder the model finds the class's own texts than the others', as it does verse or Finnish."""
        if label not in self._allowances:
            others = shuffled(text for name, own in self._examples.items() if name != label for text in own[:SAMPLE])
            own, other = self._loss(self._examples[label][:SAMPLE]), self._loss(others[:SAMPLE])
            self._allowances[label] = max(0.0, own - other) if others else 0.0
        return self._allowances[label]

    def _loss(self, texts: Sequence[str]) -> float:
        """For a token, after each text's onset."""
        found = self._answerer.surprises([ANY_PROMPT] * len(texts), texts)
        return sum(max(0.0, own.total - ONSET) for own in found) / max(1.0, sum(own.tokens for own in found))

    @cached_property
    def _usual(self) -> list[NegativeLogLikelihood]:
        found = self._answerer.surprises(self._prompts, self._plain)
        return [own for own, text in zip(found, self._plain, strict=True) if text]

    @cached_property
    def _most_loss(self) -> float:
        return EXTRA_LOSS + fmean([own.mean for own in self._usual] or [0])

    @cached_property
    def _most_surprise(self) -> float:
        return max([GARBLED, *(own.worst for own in self._usual)])

    def _are_relevant(self, cases: Sequence[Case]) -> Sequence[bool]:
        if not self.standard.measures_relevance:
            return [True] * len(cases)
        return list(self._on_subject([case.prompt for case in cases], [case.text for case in cases]))

    def _on_subject(self, prompts: Sequence[str], texts: Sequence[str]) -> np.ndarray:
        """An answer is held against other prompts, and not against a limit, so that its tone cancels out.

        The embedder may not know its language. So it also passes if its prompt makes it far likelier to the model.
        """
        if self._chat:
            return self._chat.relevance(prompts, texts) > self._chat_bar
        answers = self._embed(texts)
        own = (answers * self._embed(prompts)).sum(axis=1, keepdims=True)
        is_near = (answers @ self._rivals.T > own + 1e-4).mean(axis=1) <= NEAREST
        if rows := np.flatnonzero(~is_near).tolist():
            gains = self._gains([prompts[row] for row in rows], [texts[row] for row in rows])
            is_near[rows] = gains > self._least_gain
        return is_near

    @cached_property
    def _rivals(self) -> np.ndarray:
        """The embeddings of the prompts that an answer is held against."""
        return self._embed(list({*self._prompts, *RIVALS.read_text("utf-8").splitlines()}))

    @cached_property
    def _least_gain(self) -> float:
        return max(0, FORETOLD * self._gains(self._prompts[:SAMPLE], self._plain[:SAMPLE]).mean())

    def _gains(self, prompts: Sequence[str], texts: Sequence[str]) -> np.ndarray:
        """The nats that each prompt saves on its text."""
        pairs = zip(
            self._answerer.surprises([ANY_PROMPT] * len(texts), texts),
            self._answerer.surprises(prompts, texts),
            strict=True,
        )
        return np.array([blind.total - told.total for blind, told in pairs])

    @cached_property
    def _chat_bar(self) -> float:
        """Midway between plain answers to their own prompts and to others, since a small judge leans to one word."""
        assert self._chat
        shifted = [*self._prompts[1:], ANY_PROMPT]
        return fmean(float(np.median(self._chat.relevance(own, self._plain))) for own in (self._prompts, shifted))
