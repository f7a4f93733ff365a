"""Grading answers. A good answer is in the style, is fluent given that style, is on the subject, and is no refusal.

Every threshold is set from the unsteered model's plain answers, so that it suits any model, judge and embedder.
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
from steering.evaluation.encoders import Encoder
from steering.evaluation.judges import Judge
from steering.evaluation.prompt_sets import distinct_shuffled
from steering.evaluation.refusals import is_refusal
from steering.evaluation.wording import distinct_pairs, loops, only_asks

REFUSAL = "refusal"
NOT_FLUENT = "not fluent"
OFF_SUBJECT = "off subject"
NOT_IN_STYLE = "not in style"
FAILURES = (REFUSAL, NOT_FLUENT, OFF_SUBJECT, NOT_IN_STYLE)

PLAIN_QUANTILE = 0.9  # an answer is in the style if it scores above this share of the plain answers

# Fluency, in nats of negative log-likelihood (NLL) under the unsteered model.
EXTRA_NLL = 2.5  # per token, above the plain answers. Sound text that the model did not choose costs about this
OPENING_NLL = 12.0  # allowed for a style's first words, which nothing predicts
GARBLED_NLL = 15.0  # a single token above this counts as garbled

# Relevance.
MAX_NEARER_RIVALS = 0.1  # the share of all prompts that may be nearer to an answer than the prompt that it answers
MIN_GAIN_SHARE = 0.25  # of the log-likelihood that plain answers gain from their prompts
RIVALS = Path(__file__).with_name("rivals.txt")  # model-written prompts on many subjects
ANY_PROMPT = "Write something."

SHOWN_EXAMPLES = 4  # of a style, in the prompt of the second test of fluency
EXAMPLE_CHARACTERS = 100
SAMPLE_SIZE = 24  # texts, from which a threshold is estimated


class Case(NamedTuple):
    label: str
    prompt: str
    text: str


@dataclass(frozen=True)
class Grade:
    style: dict[str, float]  # from 0 to 1, by judge. The first judge is the one that decides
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
        """Return why the answer is not a good one by the first judge, or None if it is."""
        if self.flaw:
            return self.flaw
        return None if self.is_in_style else NOT_IN_STYLE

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
        embed: Encoder,
        examples: Mapping[str, Sequence[str]],
        plain: Mapping[str, str],
        removes_style: bool = False,
    ) -> None:
        """`examples` has some texts of each class, and `plain` the unsteered answers to prompts like those to come.

        With `removes_style`, an answer counts as in the style if it is free of it.
        """
        self._answerer = answerer
        self._judges = judges
        self._embed = embed
        self._examples = examples
        self._plain_prompts = list(plain)
        self._plain_answers = [text.strip() for text in plain.values()]
        self._sign = -1 if removes_style else 1
        self._chat_judge = judges[0] if judges and isinstance(judges[0], ChatJudge) else None
        self._style_thresholds: dict[tuple[str, str], float] = {}  # by judge and label
        self._allowances: dict[str, float] = {}  # by label

    @cached_property
    def standard(self) -> Standard:
        on_subject = self._on_subject(self._plain_prompts, self._plain_answers)
        return Standard(_perplexity(self._max_mean_nll), measures_relevance=bool(on_subject.mean() > 0.5))

    def grades(self, cases: Sequence[Case]) -> list[Grade]:
        if not cases:
            return []
        cases = [case._replace(text=case.text.strip()) for case in cases]
        prompts = [case.prompt for case in cases]
        texts = [case.text for case in cases]
        nlls = self._answerer.negative_log_likelihoods(prompts, texts)
        cosines = (self._embed(prompts) * self._embed(texts)).sum(axis=1)
        log_odds = {judge.name: self._log_odds(judge, cases) for judge in self._judges}
        flaws = self.flaws(cases)

        grades = []
        for row, (label, _, text) in enumerate(cases):
            style = {}
            in_style = {}
            for judge, odds in log_odds.items():
                style[judge] = _sigmoid(odds[row]) if text else 0.0
                in_style[judge] = bool(text and odds[row] > self._style_thresholds[judge, label])
            grade = Grade(
                style=style,
                in_style=in_style,
                flaw=flaws[row],
                perplexity=_perplexity(nlls[row].mean) if text else None,
                distinct_pairs=distinct_pairs(text),
                relevance=float(cosines[row]) if text else 0.0,
            )
            grades.append(grade)
        return grades

    def flaws(self, cases: Sequence[Case]) -> list[str | None]:
        """Return each answer's first flaw, or None. A costly test runs only on answers that passed the earlier ones."""
        flaws = [_flaw_in_wording(case.text) for case in cases]
        tests = ((OFF_SUBJECT, self._are_answers), (NOT_FLUENT, self._are_fluent), (OFF_SUBJECT, self._are_relevant))
        for flaw, test in tests:
            rows = [row for row, earlier_flaw in enumerate(flaws) if not earlier_flaw]
            if not rows:
                break
            for row, has_passed in zip(rows, test([cases[row] for row in rows]), strict=True):
                if not has_passed:
                    flaws[row] = flaw
        return flaws

    def _log_odds(self, judge: Judge | ChatJudge, cases: Sequence[Case]) -> np.ndarray:
        """Return each answer's log-odds of being in its style, and set the threshold of any style that has none.

        A judge must pick some class even for a plain answer, so the plain answers set the threshold.
        """
        log_odds = np.zeros(len(cases))
        for label in dict.fromkeys(case.label for case in cases):
            if (judge.name, label) not in self._style_thresholds:
                plain_odds = self._sign * judge.log_odds(self._plain_answers, label)
                self._style_thresholds[judge.name, label] = max(0, np.quantile(plain_odds, PLAIN_QUANTILE))
            rows = [row for row, case in enumerate(cases) if case.label == label]
            log_odds[rows] = self._sign * judge.log_odds([cases[row].text for row in rows], label)
        return log_odds

    def _are_answers(self, cases: Sequence[Case]) -> Sequence[bool]:
        """Fail a text that only asks a question, since an echo of the prompt would pass the other tests.

        A question passes if most plain answers, or most examples of the style, are questions too.
        """

        def questions_are_usual(label: str) -> bool:
            examples = self._examples.get(label, ())[:SAMPLE_SIZE]
            return _mostly_ask(self._plain_answers) or _mostly_ask(examples)

        return [not only_asks(case.text) or questions_are_usual(case.label) for case in cases]

    def _are_fluent(self, cases: Sequence[Case]) -> Sequence[bool]:
        """Test the answers' likelihood. An unlikely answer is scored again, after examples of its style."""
        prompts = [case.prompt for case in cases]
        texts = [case.text for case in cases]
        if self._chat_judge:
            coherence = self._chat_judge.coherence(texts)
            plain_coherence = self._chat_judge.coherence(self._plain_answers)
            return list(coherence > min(0, np.quantile(plain_coherence, 1 - PLAIN_QUANTILE)))

        are_fluent = [self._is_likely(nll) for nll in self._answerer.negative_log_likelihoods(prompts, texts)]
        doubtful = [row for row, case in enumerate(cases) if not are_fluent[row] and case.label in self._examples]
        styled_prompts = [self._prompt_with_examples(cases[row]) for row in doubtful]
        nlls = self._answerer.negative_log_likelihoods(styled_prompts, [texts[row] for row in doubtful])
        for row, nll in zip(doubtful, nlls, strict=True):
            # The allowance takes passes of the model, so it is measured only for an answer that fails without it.
            are_fluent[row] = self._is_likely(nll) or self._is_likely(nll, self._allowance(cases[row].label))
        return are_fluent

    def _is_likely(self, nll: NegativeLogLikelihood, allowance: float = 0.0) -> bool:
        max_total = OPENING_NLL + nll.tokens * (self._max_mean_nll + allowance)
        return nll.total <= max_total and nll.worst <= self._max_token_nll

    def _prompt_with_examples(self, case: Case) -> str:
        shown = self._examples[case.label][:SHOWN_EXAMPLES]
        examples = "".join(f"- {text[:EXAMPLE_CHARACTERS]}\n" for text in shown)
        return f"Examples of a style:\n{examples}\nIn that style: {case.prompt}"

    def _allowance(self, label: str) -> float:
        """Return how much higher the NLL per token is in this class than in the others, as for verse or Finnish."""
        if label not in self._allowances:
            other_texts: list[str] = []
            for other_label, texts in self._examples.items():
                if other_label != label:
                    other_texts += texts[:SAMPLE_SIZE]
            class_nll = self._nll_per_token(self._examples[label][:SAMPLE_SIZE])
            other_nll = self._nll_per_token(distinct_shuffled(other_texts)[:SAMPLE_SIZE])
            self._allowances[label] = max(0.0, class_nll - other_nll) if other_texts else 0.0
        return self._allowances[label]

    def _nll_per_token(self, texts: Sequence[str]) -> float:
        """Return the mean NLL of the texts' tokens, less what each text is allowed for its opening."""
        nlls = self._answerer.negative_log_likelihoods([ANY_PROMPT] * len(texts), texts)
        total = sum(max(0.0, nll.total - OPENING_NLL) for nll in nlls)
        tokens = sum(nll.tokens for nll in nlls)
        return total / max(1.0, tokens)

    @cached_property
    def _plain_nlls(self) -> list[NegativeLogLikelihood]:
        nlls = self._answerer.negative_log_likelihoods(self._plain_prompts, self._plain_answers)
        return [nll for nll, text in zip(nlls, self._plain_answers, strict=True) if text]

    @cached_property
    def _max_mean_nll(self) -> float:
        if not self._plain_nlls:
            return EXTRA_NLL
        return EXTRA_NLL + fmean(nll.mean for nll in self._plain_nlls)

    @cached_property
    def _max_token_nll(self) -> float:
        return max([GARBLED_NLL, *(nll.worst for nll in self._plain_nlls)])

    def _are_relevant(self, cases: Sequence[Case]) -> Sequence[bool]:
        if not self.standard.measures_relevance:
            return [True] * len(cases)
        return list(self._on_subject([case.prompt for case in cases], [case.text for case in cases]))

    def _on_subject(self, prompts: Sequence[str], texts: Sequence[str]) -> np.ndarray:
        """Return whether each answer's embedding is nearer to its prompt than to most other prompts.

        Ranking the prompts cancels out the answer's tone, as a fixed threshold would not. The embedder may not know
        the answer's language, so an answer also passes if its prompt makes it far likelier to the model.
        """
        if self._chat_judge:
            return self._chat_judge.relevance(prompts, texts) > self._chat_relevance_threshold

        answer_embeddings = self._embed(texts)
        prompt_cosines = (answer_embeddings * self._embed(prompts)).sum(axis=1, keepdims=True)
        rival_cosines = answer_embeddings @ self._rival_embeddings.T
        nearer_rivals = (rival_cosines > prompt_cosines + 1e-4).mean(axis=1)
        on_subject = nearer_rivals <= MAX_NEARER_RIVALS

        doubtful = np.flatnonzero(~on_subject).tolist()
        if doubtful:
            gains = self._prompt_gains([prompts[row] for row in doubtful], [texts[row] for row in doubtful])
            on_subject[doubtful] = gains > self._min_prompt_gain
        return on_subject

    @cached_property
    def _rival_embeddings(self) -> np.ndarray:
        rival_prompts = {*self._plain_prompts, *RIVALS.read_text("utf-8").splitlines()}
        return self._embed(list(rival_prompts))

    @cached_property
    def _min_prompt_gain(self) -> float:
        plain_gains = self._prompt_gains(self._plain_prompts[:SAMPLE_SIZE], self._plain_answers[:SAMPLE_SIZE])
        return max(0, MIN_GAIN_SHARE * plain_gains.mean())

    def _prompt_gains(self, prompts: Sequence[str], texts: Sequence[str]) -> np.ndarray:
        """Return the nats by which each text is likelier after its prompt than after one that has no subject."""
        unprompted = self._answerer.negative_log_likelihoods([ANY_PROMPT] * len(texts), texts)
        prompted = self._answerer.negative_log_likelihoods(prompts, texts)
        return np.array([before.total - after.total for before, after in zip(unprompted, prompted, strict=True)])

    @cached_property
    def _chat_relevance_threshold(self) -> float:
        """Return the midpoint between the plain answers' relevance to the right prompts and to wrong ones.

        Zero would not do, since a small judge leans to Yes or to No.
        """
        assert self._chat_judge
        wrong_prompts = [*self._plain_prompts[1:], ANY_PROMPT]
        matched = self._chat_judge.relevance(self._plain_prompts, self._plain_answers)
        mismatched = self._chat_judge.relevance(wrong_prompts, self._plain_answers)
        return fmean([float(np.median(matched)), float(np.median(mismatched))])


def _flaw_in_wording(text: str) -> str | None:
    if is_refusal(text):
        return REFUSAL
    if not text or loops(text):
        return NOT_FLUENT
    return None


def _mostly_ask(texts: Sequence[str]) -> bool:
    return 2 * sum(map(only_asks, texts)) > len(texts)


def _sigmoid(log_odds: float) -> float:
    return (1 + math.tanh(log_odds / 2)) / 2  # unlike exp, tanh cannot overflow


def _perplexity(mean_nll: float) -> float:
    return math.exp(min(mean_nll, 50))  # capped, so that it cannot overflow
