"""repeng's control vector for a style, made as its documentation does: from pairs of texts, cut at many places."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from steering.model.language_model import LanguageModel
from steering.model.prompts import Prompt, prompt_ids
from steering.model.start import residual_rms

LAYERS = (0.45, 0.85)  # shares of the depth, between which its examples steer
# Strengths, as the share of the residual at each layer, times the number of layers.
PUSHES = (0.3, 0.5, 0.8, 1.2)
PAIRS = 24
CUTS = (2, 5, 9)  # the answers of a pair are cut after so many tokens

Side = tuple[Prompt, str]  # a prompt and its answer


def repeng_vectors(lm: LanguageModel, pairs: Sequence[tuple[Side, Side]]) -> dict[float, Tensor]:
    """Return [layer, hidden] on all layers for each of `PUSHES`. The first side of each pair has the style."""
    vars(np).setdefault("float_", np.float64)  # repeng 0.4 names this type, which NumPy 2 has dropped
    from repeng import ControlVector, DatasetEntry

    def text(side: Side, cut: int) -> str:
        prompt, answer = side
        ids = prompt_ids(lm, prompt) + lm.encode([answer])[0][:cut]
        return lm.tokenizer.decode(ids)

    entries = []
    for styled, plain in pairs[:PAIRS]:
        for cut in CUTS:
            entries.append(DatasetEntry(text(styled, cut), text(plain, cut)))
    first_layer, last_layer = (int(share * lm.depth) for share in LAYERS)
    layers = list(range(first_layer, last_layer + 1))
    lm.tokenizer.pad_token = lm.tokenizer.pad_token or lm.tokenizer.eos_token
    control = ControlVector.train(lm.model, lm.tokenizer, entries, hidden_layers=layers, method="pca_center")

    whole_residual = torch.zeros(lm.depth, lm.width)
    for layer, rms in zip(layers, residual_rms(lm, layers), strict=True):
        whole_residual[layer] = rms * lm.width**0.5 * torch.from_numpy(control.directions[layer])
    return {push: push / len(layers) * whole_residual for push in PUSHES}
