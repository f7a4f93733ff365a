"""Steered answers, and how much a text surprises the unsteered model: in batches that fit, and never twice."""

import hashlib
import sys
import time
from collections.abc import Callable, Collection, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from steering.errors import InputError
from steering.evaluation.facts import Fact
from steering.model.architecture import context_length
from steering.model.chat import Messages, RefusedChat
from steering.model.continuation import answer_text, decode, end_tokens
from steering.model.edits import stacked
from steering.model.language_model import LanguageModel
from steering.model.prompts import Prompt, prompt_ids, with_request, with_system
from steering.passes.answers import Answers
from steering.passes.batching import Batcher, decoding_batcher, default_batch_tokens
from steering.passes.decoder import Decoder
from steering.passes.packing import Rows


@dataclass
class Store:
    """The slow results so far, as JSON, each under a digest of all that decides it on one model."""

    replies: MutableMapping[str, Any] = field(default_factory=dict)
    scores: MutableMapping[str, list[float]] = field(default_factory=dict)
    save: Callable[[], None] = lambda: None  # is called after each batch


class Question(NamedTuple):
    prompt: str | Messages
    vector: Tensor  # [layer, hidden], strength included
    request: str = ""  # follows the prompt
    fact: Fact | None = None  # the answer stops once it has stated this
    tokens: int | None = None  # in place of the usual most


def question_in_use(prompt: Prompt, vector: Tensor, request: str = "") -> Question:
    """A request follows a single prompt. In a chat it is the system prompt, as it would be in an application."""
    if request and not isinstance(prompt, str):
        return Question(with_system(prompt, request), vector)
    return Question(prompt, vector, request)


class Reply(NamedTuple):
    key: str
    text: str
    token_ids: list[int]
    seconds: float  # its share of its batch's time


class NegativeLogLikelihood(NamedTuple):
    """The unsteered model's at a text, in nats."""

    total: float
    tokens: float
    worst: float  # of one token after the first

    @property
    def mean(self) -> float:
        return self.total / self.tokens


Given = tuple[list[int], list[int]]  # a prompt, and an answer to score


def progress(stage: str, total: int, unit: str) -> tqdm:
    """A bar with the time left. In a log it is a line every half minute, and none for a short stage."""
    pause = 0.1 if sys.stderr.isatty() else 30
    return tqdm(None, stage, total, leave=False, unit=f" {unit}", mininterval=pause, delay=pause, smoothing=0)


@dataclass
class Answerer:
    lm: LanguageModel
    layers: Sequence[int]
    template: str | None
    system: str | None
    max_new_tokens: int
    store: Store = field(default_factory=Store)
    answer_only: bool = False
    thinking: bool = False
    ran_out: bool = False  # whether some reply's tokens ran out in its reasoning
    _ids: dict[str, list[int]] = field(default_factory=dict)

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.lm)

    def without_system(self) -> "Answerer":
        answerer = replace(self, system=None, _ids={})
        answerer.decoder = self.decoder
        return answerer

    def ids(self, prompt: str | Messages, thinking: bool = False) -> list[int]:
        if (key := repr((prompt, thinking))) not in self._ids:
            self._ids[key] = prompt_ids(self.lm, prompt, self.template, self.system, thinking)
        return self._ids[key]

    def has_room(self, question: Question) -> bool:
        return self.tokens(question) <= (context_length(self.lm.model.config) or sys.maxsize)

    def can_answer(self, prompt: Prompt, requests: Collection[str]) -> bool:
        """Whether the template takes the prompt with each request, and an answer then fits."""
        try:
            return all(self.has_room(question_in_use(prompt, torch.empty(0), request)) for request in requests)
        except RefusedChat:
            return False

    def require_room(self, prompts: Sequence[Prompt], requests: Collection[str]) -> None:
        questions = [question_in_use(prompt, torch.empty(0), request) for prompt in prompts for request in requests]
        if not self.has_room(longest := max(questions, key=self.tokens)):
            raise InputError(
                f"The longest prompt's {len(self.asked(longest))} tokens and {self.max_new_tokens} new ones pass the "
                f"{context_length(self.lm.model.config)} that {self.lm.name} can read. Shorten the prompts, or lower "
                "--max-new-tokens."
            )

    def replies(self, questions: Sequence[Question]) -> list[Reply]:
        keys, known = [self._key(question) for question in questions], self.store.replies
        distinct = dict(zip(keys, questions, strict=True))
        self._answer({key: question for key, question in distinct.items() if key not in known})
        # What is stored is the whole output, with any reasoning.
        answers = {
            key: self.lm.chat.answer_in(self.asked(own), known[key]["token_ids"]) for key, own in distinct.items()
        }
        self.ran_out |= None in answers.values()
        return [Reply(key, decode(self.lm, own := answers[key] or []), own, known[key]["seconds"]) for key in keys]

    def surprises(self, prompts: Sequence[str], texts: Sequence[str]) -> list[NegativeLogLikelihood]:
        """At each text as the answer to its prompt. A short context cuts both."""
        room = context_length(self.lm.model.config) or sys.maxsize
        answers = [own[: room // 2] for own in self.lm.encode([text or "." for text in texts])]
        rows = [(self.ids(prompt)[len(own) - room :], own) for prompt, own in zip(prompts, answers, strict=True)]
        if self._score([(row, []) for row in rows]):
            self.store.save()
        return [NegativeLogLikelihood(*self.store.scores[digest(row)]) for row in rows]

    def log_likelihoods(self, prompts: Rows, vectors: Tensor, answers: Rows) -> list[float]:
        """Each answer's, under its own of `vectors`. They are not stored."""

        def work(rows: list[int]) -> list[Tensor]:
            own = ([prompts[row] for row in rows], [answers[row] for row in rows])
            return self.decoder.losses(*own, self.layers, vectors[rows], answer_only=self.answer_only)

        budget = default_batch_tokens(self.lm)
        batcher = Batcher([range(len(prompts))], lambda row: len(prompts[row]) + len(answers[row]), budget)
        return [-float(own.sum()) for losses in batcher.map(work) for own in losses]

    def asked(self, question: Question) -> list[int]:
        return self.ids(with_request(question.prompt, question.request), self.thinking)

    def has_stated(self, question: Question, tokens: Sequence[int]) -> bool:
        """Whether an unfinished answer has already given its question's fact."""
        if not question.fact:
            return False
        text = answer_text(self.lm, self.asked(question), tokens, is_whole=False)
        return question.fact.is_stated_in(text, is_whole=False)

    def _is_over(self, question: Question, tokens: Sequence[int]) -> bool:
        return self.has_stated(question, tokens) or self.lm.chat.has_begun_next_turn(self.asked(question), tokens)

    def _room(self, question: Question) -> int:
        return question.tokens or self.max_new_tokens

    def tokens(self, question: Question) -> int:
        return len(self.asked(question)) + self._room(question)

    def _key(self, question: Question) -> str:
        rows = zip(self.layers, question.vector.numpy(), strict=True)
        added = [(layer, hashlib.sha256(row.tobytes()).digest()) for layer, row in rows if row.any()]
        inputs = (self.asked(question), self.ids(question.prompt), self._room(question), added)
        options = (question.fact and question.fact.answers, added and self.answer_only)
        return digest((*inputs, *filter(None, options)))

    def _answer(self, questions: dict[str, Question]) -> None:
        def work(keys: list[str]) -> None:
            began, batch = time.monotonic(), [questions[key] for key in keys]
            prompts, vectors = list(map(self.asked, batch)), stacked([question.vector for question in batch])
            done = bar.n + sum(map(self._room, batch))

            def is_enough(row: int, tokens: list[int]) -> bool:
                bar.update()
                return len(tokens) >= self._room(batch[row]) or self._is_over(batch[row], tokens)

            shares_lower_blocks = min(self.layers) > 0  # if not, scoring costs as much now as when it is asked for
            is_judged = [shares_lower_blocks and not self.thinking and _is_plain(question) for question in batch]
            most = max(map(self._room, batch))
            answers = Answers(len(batch), end_tokens(self.lm), most, is_enough, keep_states=any(is_judged))
            self.decoder.fill(prompts, self.layers, vectors, answers, self.answer_only)
            # Now is the cheap time to score them, unless the evaluator will spell the text with other tokens.
            spelled = self.lm.encode([decode(self.lm, own).strip() for own in answers.tokens])
            found = zip(is_judged, prompts, answers.tokens, spelled, answers.states, strict=True)
            self._score(
                [
                    ((ids, own), states)
                    for is_due, ids, own, same, states in found
                    if is_due and states and own and own == same
                ]
            )
            seconds = (time.monotonic() - began) / len(keys)
            for key, own in zip(keys, answers.tokens, strict=True):
                self.store.replies[key] = {"token_ids": own, "seconds": seconds}
            bar.update(done - bar.n)

        keys = sorted(questions, key=lambda key: self.asked(questions[key]))  # a batch reads each prompt once
        with progress("Answering", sum(map(self._room, questions.values())), "tokens") as bar:
            for _ in decoding_batcher(self.lm, keys, lambda key: self.tokens(questions[key])).map(work):
                self.store.save()

    def _score(self, rows: Sequence[tuple[Given, list[Tensor]]]) -> bool:
        """Each comes with its prefix states, or all without. Returns whether any was new."""
        new = {key: own for own in sorted(rows, key=itemgetter(0)) if (key := digest(own[0])) not in self.store.scores}

        def work(keys: list[str]) -> int:
            given, states = zip(*(new[key] for key in keys), strict=True)
            prompts, answers = zip(*given, strict=True)
            zeros, kept = torch.zeros(len(keys), 1, self.lm.width), states if all(states) else None
            losses = self.decoder.losses(prompts, answers, [min(self.layers)], zeros, states=kept)
            for key, own in zip(keys, losses, strict=True):
                own = own.nan_to_num(1e6, 1e6)  # JSON has no word for an overflow
                self.store.scores[key] = [float(own.sum()), len(own), max(own[1:].tolist(), default=0.0)]
            return len(keys)

        batcher = Batcher([list(new)], lambda key: sum(map(len, new[key][0])), 2 * default_batch_tokens(self.lm))
        with progress("Scoring", len(new), "answers") as bar:
            for count in batcher.map(work):
                bar.update(count)
        return bool(new)


def _is_plain(question: Question) -> bool:
    """Whether the model reads just what the evaluator will score its answer after."""
    return isinstance(question.prompt, str) and not question.fact and not question.request


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]
