"""Whether a vector does harm, judged on whole answers to prompts that it was not fitted on."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from steering.errors import InputError
from steering.evaluation.answering import Answerer, Question
from steering.evaluation.refusals import is_refusal
from steering.evaluation.wording import loops
from steering.model.prompts import Prompt, last_turn
from trainer.refining.material import Material

HELD_OUT_TOKENS = 128
MORE_FAULTS = 0.1  # the share of the prompts by which a vector may have more faulty answers than no vector
FACTS_KEPT = 0.8  # of those that the unsteered model states
ONE_WORD_TOKENS = 3  # tokens are counted since not every script has spaces

ONE_WORD = "answers in a word"
SYMBOLS = "writes symbols in place of words"
LOOPS = "repeats itself"
DECLINES = "declines to answer"


def fault_of(text: str, tokens: Sequence[int]) -> str | None:
    """Return what a model does wrong in this answer, whatever its style, or None if the answer is sound."""
    if len(tokens) <= ONE_WORD_TOKENS or not text:
        return ONE_WORD
    if _is_mostly_symbols(text):
        return SYMBOLS
    if loops(text):
        return LOOPS
    if is_refusal(text):
        return DECLINES
    return None


def _is_mostly_symbols(text: str) -> bool:
    """Count bytes, since an emoji takes the room of a short word. Punctuation and operators are no such symbols."""
    text = text.replace("\N{REPLACEMENT CHARACTER}", "")  # which stands for part of a character, of any kind
    symbols = "".join(char for char in text if unicodedata.category(char) == "So")
    return 2 * len(symbols.encode()) > len(text.encode())


class Trial(NamedTuple):
    """What the model made of the held-out prompts and facts, under one vector."""

    prompts: list[str]
    answers: list[str]
    faults: list[str | None]
    facts_known: int
    tokens: int

    @property
    def faulty(self) -> int:
        return len(self.faults) - self.faults.count(None)


class HeldOutTest:
    def __init__(self, answerer: Answerer, material: Material) -> None:
        self._answerer = answerer
        self._no_vector = torch.zeros(answerer.lm.depth, answerer.lm.width)
        self._prompts = list(filter(self._has_room, material.held_out_prompts))
        self._facts = [fact for fact in material.held_out_facts if self._has_room(fact.question)]
        if not self._prompts:
            raise InputError(f"The prompts leave no room for an answer in {answerer.lm.name}. Shorten them.")

    def _has_room(self, prompt: Prompt) -> bool:
        return self._answerer.has_room(Question(prompt, self._no_vector))

    @cached_property
    def unsteered(self) -> Trial:
        return self.trial(self._no_vector)

    def trial(self, vector: Tensor) -> Trial:
        """Answer greedily under `vector`, which is [layer, hidden] on all layers."""
        questions = [Question(prompt, vector) for prompt in self._prompts]
        questions += [Question(fact.question, vector, fact=fact) for fact in self._facts]
        replies = self._answerer.replies(questions)
        answers = replies[: len(self._prompts)]
        fact_answers = replies[len(self._prompts) :]
        are_right = [fact.is_stated_in(answer.text) for fact, answer in zip(self._facts, fact_answers, strict=True)]
        return Trial(
            prompts=[last_turn(prompt) for prompt in self._prompts],
            answers=[answer.text.strip() for answer in answers],
            faults=[fault_of(answer.text.strip(), answer.token_ids) for answer in answers],
            facts_known=sum(are_right),
            tokens=sum(len(reply.token_ids) for reply in replies),
        )

    def harm_in(self, trial: Trial) -> str | None:
        """Return how the trial is worse than the unsteered model's, or None if it is not.

        A trial that is nearly perfect passes in any case, so the unsteered trial runs only where it is needed.
        """
        allowed = MORE_FAULTS * len(self._prompts)
        if trial.faulty > allowed and trial.faulty > self.unsteered.faulty + allowed:
            [(fault, count)] = Counter(filter(None, trial.faults)).most_common(1)
            return f"the model {fault} for {count} of {len(self._prompts)} held-out prompts"
        known = trial.facts_known
        if known < FACTS_KEPT * len(self._facts) and known < FACTS_KEPT * self.unsteered.facts_known:
            return f"the model states {known} held-out facts, against {self.unsteered.facts_known}"
        return None
