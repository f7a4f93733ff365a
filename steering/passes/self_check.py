"""Checks a fast path against the model's own passes, on a small sample, before it is used."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from steering.errors import InputError
from steering.model.language_model import LanguageModel
from steering.model.memory import is_out_of_memory
from steering.model.start import PLAIN_TEXT
from steering.noise import seeded_noise
from steering.passes.interface import Passes
from steering.passes.sparsity import EXACT, Sparsity

log = logging.getLogger(__name__)

T = TypeVar("T")

# Tolerances, in roundings of the dtype. On SmolLM2 two right paths differ by about 1 and 6.
FORWARD_ROUNDINGS, BACKWARD_ROUNDINGS = 8, 32
MOST_GRADIENT_ERROR = 1 / 3
DIRECTIONS = 24  # the most, of the finite differences


def first_that_passes(
    kinds: Sequence[Any], make: Callable[[Any], T], check: Callable[[T], bool]
) -> tuple[T | None, str | None]:
    """The first path that passes its check, and why the one before it did not."""
    fault = None
    for kind in kinds:
        try:
            if check(path := make(kind)):
                return path, fault
            fault = f"the {kind.name} path disagrees with the model's own forward pass"
        except Exception as error:
            if is_out_of_memory(error):
                raise
            fault = f"the {kind.name} path failed with {error!r}"
        log.warning("A slower path is used, because %s.", fault)
    return None, fault


def agree(found: Tensor, true: Tensor, dtype: torch.dtype, roundings: int = FORWARD_ROUNDINGS) -> bool:
    """Whether they differ by no more than rounding in `dtype` explains."""
    found, true = (values.float().nan_to_num(0, 0, 0) for values in (found, true))
    return bool((found - true).norm() <= max(1e-3, roundings * torch.finfo(dtype).eps) * true.norm())


class CheckRows:
    """Two rows of different lengths. Making one refuses a model that is not causal."""

    def __init__(self, lm: LanguageModel, plain: Passes, draw: int = 0) -> None:
        tokens = lm.encode([PLAIN_TEXT])[0][6 * draw :]
        self._lm, self._rows = lm, [[lm.first_token(), *tokens[:7]], [lm.first_token(), *tokens[7:11]]]
        self._plain = plain
        self._true_scores: tuple[Tensor, Tensor] | None = None
        long, short = self._rows
        one, other = plain.prefill([long, long[:2] + short[1:]], record=True).residuals
        if not agree(other[1], one[1], lm.model.dtype):  # teacher forcing and unmasked padding both rest on this
            raise InputError(f"{lm.name} looks ahead in its text. Choose a decoder-only model, such as GPT-2 or Llama.")
        self._rms = one[1:].square().mean(dim=2).sqrt().sort(dim=0).values[len(one) // 2 - 1, :, None]  # past any sink

    def residuals_agree(self, passes: Passes) -> bool:
        found, true = (own.prefill(self._rows, record=True).residuals for own in (passes, self._plain))
        return agree(torch.cat([row[1:] for row in found]), torch.cat([row[1:] for row in true]), self._lm.model.dtype)

    def scores_agree(self, passes: Passes, sparsity: Sparsity, rounded_like: torch.dtype | None = None) -> bool:
        """`rounded_like` is for a backward pass that is coarser than the model's dtype."""
        if not self._true_scores:
            self._true_scores = self._scores(self._plain, sparsity)
        (losses, gradient), (true_losses, true_gradient) = self._scores(passes, sparsity), self._true_scores
        dtype = self._lm.model.dtype
        if not agree(losses, true_losses, dtype):
            return False
        if agree(gradient, true_gradient, rounded_like or dtype, BACKWARD_ROUNDINGS):
            return True
        # Sharp attention amplifies rounding, so ask how far the model's own gradient moves with such a forward error.
        _, nudged = self._scores(self._plain, sparsity, nudge=FORWARD_ROUNDINGS * torch.finfo(dtype).eps)
        allowed = min((nudged - true_gradient).norm(), MOST_GRADIENT_ERROR * true_gradient.norm())
        return bool((gradient - true_gradient).norm() <= allowed)

    def require_true_gradient(self, passes: Passes) -> None:
        """Paths that use autograd share its faults, such as a kernel with no backward pass. Finite differences do not.

        They are taken with two steps, and how far those differ shows how far they can be trusted.
        """
        row, targets = self._rows[1][:4], self._rows[1][2:5]
        [prefix], directions = passes.prefill([row]).prefix_states, self._noise(DIRECTIONS)
        [gradient] = passes.score([row], [prefix], 0 * directions[:1], [targets], EXACT).gradient([0])
        steps = max(0.005, torch.finfo(self._lm.model.dtype).eps ** 0.5) * directions.new_tensor([0.5, 1])
        slopes = []
        for direction in directions:
            vectors = torch.cat([steps, -steps])[:, None, None] * direction
            losses = passes.score([row] * 4, [prefix] * 4, vectors, [targets] * 4, EXACT).losses
            ahead, behind = losses.view(2, 2, -1).sum(dim=2)
            slopes.append([float((direction * gradient).sum()), *((ahead - behind) / (2 * steps)).tolist()])
            claimed, fine, coarse = torch.tensor(slopes).T
            error = min((claimed - fine).norm(), (claimed - coarse).norm()) / coarse.norm()
            if len(slopes) >= 4 and error < 0.1:
                return
        if error > 0.1 + 1.5 * (fine - coarse).norm() / coarse.norm():
            raise InputError(
                f"The gradient through {self._lm.name} is {error:.0%} off its finite differences, so some layer has a "
                "wrong or missing backward pass. Load the model unquantised and without inference kernels."
            )

    def _scores(self, passes: Passes, sparsity: Sparsity, nudge: float = 0) -> tuple[Tensor, Tensor]:
        """Losses and gradients."""
        inputs, targets = [row[:-1] for row in self._rows], [row[2:] for row in self._rows]
        vectors = 0.05 * self._noise(len(inputs)) + nudge * self._noise(len(inputs)).flip(0)
        scores = passes.score(inputs, passes.prefill(inputs).prefix_states, vectors, targets, sparsity)
        return scores.losses, scores.gradient(list(range(len(inputs))))

    def _noise(self, count: int) -> Tensor:
        """[count, layer, hidden], as large as the residual."""
        shape = torch.Size([count, len(self._rms), self._lm.width])
        return seeded_noise(shape, "self-check").to(self._rms.device) * self._rms
