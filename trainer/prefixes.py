"""Each sentence's first pass, through the blocks that no vector changes. It can give the activation as well."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from steering.activations import Activation, pooled
from steering.model.language_model import LanguageModel
from steering.model.sentences import Sentence
from steering.passes.interface import Passes
from trainer.objective import teacher_forced
from trainer.plan import Plan


@dataclass
class Recorder:
    """Collects the activations of the `wanted` ids, each once."""

    pooling: str
    wanted: set[str]
    activations: list[Activation] = field(default_factory=list)
    seconds: float = 0.0  # of the passes that gave them, which is what recording alone would have taken


class Prefixes:
    """The prefix states of sentences that are about to join the batch, by id."""

    def __init__(self, lm: LanguageModel, plan: Plan, passes: Passes, recorder: Recorder | None) -> None:
        self._lm, self._plan, self._passes, self._recorder = lm, plan, passes, recorder
        self.states: dict[str, Tensor] = {}

    def add(self, sentences: Sequence[Sentence]) -> None:
        if self._recorder:
            states = self._with_activations(sentences, self._recorder)
        else:
            states = self._passes.prefill(teacher_forced(sentences)).prefix_states
        self.states.update(zip((sentence.id for sentence in sentences), states, strict=True))

    def _with_activations(self, sentences: Sequence[Sentence], recorder: Recorder) -> Sequence[Tensor]:
        """The same pass, one position longer and up to the last steered layer."""
        began, plan = time.monotonic(), self._plan
        states, residuals = self._passes.prefill([[*s.start_ids, *s.token_ids] for s in sentences], record=True)
        found = pooled(self._lm, plan.layers, sentences, residuals, recorder.pooling)
        recorder.activations += [activation for activation in found if activation.id in recorder.wanted]
        recorder.wanted.difference_update(sentence.id for sentence in sentences)
        recorder.seconds += time.monotonic() - began
        return [state[:-1] for state in states]
