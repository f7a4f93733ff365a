"""Answers to many steered prompts at once, and their perplexity. Nearly all of a comparison's time is spent here.

Rows are never padded on the left. What they all begin with, such as the system prompt, is read once for each distinct
vector. Then they advance together, a longer prompt still being read while a shorter one is being answered.
"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from steering.model.continuation import continue_rows, end_tokens
from steering.model.devices import is_out_of_memory
from steering.model.hooks import adding
from steering.model.language_model import LanguageModel
from steering.model.start import PLAIN_TEXT
from steering.passes.kv_cache import KVCache
from steering.passes.packed import PackedModel
from steering.passes.packed.linear import prepack
from steering.passes.packing import Rows, pack_rows

log = logging.getLogger(__name__)


class Decoder:
    """A model whose cache does not allow the shortcuts gets its own `generate`, and whole forward passes."""

    def __init__(self, lm: LanguageModel) -> None:
        self.lm = lm
        linears = [module for module in lm.model.modules() if isinstance(module, nn.Linear)]
        self._products = {own: prepack(own.weight, own.bias) for own in linears} if PackedModel.fits(lm) else {}
        self.has_shortcuts = self._shortcuts_agree()
        if not self.has_shortcuts:
            log.warning("Sharing prompts' work changes this model's answers, so the plain, slower way is used.")

    @torch.inference_mode()
    def answers(self, prompts: Rows, layers: Sequence[int], vectors: Tensor, max_new_tokens: int) -> list[list[int]]:
        """Each prompt's greedy answer, steered by its own of `vectors`, [row, layer, hidden]."""
        answer = self._short_answers if self.has_shortcuts else self._plain_answers
        return answer(prompts, layers, vectors.to(self.lm.device), max_new_tokens)

    @torch.inference_mode()
    def losses(self, prompt: Sequence[int], answers: Rows) -> list[float]:
        """The unsteered model's mean cross-entropy for each of these answers to one prompt. None may be empty."""
        shared = len(prompt) - 1 if self.has_shortcuts else 0
        tokens, packing = pack_rows([[*prompt[shared:], *answer] for answer in answers], self.lm.device)
        ids = packing.pad(tokens)
        owners = torch.zeros(len(answers), dtype=torch.long)
        past = KVCache(self._read([prompt[:shared]]), owners, ids.shape[1]).argument if shared else {}
        first = len(prompt) - shared
        logits = self._forward(input_ids=ids[:, :-1], **past).logits[:, first - 1 :]
        return [
            float(cross_entropy(own[: len(answer)].float(), targets[: len(answer)].to(own.device)))
            for own, targets, answer in zip(logits, ids[:, first:], answers, strict=True)
        ]

    def _plain_answers(self, prompts: Rows, layers: Sequence[int], vectors: Tensor, most: int) -> list[list[int]]:
        with adding(self.lm.model, layers, vectors):
            return continue_rows(self.lm, prompts, most)

    def _short_answers(self, prompts: Rows, layers: Sequence[int], vectors: Tensor, most: int) -> list[list[int]]:
        texts, live = [list(prompt) for prompt in prompts], list(range(len(prompts)))
        shortest = min(map(len, texts))
        read = next((at for at in range(shortest - 1) if len({text[at] for text in texts}) > 1), shortest - 1)
        if not read:  # prompts with no template; a cache needs a first position
            return self._plain_answers(prompts, layers, vectors, most)
        distinct, owners = vectors.cpu().unique(dim=0, return_inverse=True)
        with adding(self.lm.model, layers, distinct):
            past = KVCache(self._read([texts[0][:read]] * len(distinct)), owners, max(map(len, texts)) + most - read)

        ends = end_tokens(self.lm)
        while live:
            reached = min(len(texts[row]) for row in live)
            with adding(self.lm.model, layers, vectors[live]):
                logits = self._read([texts[row][read:reached] for row in live], **past.argument).logits
            read = reached
            for row, token in zip(live, logits[:, -1].argmax(dim=-1).tolist(), strict=True):
                if len(texts[row]) == read and token not in ends:
                    texts[row].append(token)
            going = [place for place, row in enumerate(live) if read < len(texts[row]) < len(prompts[row]) + most]
            if 0 < len(going) < len(live):
                going = past.keep(going)
            live = [live[place] for place in going]
        return [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]

    def _read(self, rows: Rows, **past: Any) -> Any:
        ids = torch.tensor(rows, device=self.lm.device)
        return self._forward(input_ids=ids, use_cache=True, logits_to_keep=1, **past)

    def _forward(self, **inputs: Any) -> Any:
        """The model's own pass, on a CPU with the faster matrix products."""
        with ExitStack() as changes:
            for linear, product in self._products.items():
                if vars(linear).setdefault("forward", product) is product:  # accelerate may have set its own
                    changes.callback(vars(linear).pop, "forward")
            return self.lm.model(**inputs)

    @torch.inference_mode()
    def _shortcuts_agree(self) -> bool:
        text = [self.lm.first_token(), *self.lm.encode([PLAIN_TEXT])[0]]
        noise = torch.randn(2, 1, self.lm.width, generator=torch.Generator().manual_seed(0))
        sample = ([text[:4], text[:2] + text[5:9], text[:7]], [0], 0.05 * noise[[0, 1, 0]].to(self.lm.device), 2)
        try:
            return self._short_answers(*sample) == self._plain_answers(*sample)
        except Exception as failure:
            if is_out_of_memory(failure):
                raise
            return False
