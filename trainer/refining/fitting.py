"""Fitting one vector to examples, with Adam on the cross-entropy from their targets."""

from collections.abc import Iterator, Sequence
from itertools import islice
from random import Random

import torch
from torch import Tensor

from steering.model.language_model import LanguageModel
from steering.passes.batching import Batcher, default_batch_tokens
from steering.passes.cross_entropy import Distribution
from steering.passes.selection import for_training
from steering.passes.sparsity import EXACT
from steering.progress import FITTED_TOKEN, WorkMeter
from trainer.recipes import FAST
from trainer.refining.examples import Example

BETAS = (0.8, 0.95)
# A step takes examples until it has both of these, so that its time depends little on their length.
STEP_TOKENS = 280
STEP_EXAMPLES = 2


class Fitter:
    def __init__(self, lm: LanguageModel, layers: Sequence[int], residual_rms: Tensor, meter: WorkMeter) -> None:
        """`residual_rms` is [layer, 1], at these layers."""
        self._lm = lm
        self._layers = layers
        self._residual_rms = residual_rms
        self._meter = meter
        self._passes = for_training(lm, layers, FAST.sparsity).passes

    @torch.inference_mode(False)  # which the caller may have switched on
    def fit(self, vector: Tensor, examples: Sequence[Example], steps: int, rate: float, seed: str) -> Tensor:
        """Return `vector`, [layer, hidden], moved toward the examples. The rate falls linearly to zero."""
        # The layers' effects add up, and a narrow model bears less noise than a wide one.
        rate *= self._lm.width**0.5 / len(self._layers) ** FAST.step_decay
        # Adam works in units of each layer's residual, so that one rate suits them all.
        relative = vector / self._residual_rms
        optimiser = torch.optim.Adam([relative], rate, BETAS, eps=1e-12)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, start_factor=1, end_factor=0, total_iters=steps)
        for batch in islice(_batches(examples, Random(seed)), steps):
            relative.grad = self._residual_rms * self.gradient(self._residual_rms * relative, batch)
            optimiser.step()
            schedule.step()
            self._meter.add(FITTED_TOKEN * sum(example.length for example in batch))
        return self._residual_rms * relative

    def gradient(self, vector: Tensor, examples: Sequence[Example]) -> Tensor:
        """Return the gradient of the examples' summed cross-entropy, with `vector` steering their bare prompts."""

        def gradient_of(batch: list[Example]) -> Tensor:
            answers = [example.answer_ids for example in batch]
            rows = [example.prompt_ids + example.answer_ids[:-1] for example in batch]
            vectors = vector.to(self._lm.device).expand(len(batch), -1, -1)
            prefix_states = self._passes.prefill(rows).prefix_states
            scores = self._passes.score(rows, prefix_states, vectors, answers, EXACT)
            targets = Distribution(
                tokens=torch.cat([example.targets.tokens for example in batch]),
                probabilities=torch.cat([example.targets.probabilities for example in batch]),
            )
            return scores.gradient_toward(targets).float().nan_to_num(0, 0, 0).cpu()

        budget = default_batch_tokens(self._lm, self._layers)
        batcher = Batcher([examples], lambda example: example.length, budget, is_packed=self._passes.is_packed)
        return sum(batcher.map(gradient_of), torch.zeros_like(vector))


def _batches(examples: Sequence[Example], random: Random) -> Iterator[list[Example]]:
    """Go through the examples again and again, each time in a new order."""
    batch: list[Example] = []
    while examples:
        for example in random.sample(examples, len(examples)):
            batch.append(example)
            if len(batch) >= STEP_EXAMPLES and sum(taken.length for taken in batch) >= STEP_TOKENS:
                yield batch
                batch = []
