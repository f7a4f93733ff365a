"""Answers to many steered prompts at once, and the losses of given answers. A comparison spends its time here."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from steering.model.architecture import fixed_rope_positions
from steering.model.continuation import continue_rows, end_tokens
from steering.model.devices import without_cudnn_attention
from steering.model.hooks import adding
from steering.model.language_model import LanguageModel
from steering.model.start import PLAIN_TEXT
from steering.noise import seeded_noise
from steering.passes.answers import Answers, Choose, ShouldStop, States
from steering.passes.batching import decoding_slots
from steering.passes.cross_entropy import CrossEntropy
from steering.passes.packed.decoder import PackedDecoder
from steering.passes.packed.families import why_not_packed
from steering.passes.packing import Rows, pack_rows
from steering.passes.self_check import agree, first_that_passes
from steering.progress import SCORED_TOKEN, WRITTEN_TOKEN, WorkMeter


class PlainDecoder:
    """Decodes with transformers' own `generate` and forward pass, which serves any model."""

    name = "plain"

    def __init__(self, lm: LanguageModel) -> None:
        self._lm = lm

    @without_cudnn_attention()
    def answer(
        self, prompts: Rows, layers: Sequence[int], vectors: Tensor, answers: Answers, answer_only: bool
    ) -> None:
        for rows in self._together(prompts, answers):
            with adding(self._lm.model, layers, vectors[rows], answer_only=answer_only):
                self._generate(prompts, rows, answers)

    @without_cudnn_attention()
    def cross_entropy(
        self, rows: Rows, targets: Rows, layers: Sequence[int], vectors: Tensor, answer_only: bool, states: States
    ) -> CrossEntropy:
        ids, packing = pack_rows(rows, self._lm.device)
        target_places = packing.last_places([len(target) for target in targets])
        is_target = target_places.new_zeros(math.prod(packing.shape))
        is_target[target_places] = 1
        steered_places = is_target.view(packing.shape) if answer_only else None
        with adding(self._lm.model, layers, vectors, where=steered_places):
            logits = self._lm.model(input_ids=packing.pad(ids), use_cache=False).logits
        logits = logits.flatten(0, 1)[target_places.to(logits.device)]
        target_ids, _ = pack_rows(targets, logits.device)
        return CrossEntropy(logits, target_ids)

    def _together(self, prompts: Rows, answers: Answers) -> list[list[int]]:
        return static_batches(self._lm, prompts, answers)

    def _generate(self, prompts: Rows, rows: list[int], answers: Answers) -> None:
        """`answers` chooses the tokens and ends the rows, and `generate` is made to follow it."""

        def only_the_chosen(_: Tensor, logits: Tensor) -> Tensor:
            going = [place for place, row in enumerate(rows) if row not in answers.ended]
            answers.extend([rows[place] for place in going], logits[going])
            chosen = torch.tensor([answers.tokens[row][-1:] or [0] for row in rows], device=logits.device)
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0)

        def has_ended(ids: Tensor, *_: object, **__: object) -> Tensor:
            return torch.tensor([row in answers.ended for row in rows], device=ids.device)

        options = {"logits_processor": [only_the_chosen], "stopping_criteria": [has_ended], "eos_token_id": []}
        continue_rows(self._lm, [prompts[row] for row in rows], answers.max_new_tokens, **options)


class SingleRowDecoder(PlainDecoder):
    """Answers one row at a time, since `generate` gets a batch wrong for some recurrent models."""

    name = "single-row"

    def _together(self, prompts: Rows, answers: Answers) -> list[list[int]]:
        return [[row] for row in range(len(prompts))]


def static_batches(lm: LanguageModel, prompts: Rows, answers: Answers) -> list[list[int]]:
    """Return the rows of each call of transformers' `generate`, which no row can join."""
    longest_text = max(map(len, prompts)) + answers.max_new_tokens
    size = min(answers.rows_at_a_time, decoding_slots(lm, longest_text))
    rows = list(range(len(prompts)))
    return [rows[start : start + size] for start in range(0, len(rows), size)]


class Decoder:
    """Takes the fastest path whose logits are the model's own. Each call is one batch."""

    @torch.inference_mode()
    def __init__(
        self, lm: LanguageModel, *, allow_steering: bool = False, prepacks: bool = True, meter: WorkMeter | None = None
    ) -> None:
        """An fp32 model on a CPU may get a faster copy of its weights, unless `prepacks` is false."""
        self._lm = lm
        self._meter = meter or WorkMeter()
        self._single_row = SingleRowDecoder(lm)
        can_pack = not why_not_packed(lm.model, allow_steering=allow_steering)
        candidates = [PackedDecoder, PlainDecoder] if can_pack else [PlainDecoder]

        def make(kind: type) -> PackedDecoder | PlainDecoder:
            return PackedDecoder(lm, prepacks=prepacks) if kind is PackedDecoder else PlainDecoder(lm)

        checked_path, _ = first_that_passes(candidates, make, self._agrees)
        self.path = checked_path or self._single_row

    def answers(
        self,
        prompts: Rows,
        layers: Sequence[int],
        vectors: Tensor,
        max_new_tokens: int,
        *,
        answer_only: bool = False,
        should_stop: ShouldStop | None = None,
        choose: Choose | None = None,
    ) -> list[list[int]]:
        """Return each prompt's answer, which is greedy by default. `vectors` is [row, layer, hidden]."""
        answers = Answers(len(prompts), end_tokens(self._lm), max_new_tokens, should_stop, choose=choose)
        self.fill(prompts, layers, vectors, answers, answer_only)
        return answers.tokens

    @torch.inference_mode()
    def fill(
        self, prompts: Rows, layers: Sequence[int], vectors: Tensor, answers: Answers, answer_only: bool = False
    ) -> None:
        """Decode into `answers`, which decides how tokens are chosen and what is kept."""
        # Past that length the cached keys go stale, which only the model's own `generate` knows how to handle.
        fits = max(map(len, prompts)) + answers.max_new_tokens <= fixed_rope_positions(self._lm.model.config)
        path = self.path if fits else self._single_row
        answers.on_tokens = lambda count: self._meter.add(count * WRITTEN_TOKEN)
        path.answer(prompts, layers, vectors.to(self._lm.device), answers, answer_only)

    @torch.inference_mode()
    def cross_entropy(
        self,
        prompts: Rows,
        answers: Rows,
        layers: Sequence[int],
        vectors: Tensor,
        *,
        answer_only: bool = False,
        states: States = None,
    ) -> CrossEntropy:
        """Score every token of the given answers in one pass, steered as if the model wrote them.

        With the `states` that decoding has kept, the lower blocks need not run again. The result holds the head's
        buffer, so it is valid only until the decoder's next call.
        """
        rows = [[*prompt, *answer[:-1]] for prompt, answer in zip(prompts, answers, strict=True)]
        scored = self.path.cross_entropy(rows, answers, layers, vectors.to(self._lm.device), answer_only, states)
        self._meter.add(len(scored.losses) * SCORED_TOKEN)
        return scored

    def losses(
        self,
        prompts: Rows,
        answers: Rows,
        layers: Sequence[int],
        vectors: Tensor,
        *,
        answer_only: bool = False,
        states: States = None,
    ) -> list[Tensor]:
        """Return the loss of each token, with a tensor for each answer."""
        scored = self.cross_entropy(prompts, answers, layers, vectors, answer_only=answer_only, states=states)
        lengths = [len(answer) for answer in answers]
        return list(scored.losses.cpu().double().split(lengths))

    def _agrees(self, path: PackedDecoder | PlainDecoder) -> bool:
        """Logits are compared, not tokens: in half precision, rounding may settle a near tie either way."""
        lm = self._lm
        text = [lm.first_token(), *lm.encode([PLAIN_TEXT])[0]]
        # The rows differ in length and share a prefix, and two of them share a vector.
        prompts = [text[:4], text[:2] + text[5:9], text[:7]]
        two_vectors = 0.05 * seeded_noise(torch.Size([2, 1, lm.width]), "self-check")
        vectors = two_vectors[[0, 1, 0]].to(lm.device)
        answers = Answers(len(prompts), end_tokens=(), max_new_tokens=2, keep_logits=True)
        path.answer(prompts, [0], vectors, answers, answer_only=False)
        path_logits = torch.stack([step for row in answers.logits for step in row])

        rows = [[*prompt, answer[0]] for prompt, answer in zip(prompts, answers.tokens, strict=True)]
        ids, packing = pack_rows(rows, lm.device)
        with adding(lm.model, [0], vectors):
            logits = lm.model(input_ids=packing.pad(ids), use_cache=False).logits
        answer_places = packing.last_places([2] * len(prompts)).to(logits.device)
        model_logits = logits.flatten(0, 1)[answer_places]
        return agree(_centred(path_logits), _centred(model_logits), lm.model.dtype)


def _centred(logits: Tensor) -> Tensor:
    """A large common offset, as GPT-2 has, would hide a difference."""
    return logits.float() - logits.float().mean(dim=-1, keepdim=True)
