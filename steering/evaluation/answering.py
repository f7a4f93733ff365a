"""Generating steered answers and scoring texts under the unsteered model, in batches, with every result cached."""

import hashlib
import sys
import time
from collections.abc import Callable, Collection, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
from steering.progress import WorkMeter


@dataclass
class Store:
    """A cache of one model's replies and scores. A value is JSON, and its key is a digest of its inputs."""

    replies: MutableMapping[str, Any] = field(default_factory=dict)
    scores: MutableMapping[str, list[float]] = field(default_factory=dict)
    save: Callable[[], None] = lambda: None  # is called after each batch


class Question(NamedTuple):
    prompt: str | Messages
    vector: Tensor  # [layer, hidden], strength included
    request: str = ""  # the request for a style, which follows the prompt
    fact: Fact | None = None  # the answer stops once it has stated this
    tokens: int | None = None  # overrides `max_new_tokens`


def question_as_deployed(prompt: Prompt, vector: Tensor, request: str = "") -> Question:
    """Return the question as an application would ask it.

    The request follows a single prompt, but in a chat it is the system prompt.
    """
    if request and not isinstance(prompt, str):
        return Question(with_system(prompt, request), vector)
    return Question(prompt, vector, request)


class Reply(NamedTuple):
    key: str
    text: str
    token_ids: list[int]
    seconds: float  # its share of its batch's time


class NegativeLogLikelihood(NamedTuple):
    """The negative log-likelihood of a text under the unsteered model, in nats."""

    total: float
    tokens: float
    worst: float  # the highest of any token after the first

    @property
    def mean(self) -> float:
        return self.total / self.tokens


class _ScoringRow(NamedTuple):
    prompt_ids: list[int]
    answer_ids: list[int]
    prefix_states: list[Tensor]  # left over from generating the answer, or empty

    @property
    def key(self) -> str:
        return digest((self.prompt_ids, self.answer_ids))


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
    meter: WorkMeter = field(default_factory=WorkMeter)
    ran_out: bool = False  # whether some reply's tokens ran out in its reasoning
    _ids: dict[str, list[int]] = field(default_factory=dict)  # a cache of tokenised prompts

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.lm, meter=self.meter)

    def without_system(self) -> "Answerer":
        answerer = replace(self, system=None, _ids={})
        answerer.decoder = self.decoder
        return answerer

    def ids(self, prompt: str | Messages, thinking: bool = False) -> list[int]:
        key = repr((prompt, thinking))
        if key not in self._ids:
            self._ids[key] = prompt_ids(self.lm, prompt, self.template, self.system, thinking)
        return self._ids[key]

    def has_room(self, question: Question) -> bool:
        return self.tokens(question) <= (context_length(self.lm.model.config) or sys.maxsize)

    def can_answer(self, prompt: Prompt, requests: Collection[str]) -> bool:
        """Return whether the chat template accepts the prompt with each request, and an answer still fits."""
        try:
            return all(self.has_room(question_as_deployed(prompt, torch.empty(0), request)) for request in requests)
        except RefusedChat:
            return False

    def require_room(self, prompts: Sequence[Prompt], requests: Collection[str]) -> None:
        questions = [
            question_as_deployed(prompt, torch.empty(0), request) for prompt in prompts for request in requests
        ]
        longest = max(questions, key=self.tokens)
        if not self.has_room(longest):
            raise InputError(
                f"The longest prompt's {len(self.asked(longest))} tokens and {self.max_new_tokens} new ones pass the "
                f"{context_length(self.lm.model.config)} that {self.lm.name} can read. Shorten the prompts, or lower "
                "--max-new-tokens."
            )

    def replies(self, questions: Sequence[Question]) -> list[Reply]:
        """Return a reply to each question, generating only those that are not in the store."""
        keys = [self._key(question) for question in questions]
        distinct = dict(zip(keys, questions, strict=True))
        self._answer({key: question for key, question in distinct.items() if key not in self.store.replies})

        replies = {}
        for key, question in distinct.items():
            stored = self.store.replies[key]
            # The store has the whole output, with any reasoning.
            answer_ids = self.lm.chat.answer_in(self.asked(question), stored["token_ids"])
            if answer_ids is None:
                self.ran_out = True
                answer_ids = []
            replies[key] = Reply(key, decode(self.lm, answer_ids), answer_ids, stored["seconds"])
        return [replies[key] for key in keys]

    def negative_log_likelihoods(self, prompts: Sequence[str], texts: Sequence[str]) -> list[NegativeLogLikelihood]:
        """Score each text as the unsteered model's answer to its prompt. Both are truncated to fit the context."""
        context = context_length(self.lm.model.config) or sys.maxsize
        encoded = self.lm.encode([text or "." for text in texts])
        rows = []
        for prompt, text_ids in zip(prompts, encoded, strict=True):
            answer_ids = text_ids[: context // 2]
            prompt_room = context - len(answer_ids)
            rows.append(_ScoringRow(self.ids(prompt)[-prompt_room:], answer_ids, prefix_states=[]))

        has_new_scores = self._score(rows)
        if has_new_scores:
            self.store.save()
        return [NegativeLogLikelihood(*self.store.scores[row.key]) for row in rows]

    def log_likelihoods(self, prompts: Rows, vectors: Tensor, answers: Rows) -> list[float]:
        """Return each answer's log-likelihood under its row of `vectors`. The results are not stored."""

        def token_losses(rows: list[int]) -> list[Tensor]:
            batch_prompts = [prompts[row] for row in rows]
            batch_answers = [answers[row] for row in rows]
            return self.decoder.losses(
                batch_prompts, batch_answers, self.layers, vectors[rows], answer_only=self.answer_only
            )

        budget = default_batch_tokens(self.lm)
        batcher = Batcher([range(len(prompts))], lambda row: len(prompts[row]) + len(answers[row]), budget)
        return [-float(losses.sum()) for batch in batcher.map(token_losses) for losses in batch]

    def asked(self, question: Question) -> list[int]:
        """Return the tokens that the model reads before it answers."""
        return self.ids(with_request(question.prompt, question.request), self.thinking)

    def has_stated(self, question: Question, tokens: Sequence[int]) -> bool:
        """Return whether an unfinished answer has already stated its question's fact."""
        if not question.fact:
            return False
        text = answer_text(self.lm, self.asked(question), tokens, is_whole=False)
        return question.fact.is_stated_in(text, is_whole=False)

    def _is_over(self, question: Question, tokens: Sequence[int]) -> bool:
        return self.has_stated(question, tokens) or self.lm.chat.has_begun_next_turn(self.asked(question), tokens)

    def _token_limit(self, question: Question) -> int:
        return question.tokens or self.max_new_tokens

    def tokens(self, question: Question) -> int:
        """Return the length of the prompt together with the longest answer."""
        return len(self.asked(question)) + self._token_limit(question)

    def _key(self, question: Question) -> str:
        """Return the key of the question's reply in the store. An option enters it only where it has an effect."""
        rows = zip(self.layers, question.vector.numpy(), strict=True)
        layer_hashes = [(layer, hashlib.sha256(row.tobytes()).digest()) for layer, row in rows if row.any()]
        inputs: list[object] = [
            self.asked(question),
            self.ids(question.prompt),
            self._token_limit(question),
            layer_hashes,
        ]
        if question.fact and question.fact.answers:
            inputs.append(question.fact.answers)
        if layer_hashes and self.answer_only:
            inputs.append(self.answer_only)
        return digest(tuple(inputs))

    def _answer(self, questions: dict[str, Question]) -> None:
        """Generate the replies to these questions, and store each under its key."""
        # Sorting puts equal prompts into one batch, which reads them only once.
        keys = sorted(questions, key=lambda key: self.asked(questions[key]))
        batcher = decoding_batcher(self.lm, keys, lambda key: self.tokens(questions[key]))
        for _ in batcher.map(lambda batch: self._answer_batch(batch, [questions[key] for key in batch])):
            self.store.save()

    def _answer_batch(self, keys: list[str], questions: list[Question]) -> None:
        began = time.monotonic()
        prompts = [self.asked(question) for question in questions]
        vectors = stacked([question.vector for question in questions])
        token_limits = [self._token_limit(question) for question in questions]

        def should_stop(row: int, tokens: list[int]) -> bool:
            return len(tokens) >= token_limits[row] or self._is_over(questions[row], tokens)

        # Scoring right away reuses the output of the blocks below the first steered layer, if there are any.
        can_reuse_states = min(self.layers) > 0 and not self.thinking
        should_score = [can_reuse_states and _is_bare_prompt(question) for question in questions]
        answers = Answers(
            len(questions), end_tokens(self.lm), max(token_limits), should_stop, keep_states=any(should_score)
        )
        self.decoder.fill(prompts, self.layers, vectors, answers, self.answer_only)
        self._score_generated(prompts, answers, should_score)

        seconds = (time.monotonic() - began) / len(keys)
        for key, token_ids in zip(keys, answers.tokens, strict=True):
            self.store.replies[key] = {"token_ids": token_ids, "seconds": seconds}

    def _score_generated(self, prompts: list[list[int]], answers: Answers, should_score: list[bool]) -> None:
        """Score new answers while their prefix states are at hand.

        The evaluator tokenises an answer's text anew, so a score is of use only if that gives the same tokens.
        """
        retokenised = self.lm.encode([decode(self.lm, answer_ids).strip() for answer_ids in answers.tokens])
        rows = []
        for row, answer_ids in enumerate(answers.tokens):
            prefix_states = answers.states[row]
            if should_score[row] and prefix_states and answer_ids and answer_ids == retokenised[row]:
                rows.append(_ScoringRow(prompts[row], answer_ids, prefix_states))
        self._score(rows)

    def _score(self, rows: Sequence[_ScoringRow]) -> bool:
        """Store the negative log-likelihood of each row that has none yet, and return whether there was such a row.

        Either all the rows have prefix states, or none has.
        """
        unscored = {}
        for row in sorted(rows, key=lambda row: (row.prompt_ids, row.answer_ids)):
            key = row.key
            if key not in self.store.scores:
                unscored[key] = row

        def length(key: str) -> int:
            return len(unscored[key].prompt_ids) + len(unscored[key].answer_ids)

        def score_batch(keys: list[str]) -> None:
            prompts, answers, states = zip(*(unscored[key] for key in keys), strict=True)
            no_vectors = torch.zeros(len(keys), 1, self.lm.width)
            prefix_states = states if all(states) else None
            losses = self.decoder.losses(prompts, answers, [min(self.layers)], no_vectors, states=prefix_states)
            for key, token_losses in zip(keys, losses, strict=True):
                finite = token_losses.nan_to_num(1e6, 1e6)  # JSON has neither NaN nor infinity
                worst = max(finite[1:].tolist(), default=0.0)
                self.store.scores[key] = [float(finite.sum()), len(finite), worst]

        batcher = Batcher([list(unscored)], length, 2 * default_batch_tokens(self.lm))
        batcher.run(score_batch)
        return bool(unscored)


def _is_bare_prompt(question: Question) -> bool:
    """Return whether the model reads the same prompt as the evaluator will score its answer after."""
    return isinstance(question.prompt, str) and not question.fact and not question.request


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]
