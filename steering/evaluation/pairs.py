"""How steering moves the log-odds of a class's answer against the others, on pairs of answers to one prompt."""

import hashlib
import logging
import math
import reprlib
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from steering.evaluation.bench import Bench
from steering.evaluation.intervals import estimate
from steering.evaluation.prompt_sets import transcript
from steering.evaluation.scores import Setting
from steering.model.architecture import context_length
from steering.model.chat import Messages, RefusedChat
from steering.model.prompts import with_request
from steering.model.sentences import start_context
from steering.progress import shown

log = logging.getLogger(__name__)


class Pair(NamedTuple):
    prompt: str | Messages  # empty for texts that follow the start context
    answers: Mapping[str, str]  # by label


@dataclass(frozen=True)
class PairShift:
    method: str
    label: str
    strength: float
    residual_share: float
    pairs: int
    shift: float  # the mean change from the unsteered model, in nats
    low: float
    high: float
    wrong_way: float  # the share of pairs whose log-odds fall
    preferred: float  # the share in which the class's answer is the likelier


@dataclass(frozen=True)
class PairChange:
    """One pair under one setting."""

    method: str
    label: str
    strength: float
    prompt: str
    answer: str  # the class's
    unsteered: float  # the log-odds of that answer against the others
    shift: float


@dataclass
class PairBench:
    bench: Bench
    pairs: Sequence[Pair]
    start_ids: Sequence[int]
    cache: MutableMapping[str, list[float | None]]  # this model's log-likelihoods, by a digest of their inputs
    save: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self._lm = self.bench.answerer.lm
        self.pairs = [pair for pair in self.pairs if self._fits(pair)]

    def shifts(self, settings: Sequence[Setting]) -> tuple[list[PairShift], list[PairChange]]:
        """Return each setting's means, and each pair's figures. A setting whose numbers overflow is left out."""
        shifts = []
        by_pair = []
        for setting in shown(settings, "Pairs", "settings"):
            odds = self._log_odds(setting)
            unsteered = self._log_odds(Setting("", setting.label))
            changes = [after - before for after, before in zip(odds, unsteered, strict=True)]
            if len(changes) < 2 or not all(map(math.isfinite, changes)):
                continue
            wrong_way = fmean(change < 0 for change in changes)
            preferred = fmean(value > 0 for value in odds)
            method, label, strength = setting
            share = self.bench.share(setting)
            shift, low, high = estimate(changes)
            shifts.append(
                PairShift(method, label, strength, share, len(changes), shift, low, high, wrong_way, preferred)
            )

            pairs = [pair for pair in self.pairs if setting.label in pair.answers]
            for pair, before, change in zip(pairs, unsteered, changes, strict=True):
                prompt = transcript(pair.prompt)
                by_pair.append(PairChange(method, label, strength, prompt, pair.answers[label], before, change))
        return shifts, by_pair

    def _log_odds(self, setting: Setting) -> list[float]:
        """Return, for each pair that has the class, its answer's log-likelihood less the mean of the others'."""
        pairs = [pair for pair in self.pairs if setting.label in pair.answers]
        likelihoods = iter(self._log_likelihoods(setting, pairs))
        odds = []
        for pair in pairs:
            by_label = {label: next(likelihoods) for label in pair.answers}
            others = [likelihood for label, likelihood in by_label.items() if label != setting.label]
            odds.append(by_label[setting.label] - fmean(others))
        return odds

    def _log_likelihoods(self, setting: Setting, pairs: Sequence[Pair]) -> list[float]:
        """Return the log-likelihoods of all the pairs' answers, in one flat list."""
        answerer = self.bench.answerer
        request = self.bench.request(setting)
        prompts: list[Sequence[int]] = []
        row_vectors: list[Tensor] = []
        for pair in pairs:
            prompts += [self._start(pair, request)] * len(pair.answers)
            row_vectors += [self.bench.vector(setting, seed=ascii(pair))] * len(pair.answers)
        answers = self._lm.encode([text for pair in pairs for text in pair.answers.values()])
        if not answers:
            return []

        vectors = torch.stack(row_vectors)
        inputs = repr((prompts, answers, answerer.layers, answerer.answer_only)).encode() + vectors.numpy().tobytes()
        key = hashlib.sha256(inputs).hexdigest()[:24]
        if key not in self.cache:
            self.cache[key] = list(answerer.log_likelihoods(prompts, vectors, answers))
            self.save()
        return [math.nan if value is None else value for value in self.cache[key]]  # JSON has no NaN

    def _start(self, pair: Pair, request: str) -> Sequence[int]:
        return start_context(self._lm, with_request(pair.prompt, request), self.start_ids)

    def _fits(self, pair: Pair) -> bool:
        """Return whether the model can score the pair under every request, and warn if it cannot."""
        texts = list(pair.answers.values())
        lengths = [len(token_ids) for token_ids in self._lm.encode(texts)]
        try:
            start_length = max(len(self._start(pair, request)) for request in self.bench.requests.values())
        except RefusedChat as fault:
            log.warning("The pair with %s is left out. %s", reprlib.repr(texts[0]), fault)
            return False

        context = context_length(self._lm.model.config) or math.inf
        room = min(self._lm.max_sentence_tokens([]), context - start_length)
        if min(lengths) == 0 or max(lengths) > room:
            shown = reprlib.repr(texts[0])
            log.warning(
                "The pair with %s is left out. An answer is empty, or over the %d tokens that fit.", shown, room
            )
            return False
        return True
