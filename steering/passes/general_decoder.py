"""Decoding for any architecture, by way of the model's own forward method and KV cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from steering.model.continuation import continue_rows
from steering.model.devices import without_cudnn_attention
from steering.model.hooks import adding
from steering.model.language_model import LanguageModel
from steering.passes.answers import Answers
from steering.passes.kv_cache import KVCache
from steering.passes.packing import Rows, pack_rows


class PlainDecoder:
    """The model's own `generate`, and whole forward passes."""

    name = "plain"

    def __init__(self, lm: LanguageModel) -> None:
        self._lm = lm

    @without_cudnn_attention()
    def answer(
        self, prompts: Rows, layers: Sequence[int], vectors: Tensor, answers: Answers, answer_only: bool
    ) -> None:
        rows, longest = range(len(prompts)), max(map(len, prompts))

        def only_the_chosen(ids: Tensor, logits: Tensor) -> Tensor:
            chosen = answers.choose(rows, [ids.shape[1] - longest] * len(rows), logits)
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0)

        with adding(self._lm.model, layers, vectors, answer_only=answer_only):
            options = {"logits_processor": [only_the_chosen], "eos_token_id": list(answers.ends)}
            answers.tokens = continue_rows(self._lm, prompts, answers.max_new_tokens, **options)

    @without_cudnn_attention()
    def losses(self, prompt: Sequence[int], answers: Rows) -> list[float]:
        return self._losses(prompt, answers, {})

    def _losses(self, unread: Sequence[int], answers: Rows, cache: dict[str, Any]) -> list[float]:
        tokens, packing = pack_rows([[*unread, *answer] for answer in answers], self._lm.device)
        ids, first = packing.pad(tokens), len(unread)
        logits = self._lm.model(input_ids=ids[:, :-1], **cache).logits[:, first - 1 :]
        return [
            float(cross_entropy(own[: len(answer)].float(), targets[: len(answer)].to(own.device)))
            for own, targets, answer in zip(logits, ids[:, first:], answers, strict=True)
        ]


class GeneralDecoder(PlainDecoder):
    """Rows are never padded on the left.

    What they all begin with, such as the system prompt, is read once for each distinct vector. Then they advance
    together, a longer prompt still being read while a shorter one is being answered.
    """

    name = "general"

    @without_cudnn_attention()
    def answer(
        self, prompts: Rows, layers: Sequence[int], vectors: Tensor, answers: Answers, answer_only: bool
    ) -> None:
        shortest, live = min(map(len, prompts)), list(range(len(prompts)))
        read = next((at for at in range(shortest - 1) if len({row[at] for row in prompts}) > 1), shortest - 1)
        if not read:  # prompts with no template; a cache needs a first position
            return super().answer(prompts, layers, vectors, answers, answer_only)
        distinct, owners = (
            (torch.zeros_like(vectors) if answer_only else vectors).cpu().unique(dim=0, return_inverse=True)
        )
        with adding(self._lm.model, layers, distinct):
            room = max(map(len, prompts)) + answers.max_new_tokens - read
            cache = KVCache(self._read([prompts[0][:read]] * len(distinct)), owners, room)

        while live:
            texts = [[*prompts[row], *answers.tokens[row]] for row in live]
            reached = min(map(len, texts))
            added = vectors[live]
            if answer_only:
                added[[place for place, text in enumerate(texts) if len(text) > reached]] = 0
            with adding(self._lm.model, layers, added, answer_only=answer_only):
                logits = self._read([text[read:reached] for text in texts], **cache.argument).logits[:, -1]
            read = reached
            answering = [place for place, text in enumerate(texts) if len(text) == read]
            answers.extend([live[place] for place in answering], logits[answering])
            going = answers.going(live)
            if 0 < len(going) < len(live):
                cache.keep(going)
            live = [live[place] for place in going]
        return None

    @without_cudnn_attention()
    def losses(self, prompt: Sequence[int], answers: Rows) -> list[float]:
        if len(prompt) == 1:
            return super().losses(prompt, answers)
        owners = torch.zeros(len(answers), dtype=torch.long)
        cache = KVCache(self._read([prompt[:-1]]), owners, 1 + max(map(len, answers)))
        return self._losses(prompt[-1:], answers, cache.argument)

    def _read(self, rows: Rows, **cache: Any) -> Any:
        ids = torch.tensor(rows, device=self._lm.device)
        return self._lm.model(input_ids=ids, use_cache=True, logits_to_keep=1, **cache)
