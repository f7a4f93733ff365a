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


def _input_length(sentence: Sentence) -> int:
    """Return the positions that training reads. The last token is only a target."""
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
        self._lm = lm
        self._plan = plan
        self._done = done
        self._lockstep = lockstep
        self._recorder = recorder
        self.path = for_training(lm, plan.layers, plan.recipe.sparsity, allow_int8=plan.recipe.int8_backward)
        passes = self.path.passes

        budget = batch_tokens or default_batch_tokens(lm, plan.layers)
        batcher = partial(Batcher, tokens=_input_length, budget=budget, is_packed=passes.is_packed, lockstep=lockstep)
        self._unread = batcher(sorted_windows(sentences, lm.device), mostly_repeats=self.path.sharing)
        self._waiting = batcher(())
        self._saved = dict(saved or {})
        self._batch: Batch | None = None

        # A process with no rows of its own runs this sentence, to keep in lockstep with the others.
        self._dummy = Sentence("", "", "", [lm.first_token()], plan.start_ids)
        dummy_prefill = passes.prefill(teacher_forced([self._dummy]))
        self._prefix_states = {self._dummy.id: dummy_prefill.prefix_states[0]}

    def __iter__(self) -> Iterator[list[SentenceVector]]:
        while True:
            self._read_ahead()
            ongoing = self._batch.sentences if self._batch else []
            new = self._waiting.take(beside=ongoing)
            if not self._lockstep.any(bool(ongoing or new)):
                return
            try:
                self._batch, ended = self._step(new)
            except Exception as error:
                self._waiting.retry_smaller(ongoing + new, error)
                self._saved = self.unfinished()
                self._batch = None
                continue
            for sentence in new:
                self._saved.pop(sentence.id, None)
            for result in ended:
                del self._prefix_states[result.id]
            yield ended

    def unfinished(self) -> dict[str, TrainingState]:
        """Return the state of each sentence that has begun but not ended, by id, as one row on the CPU."""
        states = dict(self._saved)
        if self._batch:
            batch_state = self._batch.state.to("cpu")
            for row, sentence in enumerate(self._batch.sentences):
                states[sentence.id] = batch_state.only(slice(row, row + 1))
        return states

    @torch.inference_mode(False)
    def _read_ahead(self) -> None:
        """Give sentences their first pass, in whole batches, until enough wait to fill the training batch."""
        while True:
            batch = [] if self._waiting.can_fill_a_batch() else self._next_unread()
            if not self._lockstep.any(bool(batch)):
                return
            try:
                prefix_states = self._first_pass(batch or [self._dummy])
            except Exception as error:
                self._unread.retry_smaller(batch, error)
                continue
            for row, sentence in enumerate(batch):
                if sentence.id not in self._done:
                    self._waiting.add([sentence])
                    self._prefix_states[sentence.id] = prefix_states[row]

    def _next_unread(self) -> list[Sentence]:
        """Return the next batch that has work left. Its finished sentences stay in it, so that it keeps its shape."""
        while True:
            batch = self._unread.take()
            if not batch or any(sentence.id not in self._done for sentence in batch):
                return batch

    def _first_pass(self, sentences: Sequence[Sentence]) -> Sequence[Tensor]:
        """Return the sentences' prefix states.

        To record activations as well, the pass is one position longer and goes up to the last layer.
        """
        recorder = self._recorder
        if not recorder:
            return self.path.passes.prefill(teacher_forced(sentences)).prefix_states

        began = time.monotonic()
        rows = [[*sentence.start_ids, *sentence.token_ids] for sentence in sentences]
        prefix_states, residuals = self.path.passes.prefill(rows, record=True)
        activations = pooled(self._lm, self._plan.layers, sentences, residuals, recorder.pooling)
        recorder.activations += [activation for activation in activations if activation.id in recorder.wanted]
        recorder.seconds += time.monotonic() - began
        return [state[:-1] for state in prefix_states]

    @torch.inference_mode(False)
    def _step(self, new: list[Sentence]) -> tuple[Batch | None, list[SentenceVector]]:
        """Take one step, and return the batch that goes on and the vectors of the rows that ended.

        It changes nothing in place, so a step that fails can be tried again.
        """
        sentences, state = self._batch_with(new)
        prefix_states = [self._prefix_states[sentence.id] for sentence in sentences]
        scored = score(self.path.passes, self._plan, sentences, prefix_states, state.vector)
        state, has_ended = update_best(self._plan, state, scored)

        row_has_ended = has_ended.tolist()
        real_rows = [row for row, sentence in enumerate(sentences) if sentence is not self._dummy]
        ongoing = [row for row in real_rows if not row_has_ended[row]]
        ended = [row for row in real_rows if row_has_ended[row]]
        results = self._results([sentences[row] for row in ended], state.only(ended))
        if not self._lockstep.any(bool(ongoing)):
            return None, results

        # While any process has rows, all of them take part in the backward pass.
        state = adam_step(self._plan, state.only(ongoing), scored.loss[ongoing], scored.gradient(ongoing))
        if not ongoing:
            return None, results
        return Batch([sentences[row] for row in ongoing], state), results

    def _batch_with(self, new: list[Sentence]) -> Batch:
        """Return the batch with the new rows added. A process that has no rows at all gets the dummy."""
        if not new:
            if self._batch:
                return self._batch
            new = [self._dummy]

        row_states = [
            self._saved.get(sentence.id) or initial_state(self._plan, sentence.text, self._lm.width) for sentence in new
        ]
        new_state = TrainingState.stacked(row_states).to(self._lm.device)
        if not self._batch:
            return Batch(new, new_state)
        return Batch(self._batch.sentences + new, TrainingState.stacked([self._batch.state, new_state]))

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
