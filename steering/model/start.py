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


def residual_rms(lm: LanguageModel, layers: Sequence[int]) -> list[float]:
    """For each layer, the residual's root mean square at an ordinary position. The median passes over sinks."""
    first = [lm.first_token()]
    text = lm.encode([PLAIN_TEXT])[0][: lm.max_sentence_tokens(first)]
    return _rms(lm, first + text, layers)[1:].nanmedian(dim=0).values.tolist()


def start_context(lm: LanguageModel, layers: Sequence[int]) -> list[int]:
    """The first token and just enough filler that the last position is no sink, or else the least of one."""
    ids = [lm.first_token(), *(tokens[-1] for tokens in lm.encode(FILLER) if tokens)]
    ratios = (_rms(lm, ids, layers) / torch.tensor(residual_rms(lm, layers))).amax(dim=1)
    last = int(ratios.nan_to_num(torch.inf).clamp(min=SINK_RATIO).argmin())  # ties go to the shortest
    return ids[: last + 1]


def _rms(lm: LanguageModel, ids: list[int], layers: Sequence[int]) -> Tensor:
    """[position, layer]"""
    return residuals(lm.model, torch.tensor([ids], device=lm.device), layers)[0].square().mean(-1).sqrt().cpu()
