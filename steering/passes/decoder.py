"""Answers to many steered prompts at once, and their perplexity. Nearly all of a comparison's time is spent here."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from steering.model.architecture import fixed_rope_positions
from steering.model.continuation import end_tokens
from steering.model.hooks import adding
from steering.model.language_model import LanguageModel
from steering.model.start import PLAIN_TEXT
from steering.noise import seeded_noise
from steering.passes.answers import Answers, Choose, IsEnough
from steering.passes.general_decoder import GeneralDecoder, PlainDecoder
from steering.passes.packed.decoder import PackedDecoder
from steering.passes.packed.families import why_not_packed
from steering.passes.packing import Rows, pack_rows
from steering.passes.self_check import agree, first_that_passes


class Decoder:
    """It takes the fastest path whose logits are the model's own."""

    @torch.inference_mode()
    def __init__(self, lm: LanguageModel) -> None:
        self._lm, self._plain = lm, PlainDecoder(lm)
        candidates = [GeneralDecoder] if why_not_packed(lm.model) else [PackedDecoder, GeneralDecoder]
        self.path = first_that_passes(candidates, lambda kind: kind(lm), self._agrees)[0] or self._plain

    def answers(
        self,
        prompts: Rows,
        layers: Sequence[int],
        vectors: Tensor,
        max_new_tokens: int,
        *,
        answer_only: bool = False,
        is_enough: IsEnough | None = None,
        choose: Choose | None = None,
    ) -> list[list[int]]:
        """Each prompt's answer, steered by its own of `vectors`, [row, layer, hidden]. By default it is greedy."""
        answers = Answers(len(prompts), end_tokens(self._lm), max_new_tokens, is_enough, choose=choose)
        self.fill(prompts, layers, vectors, answers, answer_only)
        return answers.tokens

    @torch.inference_mode()
    def losses(self, prompt: Sequence[int], answers: Rows) -> list[float]:
        """The unsteered model's mean cross-entropy for each of these answers to one prompt. None may be empty."""
        return self.path.losses(prompt, answers)

    def log_likelihoods(
        self, prompts: Rows, layers: Sequence[int], vectors: Tensor, answers: Rows, *, answer_only: bool = False
    ) -> list[float]:
        """Of given answers, steered just as they would be if the model wrote them. None may be empty."""
        totals = torch.zeros(len(prompts), dtype=torch.float64)

        def choose(rows: Sequence[int], lengths: Sequence[int], logits: Tensor) -> Tensor:
            # The plain path goes on past a row's end. Such a position is ignored.
            wanted = [answers[row][at] if at < len(answers[row]) else -1 for row, at in zip(rows, lengths, strict=True)]
            tokens = torch.tensor(wanted, device=logits.device)
            totals[list(rows)] -= cross_entropy(logits.float(), tokens, ignore_index=-1, reduction="none").cpu()
            return tokens.clamp(min=0)

        def is_enough(row: int, tokens: list[int]) -> bool:
            return len(tokens) == len(answers[row])

        forced = Answers(len(prompts), (), max(map(len, answers)), is_enough, choose=choose)
        self.fill(prompts, layers, vectors, forced, answer_only)
        return totals.tolist()

    @torch.inference_mode()
    def fill(
        self, prompts: Rows, layers: Sequence[int], vectors: Tensor, answers: Answers, answer_only: bool = False
    ) -> None:
        """Decode into `answers`, which decides how tokens are chosen and what is kept."""
        # Past that length the cached keys go stale, which only the model's own `generate` knows how to handle.
        fits = max(map(len, prompts)) + answers.max_new_tokens <= fixed_rope_positions(self._lm.model.config)
        (self.path if fits else self._plain).answer(prompts, layers, vectors.to(self._lm.device), answers, answer_only)

    def _agrees(self, path: PackedDecoder | GeneralDecoder) -> bool:
        """Logits are compared, not tokens: in half precision, rounding may settle a near tie either way."""
        lm = self._lm
        text = [lm.first_token(), *lm.encode([PLAIN_TEXT])[0]]
        prompts, answers = [text[:4], text[:2] + text[5:9], text[:7]], Answers(3, (), 2, keep_logits=True)
        vectors = 0.05 * seeded_noise(torch.Size([2, 1, lm.width]), "self-check")[[0, 1, 0]].to(lm.device)
        path.answer(prompts, [0], vectors, answers, False)

        ids, packing = pack_rows([[*row, own[0]] for row, own in zip(prompts, answers.tokens, strict=True)], lm.device)
        with adding(lm.model, [0], vectors):
            logits = lm.model(input_ids=packing.pad(ids), use_cache=False).logits
        true = logits.flatten(0, 1)[packing.last_places([2] * len(prompts)).to(logits.device)]
        found = torch.stack([step for row in answers.logits for step in row])
        return agree(_centred(found), _centred(true), lm.model.dtype)


def _centred(logits: Tensor) -> Tensor:
    """A large common offset, as GPT-2 has, would hide a difference."""
    return logits.float() - logits.float().mean(dim=-1, keepdim=True)
