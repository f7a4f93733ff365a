"""The one interface through which training and recording see a model, and the choice of the fastest that is right."""

import logging
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from steering.errors import InputError
from steering.model.devices import is_out_of_memory
from steering.model.language_model import LanguageModel
from steering.model.start import PLAIN_TEXT
from steering.passes.general import PlainModel, SplitModel
from steering.passes.packed import PackedModel
from steering.passes.packing import Rows, TokenScores

log = logging.getLogger(__name__)


class Passes(Protocol):
    """A model with its steered layers chosen."""

    def residuals(self, rows: Rows) -> Sequence[Tensor]:
        """For each row, the unsteered layers as fp32 [position, layer, hidden]."""

    def prefix_states(self, rows: Rows) -> Sequence[Tensor]:
        """For each row, the work that no vector changes. It is done once, and handed to every `score`."""

    def score(self, rows: Rows, prefix: Sequence[Tensor], vectors: Tensor, targets: Rows, cutoff: float) -> TokenScores:
        """Steer each row by its own of `vectors`, [row, layer, hidden], and score its targets.

        The gradient of a target's loss lifts it and lowers its rivals, each by its probability. A `cutoff` above 0
        takes that share of the likeliest rival's probability off every rival, and scales what is left back up. Few
        rivals remain, so the head's backward pass is nearly free; and none enters with a jump, so rounding has
        little effect. The losses are exact whatever the cutoff.
        """


def for_recording(lm: LanguageModel, layers: Sequence[int]) -> Passes:
    rows = _sample(lm)
    return _first_that_agrees(lm, layers, [], lambda model: [torch.cat([row[1:] for row in model.residuals(rows)])])


def for_training(lm: LanguageModel, layers: Sequence[int], cutoff: float) -> Passes:
    rows = _sample(lm)
    noise = torch.randn(len(rows), len(layers), lm.width, generator=torch.Generator().manual_seed(0))

    def trial(model: Passes) -> list[Tensor]:
        inputs, targets = [row[:-1] for row in rows], [row[2:] for row in rows]
        scores = model.score(inputs, model.prefix_states(inputs), 0.05 * noise.to(lm.device), targets, cutoff)
        return [scores.losses, scores.gradient(list(range(len(rows))))]

    return _first_that_agrees(lm, layers, [SplitModel(lm, layers)], trial)


def _first_that_agrees(
    lm: LanguageModel, layers: Sequence[int], general: list[Passes], trial: Callable[[Passes], list[Tensor]]
) -> Passes:
    """No fast path is trusted until it has given the numbers of the model's own forward pass."""
    plain = PlainModel(lm, layers)
    tolerance = max(1e-3, 8 * torch.finfo(lm.model.dtype).eps)
    _require_causal(lm, plain, tolerance)
    candidates = [PackedModel(lm, layers), *general] if PackedModel.fits(lm) else general
    truth = trial(plain) if candidates else []
    for candidate in candidates:
        try:
            pairs = [
                (a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)) for a, b in zip(trial(candidate), truth, strict=True)
            ]
            if all((found - true).norm() <= tolerance * true.norm() for found, true in pairs):
                return candidate
        except Exception as error:
            if is_out_of_memory(error):
                raise
    if candidates:
        log.warning("The fast path disagrees with this model's own forward pass, so the plain, slower one is used.")
    return plain


def _require_causal(lm: LanguageModel, plain: Passes, tolerance: float) -> None:
    """Teacher forcing and unmasked padding both rest on this."""
    long, short = _sample(lm)
    one, other = (row[1] for row in plain.residuals([long, long[:2] + short[1:]]))
    if (one - other).norm() > tolerance * one.norm():
        raise InputError(f"{lm.name} looks ahead in its text. Choose a decoder-only model, such as GPT-2 or Llama.")


def _sample(lm: LanguageModel) -> list[list[int]]:
    """Two rows of different lengths."""
    tokens = lm.encode([PLAIN_TEXT])[0]
    return [[lm.first_token(), *tokens[:7]], [lm.first_token(), *tokens[7:11]]]
