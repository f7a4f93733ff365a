"""A steered model as an ordinary model folder: the vector is folded into the bias that each block adds last."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from steering.errors import InputError
from steering.model.architecture import find_blocks
from steering.model.hooks import adding, residuals
from steering.model.language_model import LanguageModel
from steering.model.loading import load, load_config
from steering.model.start import PLAIN_TEXT
from steering.noise import seeded_noise
from steering.style import StyleVector

INSTEAD = "Export it with --gguf for llama.cpp, or steer in Python with `StyleVector.apply`."
ROUNDINGS = 8  # of the dtype, by which two right results may differ


@torch.no_grad()
def write_checkpoint(style: StyleVector, strength: float, folder: Path, model: str, revision: str | None) -> None:
    """On the CPU, in the model's own dtype. The folder appears only once it has been loaded again and checked."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Name a new one with --checkpoint.")
    config = load_config(model, revision=revision)
    style.require_fit(config, model)
    if getattr(config, "quantization_config", None):
        raise InputError(f"{model} is quantised. Export the unquantised model with --model, and quantise the result.")
    dtype = config.dtype or torch.float32
    vectors = style.scaled(strength, dtype)
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".stylevec-", dir=folder.absolute().parent) as drafts:
        draft, lm = Path(drafts, "model"), load(model, revision=revision, device="cpu", dtype=dtype)
        ids = torch.tensor([[lm.first_token(), *lm.encode([PLAIN_TEXT])[0][:32]]])
        with adding(lm.model, style.layers, vectors):
            expected = _logits(lm, ids)
        if not expected.isfinite().all():
            raise InputError("At this strength the model's numbers overflow. Lower the strength.")
        _fold(lm, [layer % lm.depth for layer in style.layers], vectors, ids)
        vars(lm.model.config).pop("auto_map", None)  # transformers' own code has just run it
        lm.model.save_pretrained(draft)
        lm.tokenizer.save_pretrained(draft)
        del lm
        if not _agree(_logits(load(draft, device="cpu", dtype=dtype), ids), expected, dtype):
            raise InputError(f"The exported model's logits are not those of the steered {model}. {INSTEAD}")
        draft.replace(folder.resolve())


def _fold(lm: LanguageModel, layers: list[int], vectors: Tensor, ids: Tensor) -> None:
    config, blocks = lm.model.config.get_text_config(), find_blocks(lm.model)
    if getattr(type(config), "mlp_bias", None) is False and not config.mlp_bias:  # the architecture's own option
        config.mlp_bias = True
        for linear in (own for block in blocks for own in _linears(getattr(block, "mlp", nn.Identity()))):
            linear.bias = nn.Parameter(linear.weight.new_zeros(len(linear.weight)), requires_grad=False)
    for layer, vector in zip(layers, vectors, strict=True):
        biases = [own.bias for own in _linears(blocks[layer]) if own.bias is not None and len(own.bias) == lm.width]
        scale = getattr(config, "residual_multiplier", 1)
        if (bias := next((own for own in biases[::-1] if _is_added_last(lm, layer, own, scale, ids)), None)) is None:
            raise InputError(
                f"A {config.model_type} model has no bias that a block adds last, so an ordinary checkpoint has no "
                f"place for the vector. {INSTEAD}"
            )
        bias += (vector / scale).to(bias)


def _is_added_last(lm: LanguageModel, layer: int, bias: Tensor, scale: float, ids: Tensor) -> bool:
    """Tried with a probe as large as the residual, since rounding could hide that a weak vector is lost."""
    before, saved = residuals(lm.model, ids, [layer])[0, 1:, 0], bias.clone()
    probe = seeded_noise(bias.shape, "checkpoint") * before.square().mean(dim=-1).sqrt().median()
    bias += (probe / scale).to(bias)
    errors = (residuals(lm.model, ids, [layer])[0, 1:, 0] - before - probe).norm(dim=-1)
    bias.copy_(saved)
    return bool(errors.median() <= _tolerance(bias.dtype) * probe.norm())


def _linears(module: nn.Module) -> list[Any]:
    return [own for own in module.modules() if isinstance(own, nn.Linear | Conv1D)]


def _logits(lm: LanguageModel, ids: Tensor) -> Tensor:
    logits = lm.model(input_ids=ids, use_cache=False).logits.float()
    return logits - logits.mean(dim=-1, keepdim=True)


def _agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    return bool(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() <= _tolerance(dtype))


def _tolerance(dtype: torch.dtype) -> float:
    return max(1e-3, ROUNDINGS * torch.finfo(dtype).eps)
