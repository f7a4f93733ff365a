"""A style vector as a LoRA adapter, for peft and as GGUF, which a server can choose for each request.

A rank-1 adapter on a block's last projection adds B (A·x). B is the vector, and A is fitted by ridge regression so that
A·x is 1 at every position of steered chats. The adapter is then compared with the vector on held-out chats.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText

from steering.errors import InputError
from steering.export import gguf_files, projections
from steering.export.card import write_card
from steering.export.chats import Chat, steered_chats
from steering.model.architecture import blocks_name, find_blocks
from steering.model.hooks import adding, block_outputs
from steering.model.language_model import LanguageModel
from steering.model.names import shared_name
from steering.progress import shown
from steering.style import Mix

GGUF_NAME = "adapter.gguf"
MAX_KL_SHARE = 0.05  # how much of the plain model's KL divergence from the steered model an adapter may leave
RIDGE = 0.1  # the penalty, as a share of the diagonal of XᵀX
ALTERNATIVES = "Export it with --gguf for llama.cpp, or steer in Python with `StyleVector.apply`."


class Factors(NamedTuple):
    a: Tensor  # [1, the projection's inputs]
    b: Tensor  # [hidden, 1]


class Closeness(NamedTuple):
    """How close the adapter comes to the vector, on chats that it was not fitted on."""

    tokens: int
    divergence: float  # the plain model's KL divergence from the steered model, per token
    share_left: float  # the share of that divergence which the adapter leaves
    share_left_in_long: float  # the same share, in long answers only
    agreement: float  # the share of positions with the same likeliest token

    def __str__(self) -> str:
        return (
            f"On {self.tokens:,} tokens of chats that it was not fitted on, the adapter leaves {self.share_left:.1%} "
            f"of the KL divergence between the steered and the plain model ({self.divergence:.2g} a token), and "
            f"{self.share_left_in_long:.1%} in long answers. Its likeliest token is the steered model's at "
            f"{self.agreement:.1%} of the positions."
        )


@torch.no_grad()
def write_adapter(mix: Mix, lm: LanguageModel, config: Any, folder: Path) -> Closeness:
    """Fit, check and write the adapter, into the draft of an `atomic_folder`. `config` is from the model's folder."""
    style = mix.combined
    layers = tuple(layer % lm.depth for layer in style.layers)
    vectors = style.scaled(1, lm.model.dtype).to(lm.device)
    if not vectors.any():
        raise InputError("At this strength the vector is zero, and the adapter would steer nothing.")
    name = projections.adaptable_projection(lm)
    if not name:
        raise InputError(
            f"A {lm.model.config.model_type} model has no one projection in each block that writes straight into the "
            f"residual, so no adapter can add the vector. {ALTERNATIVES}"
        )
    targets = [block.get_submodule(name) for block in find_blocks(lm.model)]
    steering = partial(adding, lm.model, layers, vectors)
    fitting, held_out = steered_chats(lm, layers, vectors)
    with steering():
        inputs = _record_inputs(lm, {layer: targets[layer] for layer in layers}, fitting)

    # TGI drops an adapter that lacks any layer, so those that are not steered get zeros.
    factors = []
    for target in targets:
        _, in_features = projections.shape(target)
        factors.append(Factors(a=torch.zeros(1, in_features), b=torch.zeros(lm.width, 1)))
    for layer, vector in zip(layers, vectors.cpu(), strict=True):
        a = _fit_factor_a(inputs.pop(layer))
        b = vector[:, None] / projections.residual_multiplier(lm)
        factors[layer] = Factors(a, b)

    closeness = _closeness(lm, held_out, steering, partial(_adapted, targets, factors))
    is_close = closeness.share_left <= MAX_KL_SHARE and closeness.share_left_in_long <= MAX_KL_SHARE  # NaN is not close
    if not is_close:
        raise InputError(f"{closeness} At most {MAX_KL_SHARE:.0%} may be left, so nothing was written. {ALTERNATIVES}")
    _write_files(folder, lm, style.revision, _served_blocks_name(lm, config), name, factors)
    if config.model_type in gguf_files.ARCHITECTURES:
        arrays = {layer: [factors[layer].a.numpy(), factors[layer].b.numpy()] for layer in layers}
        gguf_files.write_lora(folder / GGUF_NAME, config.model_type, arrays)
    write_card(folder, mix, "adapter", f"It is a LoRA of rank 1 that adds the vector to the residual. {closeness}")
    return closeness


def _record_inputs(
    lm: LanguageModel, targets: Mapping[int, nn.Module], chats: Sequence[Chat]
) -> dict[int, list[Tensor]]:
    """Return the input of each layer's projection in each chat, [position, input], in bf16 on the CPU to save room."""
    recorded: dict[int, list[Tensor]] = {layer: [] for layer in targets}

    def keep(layer: int, _: Any, args: tuple[Tensor, ...]) -> None:
        recorded[layer].append(args[0].flatten(0, -2).to("cpu", torch.bfloat16))

    with ExitStack() as hooks:
        for layer, target in targets.items():
            hooks.enter_context(target.register_forward_pre_hook(partial(keep, layer)))
        for chat in shown(chats, "Fitting", "chats"):
            block_outputs(lm.model, torch.tensor([chat.ids], device=lm.device), [max(targets)])
    return recorded


def _fit_factor_a(inputs: Sequence[Tensor]) -> Tensor:
    """Return the row A whose product with each of these inputs is nearest to 1."""
    from sklearn.linear_model import Ridge

    rows = torch.cat(list(inputs)).float()
    if not rows.isfinite().all():
        raise InputError("At this strength the model's numbers overflow. Lower the strength.")
    scales = rows.norm(dim=0).clamp(min=1e-6)  # which makes the diagonal 1, and the solver quick
    ridge = Ridge(RIDGE, fit_intercept=False, solver="lsqr", copy_X=False)
    ridge.fit(rows.div_(scales).numpy(), torch.ones(len(rows)).numpy())
    return (torch.from_numpy(ridge.coef_).float() / scales)[None]


@contextmanager
def _adapted(targets: Sequence[nn.Module], factors: Sequence[Factors]) -> Iterator[None]:
    """Run the adapter inside the block as a server would, in the model's dtype."""

    def add(lora: Factors, _: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + args[0] @ lora.a.to(output).T @ lora.b.to(output).T

    with ExitStack() as hooks:
        for target, lora in zip(targets, factors, strict=True):
            hooks.enter_context(target.register_forward_hook(partial(add, lora)))
        yield


def _closeness(lm: LanguageModel, chats: Sequence[Chat], steering: Any, adapting: Any) -> Closeness:
    def log_probabilities(chat: Chat) -> Tensor:
        logits = lm.model(input_ids=torch.tensor([chat.ids], device=lm.device), use_cache=False).logits
        return logits[0, chat.prompt_tokens - 1 :].float().log_softmax(dim=-1)

    rows = []
    for chat in shown(chats, "Measuring", "chats"):
        with steering():
            steered = log_probabilities(chat)
        with adapting():
            adapted = log_probabilities(chat)
        plain = log_probabilities(chat)
        agreeing = steered.argmax(dim=-1) == adapted.argmax(dim=-1)
        rows.append(
            [len(steered), _kl_divergence(steered, adapted), _kl_divergence(steered, plain), int(agreeing.sum())]
        )

    table = torch.tensor(rows)
    is_long = [chat.is_long for chat in chats]
    tokens, adapted_kl, plain_kl, agreeing_tokens = table.sum(dim=0)
    _, long_adapted_kl, long_plain_kl, _ = table[is_long].sum(dim=0)
    return Closeness(
        tokens=int(tokens),
        divergence=abs(float(plain_kl / tokens)),  # rounding can make a tiny divergence negative
        share_left=abs(float(adapted_kl / plain_kl)),
        share_left_in_long=abs(float(long_adapted_kl / long_plain_kl)),
        agreement=float(agreeing_tokens / tokens),
    )


def _kl_divergence(reference: Tensor, other: Tensor) -> float:
    """Return KL(reference ‖ other), summed over the positions. Both are log-probabilities."""
    return float((reference.exp() * (reference - other)).sum())


def _served_blocks_name(lm: LanguageModel, config: Any) -> str:
    """Return the name of the decoder's blocks in the class that servers load.

    Of some multimodal models we load only the text decoder, but servers load the whole, whose modules have other names.
    """
    if config.model_type == lm.model.config.model_type:
        return blocks_name(lm.model)
    with torch.device("meta"):
        return blocks_name(AutoModelForImageTextToText.from_config(config))


def _write_files(
    folder: Path, lm: LanguageModel, revision: str | None, blocks: str, name: str, factors: Sequence[Factors]
) -> None:
    tensors = {}
    for layer, (a, b) in enumerate(factors):
        projection = f"base_model.model.{blocks}.{layer}.{name}"
        tensors[f"{projection}.lora_A.weight"] = a.contiguous()
        tensors[f"{projection}.lora_B.weight"] = b.contiguous()
    # Servers know a projection by the end of its name, but in GPT-2 the attention's projection ends in the same way.
    first_block = find_blocks(lm.model)[0]
    short_name = name.rpartition(".")[2]
    other_names = projections.linears(first_block).keys() - {name}
    is_ambiguous = any(other.endswith(f".{short_name}") for other in other_names)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": shared_name(lm.name),
        "revision": revision,
        "r": 1,
        "lora_alpha": 1,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": [name if is_ambiguous else short_name],
        "fan_in_fan_out": not isinstance(first_block.get_submodule(name), nn.Linear),
        "inference_mode": True,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    (folder / "adapter_model.safetensors").write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
