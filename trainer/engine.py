"""Training many sentences at once: a row leaves the batch as soon as it ends, and a waiting one takes its place."""

import logging
import math
import reprlib
from collections.abc import Iterable, Iterator, Mapping

import torch

from steering.model.language_model import LanguageModel
from steering.model.memory import is_out_of_memory
from steering.model.sentences import Sentence
from steering.passes.batching import Queue, default_batch_tokens, halve_budget
from steering.passes.lockstep import ALONE, Lockstep
from steering.passes.selection import for_training
from trainer.batch import Batch, moved, pick, stack
from trainer.objective import score
from trainer.plan import Plan
from trainer.prefixes import Prefixes, Recorder
from trainer.result import SentenceVector
from trainer.update import State, adam_step, initial_state, update_best

log = logging.getLogger(__name__)


class Engine:
    """Iterating takes one step at a time and yields the sentences that ended in it.

    Between steps, `unfinished` gives the state of the sentences under way. An engine that gets it as `saved` goes on
    where this one stopped, with any batch size.
    """

    def __init__(
        self,
        lm: LanguageModel,
        plan: Plan,
        sentences: Iterable[Sentence],
        batch_tokens: int | None = None,
        saved: Mapping[str, State] | None = None,
        lockstep: Lockstep = ALONE,
        recorder: Recorder | None = None,
    ) -> None:
        self._lm, self._plan, self._lockstep = lm, plan, lockstep
        self.path = for_training(lm, plan.layers, plan.recipe.sparsity, allow_int8=plan.recipe.int8_backward)
        self._budget = batch_tokens or default_batch_tokens(lm, plan.layers)
        self._waiting = Queue(sentences, -1, self.path.passes.is_packed)
        self._prefixes = Prefixes(lm, plan, self.path.passes, recorder)
        self._saved = dict(saved or {})
        self._batch: Batch | None = None
        self._dummy = Sentence("", "", "", [lm.first_token()], plan.start_ids)

    def __iter__(self) -> Iterator[list[SentenceVector]]:
        while True:
            going = self._batch.sentences if self._batch else []
            new = self._waiting.take(self._budget, beside=going)
            if not self._lockstep.any(bool(going or new)):
                return
            try:
                with torch.inference_mode(False):  # which the caller may have switched on
                    self._batch, ended = self._step(self._refilled(new))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._start_smaller(going + new)
                continue
            for sentence in new:
                self._saved.pop(sentence.id, None)
            yield ended

    def unfinished(self) -> dict[str, State]:
        """By id, a state of one row on the CPU."""
        if not self._batch:
            return dict(self._saved)
        state = moved(self._batch.state, "cpu")
        return self._saved | {s.id: pick(state, slice(row, row + 1)) for row, s in enumerate(self._batch.sentences)}

    def _refilled(self, new: list[Sentence]) -> Batch:
        """The batch with the new rows in it. A rank that has none at all keeps step with a dummy."""
        joining = new if new or self._batch else [self._dummy]
        missing = [sentence for sentence in joining if sentence.id not in self._prefixes.states]
        if self._lockstep.any(bool(missing)):
            self._prefixes.add(self._with_next(missing) if missing else [self._dummy])
        if not joining:
            assert self._batch
            return self._batch
        states = [self._saved.get(s.id) or initial_state(self._plan, s.text, self._lm.width) for s in joining]
        prefixes = [self._prefixes.states.pop(sentence.id) for sentence in joining]
        fresh = Batch(joining, prefixes, moved(stack(states), self._lm.device))
        return self._batch.joined(fresh) if self._batch else fresh

    def _with_next(self, sentences: list[Sentence]) -> list[Sentence]:
        """Few rows join at each step. The lower blocks take those that come next too, and so get a full batch."""
        following = self._waiting.take(self._budget, beside=sentences)
        self._waiting.put_back(following)
        return sentences + following

    def _step(self, batch: Batch) -> tuple[Batch | None, list[SentenceVector]]:
        """Returns the rows that go on and those that ended. It changes nothing in place, so it is safe to fail."""
        plan = self._plan
        scored = score(self.path.passes, plan, batch.sentences, batch.prefix, batch.state.vector)
        state, has_ended = update_best(plan, batch.state, scored)

        real = [(row, end) for row, end in enumerate(has_ended.tolist()) if batch.sentences[row] is not self._dummy]
        going, ended = [row for row, end in real if not end], [row for row, end in real if end]
        results = self._results([batch.sentences[row] for row in ended], pick(state, ended))
        if not self._lockstep.any(bool(going)):
            return None, results

        rest = batch._replace(state=state).only(going)
        rest = rest._replace(state=adam_step(plan, rest.state, scored.loss[going], scored.gradient(going)))
        return (rest if going else None), results

    def _results(self, sentences: list[Sentence], state: State) -> list[SentenceVector]:
        columns = (state.best_vector.cpu(), state.best_loss.tolist(), state.best_exact.tolist(), state.steps.tolist())
        results = []
        for sentence, vector, loss, exact, steps in zip(sentences, *columns, strict=True):
            if math.isinf(loss):
                log.warning("%s turned non-finite at step %d and is not kept.", reprlib.repr(sentence.text), steps)
            results.append(
                SentenceVector(
                    **sentence._asdict(),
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

    def _start_smaller(self, sentences: list[Sentence]) -> None:
        """After running out of memory, send the batch back to the queue with its progress."""
        self._lockstep.allow_retry()
        self._budget = halve_budget([self._waiting.positions(sentence) for sentence in sentences])
        self._saved, self._batch = self.unfinished(), None
        self._prefixes.states.clear()
        self._waiting.put_back(sentences)
