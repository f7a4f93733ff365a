"""Finds the projections that write straight into a block's output, where a bias or an adapter can add a vector."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from steering.model.architecture import find_blocks
from steering.model.hooks import residuals
from steering.model.language_model import LanguageModel
from steering.model.start import PLAIN_TEXT
from steering.noise import seeded_noise

ROUNDINGS = 8  # two correct results may differ by this many times the dtype's epsilon


def linears(module: nn.Module) -> dict[str, Any]:
    return {name: child for name, child in module.named_modules() if isinstance(child, nn.Linear | Conv1D)}


def shape(linear: Any) -> tuple[int, int]:
    """Return the numbers of a projection's outputs and inputs."""
    return (linear.nf, linear.nx) if isinstance(linear, Conv1D) else (linear.out_features, linear.in_features)


def residual_multiplier(lm: LanguageModel) -> float:
    """Return the factor by which a projection's output enters the residual. Granite has one that is not 1."""
    return getattr(lm.model.config.get_text_config(), "residual_multiplier", 1)


def plain_ids(lm: LanguageModel) -> torch.Tensor:
    text_ids = lm.encode([PLAIN_TEXT])[0][:32]
    return torch.tensor([[lm.first_token(), *text_ids]], device=lm.device)


def tolerance(dtype: torch.dtype) -> float:
    return max(1e-3, ROUNDINGS * torch.finfo(dtype).eps)


def last_projections(lm: LanguageModel, layer: int) -> Iterator[str]:
    """Yield the names of the projections that write straight into the block's output, from the last to the first.

    A probe as large as the residual is added to each projection's output, and must reach the block's output unchanged.
    """
    ids = plain_ids(lm)
    before = residuals(lm.model, ids, [layer])[0, 1:, 0]
    usual_rms = before.square().mean(dim=-1).sqrt().median()
    probe = seeded_noise((lm.width,), "projection").to(before) * usual_rms
    expected_shift = residual_multiplier(lm) * probe
    block = find_blocks(lm.model)[layer]
    for name, linear in reversed(linears(block).items()):
        out_features, _ = shape(linear)
        if out_features != lm.width:
            continue
        with linear.register_forward_hook(lambda _, __, output: output + probe.to(output)):
            shift = residuals(lm.model, ids, [layer])[0, 1:, 0] - before
        error = (shift - expected_shift).norm(dim=-1).median()
        if error <= tolerance(lm.model.dtype) * expected_shift.norm():
            yield name


def adaptable_projection(lm: LanguageModel) -> str | None:
    """Return the name of the last projection of a dense MLP, if every block has the same one."""
    name = next(last_projections(lm, lm.depth - 1), "")
    is_in_every_block = all(name in linears(block) for block in find_blocks(lm.model))
    is_expert = name.count(".") >= 2  # servers adapt experts in other ways
    return name if is_in_every_block and not is_expert else None
