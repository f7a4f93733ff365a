"""The families that the packed path serves, and how their blocks differ from Llama's.

They go by name, because a check on a sample could not show that an unknown block has nothing more in it. What a
block's own modules show is read from them: biases, fused projections, norms on queries and keys, and RoPE.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from steering.model.architecture import find_blocks
from steering.model.devices import DTYPES
from steering.model.dtype_names import dtype_name
from steering.model.steered import is_steering_hook


@dataclass(frozen=True)
class Family:
    # The names of the norms before and after each half of a block.
    attention_norms: tuple[str | None, str | None] = ("input_layernorm", None)
    mlp_norms: tuple[str | None, str | None] = ("post_attention_layernorm", None)
    norm_offset: float = 0.0  # is added to each norm's weight
    sliding_window: Literal["never", "every layer", "by layer type"] = "never"
    rope_by_layer_type: bool = False
    caps_logits: bool = False
    caps_attention: bool = False


_Gemma = partial(
    Family,
    attention_norms=("input_layernorm", "post_attention_layernorm"),
    mlp_norms=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    norm_offset=1.0,
    sliding_window="by layer type",
    caps_logits=True,
)
FAMILIES = {
    "llama": Family(),
    "mistral": Family(sliding_window="every layer"),
    "phi3": Family(sliding_window="every layer"),
    "qwen2": Family(sliding_window="by layer type"),
    "qwen3": Family(sliding_window="by layer type"),
    "smollm3": Family(sliding_window="by layer type"),
    "olmo2": Family(attention_norms=(None, "post_attention_layernorm"), mlp_norms=(None, "post_feedforward_layernorm")),
    "gemma2": _Gemma(caps_attention=True),
    "gemma3_text": _Gemma(rope_by_layer_type=True),
}

# Each activation has its name in the config, its function, and its backward, which takes the gradient and the input.
ACTIVATIONS: dict[str, tuple[Any, Any]] = {
    "silu": (nn.functional.silu, torch.ops.aten.silu_backward),
    "gelu_pytorch_tanh": (
        partial(nn.functional.gelu, approximate="tanh"),
        partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    ),
}


def activation_name(config: Any) -> str:
    return getattr(config, "hidden_activation", None) or config.hidden_act


def why_not_packed(model: Any, *, allow_steering: bool = False) -> str | None:
    """Return what keeps this model off the packed path, if anything, as a clause that can follow "because".

    `allow_steering` is for a caller that does the work of any `apply` block's hooks itself.
    """
    config = model.config.get_text_config()
    if config.model_type not in FAMILIES:
        return f"the packed path does not serve {config.model_type} models"
    blocks = find_blocks(model)
    if not all(type(block).__module__.startswith("transformers.") for block in blocks):
        return "the model's blocks are not transformers' own"
    if activation_name(config) not in ACTIVATIONS:
        return f"the packed path lacks the activation {activation_name(config)}"
    modules = [*model.get_decoder().named_modules(), ("lm_head", model.get_output_embeddings())]
    linears = [module for name, module in modules if name.endswith(("_proj", "lm_head"))]
    if not all(type(linear) is nn.Linear and type(linear.weight) is nn.Parameter for linear in linears):
        return "the weights are quantised or have an adapter"
    weights = [linear.weight for linear in linears]
    if not all(weight.numel() for weight in weights):
        return "the weights are sharded"
    if len({weight.device for weight in weights}) > 1 or weights[0].is_meta:
        return "the weights are spread over devices"
    dtypes = {weight.dtype for weight in weights}
    if len(dtypes) > 1 or not dtypes <= set(DTYPES.values()):
        return f"the weights are in {' and '.join(sorted(map(dtype_name, dtypes)))}"
    if any(_has_foreign_hooks(module, allow_steering) for _, module in modules):
        return "the model has hooks, which the packed path would not call"
    return None


def _has_foreign_hooks(module: nn.Module, allow_steering: bool) -> bool:
    """Return whether the module has hooks other than transformers' own, which only collect outputs."""
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        if allow_steering and is_steering_hook(hook):
            continue
        defined_in = getattr(hook, "__module__", None) or ""
        if not defined_in.startswith("transformers."):
            return True
    return False
