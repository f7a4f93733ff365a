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

# The tolerances are multiples of the dtype's epsilon. On SmolLM2, two correct paths differ by about 1 and 6.
FORWARD_ROUNDINGS = 8
BACKWARD_ROUNDINGS = 32
MOST_GRADIENT_ERROR = 1 / 3
MOST_DIRECTIONS = 24  # along which finite differences are taken


def first_that_passes(
    kinds: Sequence[Any], make: Callable[[Any], T], check: Callable[[T], bool]
) -> tuple[T | None, str | None]:
    """Return the first path that passes its check, or None, and the reason that the path before it failed."""
    fault = None
    for kind in kinds:
        try:
            path = make(kind)
            if check(path):
                return path, fault
            fault = f"the {kind.name} path disagrees with the model's own forward pass"
        except Exception as error:
            if is_out_of_memory(error):
                raise
            fault = f"the {kind.name} path failed with {error!r}"
        log.warning("A slower path is used, because %s.", fault)
    return None, fault


def agree(actual: Tensor, expected: Tensor, dtype: torch.dtype, roundings: int = FORWARD_ROUNDINGS) -> bool:
    """Return whether two tensors differ by no more than rounding in `dtype` explains."""
    actual = actual.float().nan_to_num(0, 0, 0)
    expected = expected.float().nan_to_num(0, 0, 0)
    tolerance = max(1e-3, roundings * torch.finfo(dtype).eps)
    return bool((actual - expected).norm() <= tolerance * expected.norm())


class CheckRows:
    """Two rows of different lengths, on which paths are compared with the plain one.

    The constructor refuses a model that is not causal.
    """

    def __init__(self, lm: LanguageModel, plain: Passes, draw: int = 0) -> None:
        tokens = lm.encode([PLAIN_TEXT])[0][6 * draw :]
        long_row = [lm.first_token(), *tokens[:7]]
        short_row = [lm.first_token(), *tokens[7:11]]
        self._lm = lm
        self._rows = [long_row, short_row]
        self._plain = plain
        self._expected_scores: tuple[Tensor, Tensor] | None = None

        # Teacher forcing and unmasked padding both need a token's state to be independent of the tokens after it.
        same_start_row = long_row[:2] + short_row[1:]
        residuals, same_start_residuals = plain.prefill([long_row, same_start_row], record=True).residuals
        if not agree(same_start_residuals[1], residuals[1], lm.model.dtype):
            raise InputError(f"{lm.name} looks ahead in its text. Choose a decoder-only model, such as GPT-2 or Llama.")

        # The median over the later positions passes over any attention sink.
        rms_by_position = residuals[1:].square().mean(dim=2).sqrt()
        middle = len(residuals) // 2 - 1
        self._rms = rms_by_position.sort(dim=0).values[middle, :, None]  # [layer, 1]

    def residuals_agree(self, passes: Passes) -> bool:
        actual_rows = passes.prefill(self._rows, record=True).residuals
        expected_rows = self._plain.prefill(self._rows, record=True).residuals
        actual = torch.cat([row[1:] for row in actual_rows])
        expected = torch.cat([row[1:] for row in expected_rows])
        return agree(actual, expected, self._lm.model.dtype)

    def scores_agree(self, passes: Passes, sparsity: Sparsity, rounded_like: torch.dtype | None = None) -> bool:
        """Return whether the path's losses and gradient agree with the plain path's.

        `rounded_like` is for a backward pass that is coarser than the model's dtype.
        """
        if not self._expected_scores:
            self._expected_scores = self._losses_and_gradient(self._plain, sparsity)
        expected_losses, expected_gradient = self._expected_scores
        losses, gradient = self._losses_and_gradient(passes, sparsity)
        dtype = self._lm.model.dtype
        if not agree(losses, expected_losses, dtype):
            return False
        if agree(gradient, expected_gradient, rounded_like or dtype, BACKWARD_ROUNDINGS):
            return True

        # Sharp attention amplifies rounding, so ask how far the model's own gradient moves with such a forward error.
        forward_error = FORWARD_ROUNDINGS * torch.finfo(dtype).eps
        _, nudged_gradient = self._losses_and_gradient(self._plain, sparsity, nudge=forward_error)
        sensitivity = (nudged_gradient - expected_gradient).norm()
        allowed_error = min(sensitivity, MOST_GRADIENT_ERROR * expected_gradient.norm())
        return bool((gradient - expected_gradient).norm() <= allowed_error)

    def require_true_gradient(self, passes: Passes) -> None:
        """Refuse a model whose gradient disagrees with finite differences along random directions.

        Paths that use autograd share its faults, such as a kernel with no backward pass. Finite differences do not.
        They are taken with two step sizes, and how far those disagree shows how far they can be trusted.
        """
        short_row = self._rows[1]
        row = short_row[:4]
        targets = short_row[2:5]
        [prefix] = passes.prefill([row]).prefix_states
        directions = self._noise(MOST_DIRECTIONS)
        zero_vector = 0 * directions[:1]
        [gradient] = passes.score([row], [prefix], zero_vector, [targets], EXACT).gradient([0])

        coarse_step = max(0.005, torch.finfo(self._lm.model.dtype).eps ** 0.5)
        steps = coarse_step * directions.new_tensor([0.5, 1])
        slopes = []  # for each direction: by the gradient, by the fine step and by the coarse step
        for direction in directions:
            vectors = torch.cat([steps, -steps])[:, None, None] * direction
            losses = passes.score([row] * 4, [prefix] * 4, vectors, [targets] * 4, EXACT).losses
            loss_ahead, loss_behind = losses.view(2, 2, -1).sum(dim=2)
            claimed_slope = float((direction * gradient).sum())
            measured_slopes = (loss_ahead - loss_behind) / (2 * steps)
            slopes.append([claimed_slope, *measured_slopes.tolist()])

            claimed, fine, coarse = torch.tensor(slopes).T
            error = min((claimed - fine).norm(), (claimed - coarse).norm()) / coarse.norm()
            if len(slopes) >= 4 and error < 0.1:
                return

        allowed_error = 0.1 + 1.5 * (fine - coarse).norm() / coarse.norm()
        if error > allowed_error:
            raise InputError(
                f"The gradient through {self._lm.name} is {error:.0%} off its finite differences, so some layer has a "
                "wrong or missing backward pass. Load the model unquantised and without inference kernels."
            )

    def _losses_and_gradient(self, passes: Passes, sparsity: Sparsity, nudge: float = 0) -> tuple[Tensor, Tensor]:
        inputs = [row[:-1] for row in self._rows]
        targets = [row[2:] for row in self._rows]
        vectors = 0.05 * self._noise(len(inputs)) + nudge * self._noise(len(inputs)).flip(0)
        scores = passes.score(inputs, passes.prefill(inputs).prefix_states, vectors, targets, sparsity)
        return scores.losses, scores.gradient(list(range(len(inputs))))

    def _noise(self, count: int) -> Tensor:
        """Return seeded noise as large as the residual, [count, layer, hidden]."""
        shape = torch.Size([count, len(self._rms), self._lm.width])
        return seeded_noise(shape, "self-check").to(self._rms.device) * self._rms
