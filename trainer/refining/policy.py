"""The model under a vector: its answers, and the gradient of their likelihood."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from steering.evaluation.facts import Fact
from steering.model.continuation import decode
from steering.model.language_model import LanguageModel
from steering.noise import seeded_generator
from steering.passes.answers import Choose, sampling
from steering.passes.batching import default_batch_tokens
from steering.passes.decoder import Decoder
from steering.passes.packing import Rows
from steering.passes.selection import for_training
from trainer.recipes import FAST
from trainer.refining.recipe import ANSWER_TOKENS, TEMPERATURE, TOP_K

Asked = Sequence[str | Fact]  # prompts, and questions of fact


class Policy:
    def __init__(self, lm: LanguageModel, layers: Sequence[int], prompt_ids: Callable[[str], list[int]]) -> None:
        self.lm, self.layers, self._prompt_ids = lm, layers, lru_cache(None)(prompt_ids)
        self._passes, self._decoder = for_training(lm, layers, FAST.sparsity).passes, Decoder(lm)
        self._budget = default_batch_tokens(lm, layers)
        self.tokens = 0  # of the answers so far

    def answers(self, asked: Asked, vectors: Tensor | None = None, seed: str | None = None) -> list[list[int]]:
        """Steered by `vectors`, [row, layer, hidden]. With a seed, those to prompts are sampled. A fact's is greedy."""

        def is_enough(row: int, tokens: list[int]) -> bool:
            return isinstance(fact := asked[row], Fact) and fact.is_stated_in(self.text(tokens), is_whole=False)

        if not asked:
            return []
        if vectors is None:
            vectors = torch.zeros(len(asked), len(self.layers), self.lm.width)
        prompts, choose = list(map(self.ids, asked)), _sampler(asked, seed) if seed else None
        answers = self._decoder.answers(
            prompts, self.layers, vectors, ANSWER_TOKENS, is_enough=is_enough, choose=choose
        )
        self.tokens += sum(map(len, answers))
        return answers

    def ids(self, asked: str | Fact) -> list[int]:
        return self._prompt_ids(asked.question if isinstance(asked, Fact) else asked)

    def text(self, tokens: Sequence[int]) -> str:
        return decode(self.lm, tokens).strip()

    def losses(self, prompts: Sequence[str], answers: Rows) -> np.ndarray:
        """The unsteered model's, for a token of each answer."""
        losses = np.zeros(len(prompts))
        for prompt in dict.fromkeys(prompts):
            rows = [row for row, own in enumerate(prompts) if own == prompt]
            losses[rows] = self._decoder.losses(self.ids(prompt), [answers[row] for row in rows])
        return losses

    def gradients(self, asked: Asked, answers: Rows, vectors: Tensor) -> Tensor:
        """Of each answer's summed loss under its own vector: [row, layer, hidden]."""
        rows = [[*self.ids(own), *answer[:-1]] for own, answer in zip(asked, answers, strict=True)]
        stride, gradients = max(1, self._budget // max(map(len, rows))), []
        for start in range(0, len(rows), stride):
            part = slice(start, start + stride)
            states, own = self._passes.prefill(rows[part]).prefix_states, vectors[part].to(self.lm.device)
            scores = self._passes.score(rows[part], states, own, answers[part], FAST.sparsity)
            gradients.append(scores.gradient(list(range(len(own)))).float().cpu())
        return torch.cat(gradients)


def _sampler(asked: Asked, seed: str) -> Choose:
    temperatures = TEMPERATURE * torch.tensor([isinstance(own, str) for own in asked])
    return sampling(temperatures, ANSWER_TOKENS, TOP_K, seeded_generator(seed))
