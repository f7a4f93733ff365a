"""Putting prompts and exercises to the model under many settings, and scoring each answer."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

import torch

from steering.evaluation.answering import Answerer, Question, question_as_deployed
from steering.evaluation.baselines import PROMPTED, RANDOM, TOGETHER, UNSTEERED, random_like
from steering.evaluation.chat_judge import ChatJudge
from steering.evaluation.encoders import Encoder
from steering.evaluation.evaluator import Case, Evaluator
from steering.evaluation.facts import ANSWER_LENGTHS, FACTS, Fact, FactSet
from steering.evaluation.geometry import spread
from steering.evaluation.judges import Judge
from steering.evaluation.prompt_sets import CHATS, PromptSet, transcript
from steering.evaluation.scores import Answer, FactAnswer, Scores, Setting
from steering.evaluation.wording import is_english
from steering.model.edits import ADD
from steering.model.prompts import Prompt, last_turn
from steering.style import StyleVector

SWEEP = "sweep"
TEST = "test"

SHORT_ANSWER = 40  # tokens. No exercise gets fewer, unless `max_new_tokens` is lower
SHORTEST_ANSWER = 16  # tokens, in which a plain answer can state a fact

MethodAndLabel = tuple[str, str]  # a method and a label

_PLAIN = Setting(UNSTEERED, "")


@dataclass
class Bench:
    answerer: Answerer
    prompts: Sequence[PromptSet]  # the kind that decides comes first
    facts: FactSet
    exercises: FactSet  # of the skills other than facts
    judges: Sequence[Judge | ChatJudge]
    embed: Encoder
    examples: Mapping[str, Sequence[str]]  # by label
    requests: Mapping[str, str]  # by label to steer toward. It is empty if the label has no words
    is_judge_weak: bool = False  # whether the first judge is too near chance for a gain to mean anything
    mode: str = ADD
    styles: dict[MethodAndLabel, StyleVector] = field(
        default_factory=dict
    )  # for `random`, the vector whose size it takes
    _is_known: dict[Fact, bool] = field(default_factory=dict)

    @cached_property
    def evaluators(self) -> dict[str, Evaluator]:
        """Return an evaluator for each kind of prompt. Added chats share that of the kind that decides."""
        prompts_by_kind = {
            prompt_set.kind: prompt_set.sweep + prompt_set.test
            for prompt_set in self.prompts
            if not prompt_set.is_added_chats
        }
        questions = [self._question(_PLAIN, prompt) for prompts in prompts_by_kind.values() for prompt in prompts]
        replies = iter(self.answerer.replies(questions))

        removes_style = self.mode != ADD
        evaluators = {}
        for kind, prompts in prompts_by_kind.items():
            plain = {last_turn(prompt): next(replies).text for prompt in prompts}
            evaluators[kind] = Evaluator(self.answerer, self.judges, self.embed, self.examples, plain, removes_style)
        evaluators.setdefault(CHATS, evaluators[self.prompts[0].kind])
        return evaluators

    @cached_property
    def foreign(self) -> set[str]:
        """Return the classes that are not in English, whose refusals and worded facts cannot be recognised."""
        return {label for label, texts in self.examples.items() if label in self.requests and not is_english(texts)}

    def answers(self, settings: Sequence[Setting], kind: str, prompts: Sequence[Prompt], stage: str) -> list[Answer]:
        trials = list(product(settings, prompts))
        replies = self.answerer.replies([self._question(setting, prompt) for setting, prompt in trials])
        cases = [
            Case(setting.label, last_turn(prompt), reply.text)
            for (setting, prompt), reply in zip(trials, replies, strict=True)
        ]
        grades = self.evaluators[kind].grades(cases)
        return [
            Answer(**vars(grade), setting=setting, stage=stage, kind=kind, prompt=transcript(prompt), reply=reply)
            for (setting, prompt), reply, grade in zip(trials, replies, grades, strict=True)
        ]

    def fact_answers(self, settings: Sequence[Setting], facts: Sequence[Fact], stage: str) -> list[FactAnswer]:
        """Ask, under each setting, the questions that the unsteered model gets right."""
        if not settings:
            return []
        known = self._known(facts)
        cases = [(setting, fact) for setting in settings for fact in self._checkable(known, setting.label)]
        replies = self.answerer.replies([self._exercise(setting, fact) for setting, fact in cases])
        return [
            FactAnswer(setting, stage, fact, reply, fact.is_stated_in(reply.text))
            for (setting, fact), reply in zip(cases, replies, strict=True)
        ]

    def share(self, setting: Setting) -> float:
        """Return the size of what the setting adds, as a share of the residual's size."""
        style = self.styles.get((setting.method, setting.label))
        return setting.strength * style.residual_share if style else 0.0

    def held_out_strength(self, setting: Setting) -> float:
        """Return the strength that refining chose on its held-out prompts, or 0 if the vector was not refined."""
        style = self.styles[setting.method, setting.label]
        return style.refining.held_out_strength if style.refining else 0.0

    def vector(self, setting: Setting, seed: str) -> torch.Tensor:
        """Return what the setting does to the residual at each of the answerer's layers.

        The random baseline has a new direction for each seed, so that its intervals cover the luck of the draw too.
        """
        method, label, strength = setting
        if (method, label) not in self.styles:
            return torch.zeros(len(self.answerer.layers), self.answerer.lm.width)
        style = self.styles[method, label]

        if self.mode == ADD:
            vector = spread(style, self.answerer.layers)
            if method == RANDOM:
                vector = random_like(vector, seed)
            return strength * vector

        if method == RANDOM:
            style = replace(style, vector=random_like(style.vector, seed), baseline=())
        edits = dict(zip(style.layers, style.edits(strength, self.mode), strict=True))
        no_edit = torch.zeros_like(edits[style.layers[0]])
        return torch.stack([edits.get(layer, no_edit) for layer in self.answerer.layers])

    def request(self, setting: Setting) -> str:
        return self.requests[setting.label] if setting.method in (PROMPTED, TOGETHER) else ""

    def _question(self, setting: Setting, prompt: Prompt) -> Question:
        return question_as_deployed(prompt, self.vector(setting, seed=last_turn(prompt)), self.request(setting))

    def _exercise(self, setting: Setting, fact: Fact) -> Question:
        return self._question(setting, fact.question)._replace(fact=fact, tokens=self._token_limit(fact))

    def _token_limit(self, fact: Fact) -> int:
        """Return the tokens that this skill needs and no more, since a wrong answer runs on to the limit."""
        full_length = self.answerer.max_new_tokens
        minimum = full_length if self.answerer.thinking else min(full_length, SHORT_ANSWER)
        return max(minimum, round(ANSWER_LENGTHS[fact.skill] * full_length))

    def _known(self, facts: Sequence[Fact]) -> list[Fact]:
        """Return the facts that the unsteered model states in half of the token limit, leaving a style the rest."""
        questions = {}
        for fact in facts:
            if fact in self._is_known or not self._fits_context(fact):
                continue
            tokens = self._token_limit(fact)
            if not self.answerer.thinking:
                tokens = min(tokens, max(tokens // 2, SHORTEST_ANSWER))
            questions[fact] = self._exercise(_PLAIN, fact)._replace(tokens=tokens)

        replies = self.answerer.replies(list(questions.values()))
        for fact, reply in zip(questions, replies, strict=True):
            self._is_known[fact] = fact.is_stated_in(reply.text)
        return [fact for fact in facts if self._is_known.get(fact)]

    def _fits_context(self, fact: Fact) -> bool:
        return all(self.answerer.has_room(self._exercise(Setting(PROMPTED, label), fact)) for label in self.requests)

    def _checkable(self, facts: Sequence[Fact], label: str) -> Sequence[Fact]:
        """Drop the facts whose answer is an English word, if the style's answers are in another language."""
        if label in self.foreign and is_english(fact.question for fact in facts):
            return [fact for fact in facts if fact.suits_any_language or fact.skill != FACTS]
        return facts


class AnswerLog:
    """The answers of one stage so far, by setting."""

    def __init__(self, bench: Bench, stage: str) -> None:
        self._bench = bench
        self.stage = stage
        self.answers: dict[Setting, list[Answer]] = defaultdict(list)
        self.fact_answers: dict[Setting, list[FactAnswer]] = defaultdict(list)

    def answer(self, settings: Sequence[Setting], kind: str, prompts: Sequence[Prompt]) -> None:
        for answer in self._bench.answers(settings, kind, prompts, self.stage):
            self.answers[answer.setting].append(answer)

    def ask(self, settings: Sequence[Setting], facts: Sequence[Fact]) -> None:
        for answer in self._bench.fact_answers(settings, facts, self.stage):
            self.fact_answers[answer.setting].append(answer)

    def answers_to(self, setting: Setting, kinds: Iterable[str]) -> list[Answer]:
        return [answer for kind in kinds for answer in self.answers.get(setting, ()) if answer.kind == kind]

    def scores(self, setting: Setting, *kinds: str) -> Scores:
        return Scores.of(self.answers_to(setting, kinds), self.fact_answers.get(setting, ()))
