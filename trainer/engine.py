"""Training many sentences at once: a row leaves the batch as soon as it ends, and a waiting one takes its place."""

import logging
import math
import reprlib
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from steering.activations import Activation, pooled
from steering.model.language_model import LanguageModel
from steering.model.sentences import Sentence
from steering.passes.batching import ALONE, Batcher, Lockstep, default_batch_tokens, positions, sorted_windows
from steering.passes.selection import for_training
from steering.vector import LabelledVector
from trainer.objective import score, teacher_forced
from trainer.plan import Plan
from trainer.update import TrainingState, adam_step, initial_state, update_best

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True, eq=False)
class SentenceVector(LabelledVector):
    """`loss` and `exact` belong to `vector`. A sentence whose numbers overflowed has an infinite loss."""

    id: str
    text: str
    start_ids: tuple[int, ...]
    token_ids: list[int]
    loss: float
    exact: bool
    steps: int


@dataclass
class Recorder:
    """Collects the activations of the `wanted` ids from their first pass."""

    pooling: str
    wanted: set[str]
    activations: list[Activation] = field(default_factory=list)
    seconds: float = 0.0  # of the passes that gave them, which is what recording alone would have taken


class Batch(NamedTuple):
    sentences: list[Sentence]
    state: TrainingState


def _inputs(sentence: Sentence) -> int:
    return positions(sentence) - 1


class Engine:
    """Iterating takes one step at a time and yields the sentences that ended in it.

    A sentence first has one pass through the lower blocks, which no vector changes. It then waits for a place in the
    batch, and has a pass through the upper blocks at each step.

    To resume, give a new engine the same sentences, this one's `unfinished` as `saved`, and the ids that ended as
    `done`. With the same batch size it forms the same batches, and so gets the very numbers of an unbroken run.
    """

    @torch.inference_mode(False)  # which the caller may have switched on
    def __init__(
        self,
        lm: LanguageModel,
        plan: Plan,
        sentences: Iterable[Sentence],
        batch_tokens: int | None = None,
        saved: Mapping[str, TrainingState] | None = None,
        done: Container[str] = (),
        lockstep: Lockstep = ALONE,
        recorder: Recorder | None = None,
    ) -> None:
        self._lm, self._plan, self._done, self._lockstep, self._recorder = lm, plan, done, lockstep, recorder
        self.path = for_training(lm, plan.layers, plan.recipe.sparsity, allow_int8=plan.recipe.int8_backward)
        budget, passes = batch_tokens or default_batch_tokens(lm, plan.layers), self.path.passes
        batcher = partial(Batcher, tokens=_inputs, budget=budget, is_packed=passes.is_packed, lockstep=lockstep)
        self._unread = batcher(sorted_windows(sentences, lm.device), mostly_repeats=self.path.sharing)
        self._waiting = batcher(())
        self._saved = dict(saved or {})
        self._batch: Batch | None = None
        self._dummy = Sentence("", "", "", [lm.first_token()], plan.start_ids)
        self._prefix_states = {self._dummy.id: passes.prefill(teacher_forced([self._dummy])).prefix_states[0]}

    def __iter__(self) -> Iterator[list[SentenceVector]]:
        while True:
            self._read_ahead()
            going = self._batch.sentences if self._batch else []
            new = self._waiting.take(beside=going)
            if not self._lockstep.any(bool(going or new)):
                return
            try:
                self._batch, ended = self._step(new)
            except Exception as error:
                self._waiting.retry_smaller(going + new, error)
                self._saved, self._batch = self.unfinished(), None
                continue
            for sentence in new:
                self._saved.pop(sentence.id, None)
            for result in ended:
                del self._prefix_states[result.id]
            yield ended

    def unfinished(self) -> dict[str, TrainingState]:
        """By id, a state of one row on the CPU."""
        if not self._batch:
            return dict(self._saved)
        state = self._batch.state.to("cpu")
        return self._saved | {own.id: state.only(slice(row, row + 1)) for row, own in enumerate(self._batch.sentences)}

    @torch.inference_mode(False)
    def _read_ahead(self) -> None:
        """Give sentences their first pass, in whole batches, until enough wait to fill the training batch."""
        while self._lockstep.any(bool(batch := [] if self._waiting.can_fill_a_batch() else self._next_unread())):
            try:
                states = self._first_pass(batch or [self._dummy])
            except Exception as error:
                self._unread.retry_smaller(batch, error)
                continue
            self._waiting.add(own for own in batch if own.id not in self._done)
            self._prefix_states |= {own.id: states[row] for row, own in enumerate(batch) if own.id not in self._done}

    def _next_unread(self) -> list[Sentence]:
        """The next batch that has work left. Its finished sentences stay in it, so that it keeps its shape."""
        batches = iter(self._unread.take, [])
        return next((batch for batch in batches if any(own.id not in self._done for own in batch)), [])

    def _first_pass(self, sentences: Sequence[Sentence]) -> Sequence[Tensor]:
        """The prefix states. To record as well, the pass is one position longer and goes up to the last layer."""
        passes, recorder, began = self.path.passes, self._recorder, time.monotonic()
        if not recorder:
            return passes.prefill(teacher_forced(sentences)).prefix_states
        states, residuals = passes.prefill([[*own.start_ids, *own.token_ids] for own in sentences], record=True)
        found = pooled(self._lm, self._plan.layers, sentences, residuals, recorder.pooling)
        recorder.activations += [activation for activation in found if activation.id in recorder.wanted]
        recorder.seconds += time.monotonic() - began
        return [state[:-1] for state in states]

    @torch.inference_mode(False)
    def _step(self, new: list[Sentence]) -> tuple[Batch | None, list[SentenceVector]]:
        """Returns the rows that go on and those that ended. It changes nothing in place, so it is safe to fail."""
        plan, (sentences, state) = self._plan, self._joined_by(new)
        prefix_states = [self._prefix_states[sentence.id] for sentence in sentences]
        scored = score(self.path.passes, plan, sentences, prefix_states, state.vector)
        state, has_ended = update_best(plan, state, scored)

        real = [(row, end) for row, end in enumerate(has_ended.tolist()) if sentences[row] is not self._dummy]
        going, ended = [row for row, end in real if not end], [row for row, end in real if end]
        results = self._results([sentences[row] for row in ended], state.only(ended))
        if not self._lockstep.any(bool(going)):
            return None, results
        state = adam_step(plan, state.only(going), scored.loss[going], scored.gradient(going))
        return (Batch([sentences[row] for row in going], state) if going else None), results

    def _joined_by(self, new: list[Sentence]) -> Batch:
        """The batch with the new rows in it. A process that has no rows at all keeps step with a dummy."""
        old, new = self._batch, new or [self._dummy] * (not self._batch)
        if old and not new:
            return old
        states = (self._saved.get(own.id) or initial_state(self._plan, own.text, self._lm.width) for own in new)
        state = TrainingState.stacked(states).to(self._lm.device)
        return Batch(old.sentences + new, TrainingState.stacked([old.state, state])) if old else Batch(new, state)

    def _results(self, sentences: list[Sentence], state: TrainingState) -> list[SentenceVector]:
        columns = (state.best_vector.cpu(), state.best_loss.tolist(), state.best_exact.tolist(), state.steps.tolist())
        results = []
        for sentence, vector, loss, exact, steps in zip(sentences, *columns, strict=True):
            if math.isinf(loss):
                log.warning("%s turned non-finite at step %d and is not kept.", reprlib.repr(sentence.text), steps)
            results.append(
                SentenceVector(
                    **sentence.as_stored(),
                    method="trained",
                    model=self._lm.name,
                    layers=self._plan.layers,
                    vector=vector,
                    loss=loss,
                    exact=exact,
                    steps=steps,
                )
            )
        return results
