"""The start context, and the residual's usual size. Both are measured on built-in text, never on the user's.

A model parks attention on its first position, and some on the first newline or full stop too. The residual at such a
sink is up to hundreds of times its usual size, so a vector cannot move the token that follows it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from steering.model.hooks import residuals
from steering.model.language_model import LanguageModel

PLAIN_TEXT = (
    "The train left the station a little after nine and crossed the river twice before it reached the hills where "
    "a few people got off with their bags and walked slowly up the road toward the village"
)
FILLER = ("\n", "\n", ".", "\n", "-", "\n")
SINK_RATIO = 3.0
MEDIAN_OF_NORMAL = 0.6745  # of the absolute value, with a standard deviation of 1
OUTLIER_RATIO = 6.0


def residual_rms(lm: LanguageModel, layers: Sequence[int]) -> list[float]:
    """Return the residual's root mean square (RMS) at an ordinary position, for each layer.

    Where a few huge channels make up nearly all of it, the RMS that the median channel implies is returned instead.
    """
    states = plain_residuals(lm, layers)
    rms = _median_over_positions(states.square().mean(-1).sqrt())
    median_channel = _median_over_positions(states.abs().median(dim=-1).values)
    implied_rms = median_channel / MEDIAN_OF_NORMAL
    has_outliers = (implied_rms > 0) & (rms > OUTLIER_RATIO * implied_rms)
    return torch.where(has_outliers, implied_rms, rms).tolist()


def plain_residuals(lm: LanguageModel, layers: Sequence[int]) -> Tensor:
    """Return the residuals on built-in text, [position, layer, hidden]."""
    return _residuals(lm, _plain_ids(lm), layers)


def start_context(lm: LanguageModel, layers: Sequence[int]) -> list[int]:
    """Return the first token and just enough filler that the last position is no sink.

    If every position is a sink, the context ends at the weakest.
    """
    filler_ids = [tokens[-1] for tokens in lm.encode(FILLER) if tokens]
    ids = [lm.first_token(), *filler_ids]
    rms = _rms(lm, ids, layers)
    usual_rms = _median_over_positions(_rms(lm, _plain_ids(lm), layers))
    ratios = (rms / usual_rms).amax(dim=1).nan_to_num(torch.inf)
    last = int(ratios.clamp(min=SINK_RATIO).argmin())  # all positions that are no sink tie, and the first wins
    return ids[: last + 1]


def _rms(lm: LanguageModel, ids: list[int], layers: Sequence[int]) -> Tensor:
    """Return the residual's root mean square, [position, layer]."""
    return _residuals(lm, ids, layers).square().mean(-1).sqrt()


def _residuals(lm: LanguageModel, ids: list[int], layers: Sequence[int]) -> Tensor:
    return residuals(lm.model, torch.tensor([ids], device=lm.device), layers)[0].cpu()


def _plain_ids(lm: LanguageModel) -> list[int]:
    first = [lm.first_token()]
    return first + lm.encode([PLAIN_TEXT])[0][: lm.max_sentence_tokens(first)]


def _median_over_positions(sizes: Tensor) -> Tensor:
    """Return the median over the positions, which passes over sinks."""
    return sizes[1:].nanmedian(dim=0).values
