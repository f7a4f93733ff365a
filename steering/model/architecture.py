"""All that stylevec knows of how architectures differ. Support goes by structure, not by a model's name.

Layer N is the output of the 0-based decoder block N, before any final norm.
"""

import math
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor, nn

from steering.errors import InputError

WRAPPED_AS = ("_orig_mod", "module", "model")
_BLOCKS_NAME = WeakKeyDictionary[nn.Module, str]()  # by name, so that a model may still get new blocks


def depth(config: Any) -> int:
    return config.get_text_config().num_hidden_layers


def width(config: Any) -> int:
    """Return the residual's width. It comes from the config, because a sharded weight has no shape."""
    return config.get_text_config().hidden_size


def context_length(config: Any) -> int | None:
    text_config = config.get_text_config()
    length = getattr(text_config, "max_position_embeddings", None)
    if not length or length < 0:
        return None
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn":  # users switch it on without changing the length
        factor = rope.get("factor") or 1
        original_length = rope.get("original_max_position_embeddings") or length
        return max(length, int(factor * original_length))
    return length


def fixed_rope_positions(config: Any) -> float:
    """Return how many positions RoPE serves before its frequencies change, as Phi-3's do for a long text."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf


def block_configs(config: Any) -> list[Any]:
    """Return a config for each block, since their shapes may differ, as Gemma 4's do."""
    text_config = config.get_text_config()
    if text_config.is_heterogeneous:
        return list(text_config.per_layer_config)
    return [text_config] * depth(config)


def kv_features(config: Any) -> int:
    """Return the size of one token's keys over all blocks. Grouped queries make keys narrower than the residual."""
    total = 0
    for block in block_configs(config):
        heads = getattr(block, "num_attention_heads", None) or 1
        head_size = getattr(block, "head_dim", None) or width(config) // heads
        kv_heads = getattr(block, "num_key_value_heads", None) or heads
        total += kv_heads * head_size
    return total


def require_decoder_only(config: Any, name: str) -> None:
    if getattr(config, "is_encoder_decoder", False):
        kind = "an encoder-decoder model"
    elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        kind = "an encoder-only model"
    else:
        return
    raise InputError(f"{name} is {kind} ({config.model_type}). Choose a decoder-only model, such as GPT-2 or Llama.")


def unwrapped(model: Any) -> Any:
    """Return the transformers model inside a wrapper, which may be compiled, parallel, or hold it as `model`."""
    inner = model
    while inner is not None and not isinstance(inner, transformers.PreTrainedModel):
        inner = next((getattr(inner, name) for name in WRAPPED_AS if hasattr(inner, name)), None)
    if inner is None:
        raise InputError(f"A {type(model).__name__} is no transformers model. Give one, such as `steering.load(NAME)`.")
    require_decoder_only(inner.config, inner.name_or_path or type(inner).__name__)
    if not hasattr(inner.config.get_text_config(), "vocab_size"):
        raise InputError(f"{type(inner).__name__} reads no text. Choose a decoder-only model, such as GPT-2 or Llama.")
    return inner


def require_head(model: Any) -> None:
    if not model.can_generate() or model.get_output_embeddings() is None:
        raise InputError(f"{type(model).__name__} has no language-model head. Load it with AutoModelForCausalLM.")


def auto_class(config: Any, name: str) -> Any:
    """Return the transformers class that loads this model with its output head."""
    require_decoder_only(config, name)
    has_own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    if has_own_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise InputError(
        f"{name} ({config.model_type}) does not generate text. Choose a decoder-only model, such as GPT-2 or Llama."
    )


def find_blocks(model: Any) -> nn.ModuleList:
    """Return the text decoder's blocks."""
    return model.get_submodule(blocks_name(model))


def blocks_name(model: Any) -> str:
    if model not in _BLOCKS_NAME:
        _BLOCKS_NAME[model] = _name_of_blocks(model)
    return _BLOCKS_NAME[model]


def _name_of_blocks(model: Any) -> str:
    count = depth(model.config)
    names = {module: name for name, module in model.named_modules()}
    for root in (model.get_decoder(), model):  # the decoder comes first, since a vision tower may be just as deep
        for module in root.modules():
            if isinstance(module, nn.ModuleList) and len(module) == count:
                return names[module]
    raise InputError(f"Found no list of {count} decoder blocks in {type(model).__name__}, so it cannot be steered.")


def input_device(model: Any) -> torch.device:
    """Return the device for the model's input. Offloaded weights sit on `meta`, and take their input from the CPU."""
    device = model.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device


def hidden_of(output: Any) -> Tensor:
    """Return the residual stream in a block's output, which is a bare tensor in some models and a tuple in others."""
    return output if isinstance(output, Tensor) else output[0]


def with_hidden(output: Any, hidden: Tensor) -> Any:
    """Return a block's output with another residual stream in it."""
    return hidden if isinstance(output, Tensor) else (hidden, *output[1:])


def streams_of(hidden: Tensor, config: Any) -> Tensor:
    """Return a view of the residual as [row, position, stream, hidden].

    Most models have one stream. Where there are several, each is steered alike and their mean is recorded.
    """
    if hasattr(config.get_text_config(), "altup_num_inputs"):  # those streams come first
        return hidden.movedim(0, 2)
    return hidden if hidden.ndim == 4 else hidden.unflatten(2, (-1, width(config)))


def choose_layers(layers: Iterable[int] | None, depth: int) -> tuple[int, ...]:
    """Check and sort the layers. The default is the paper's layers 18, 19 and 20 of 32, scaled to `depth`."""
    if layers is None:
        middle = round(depth * 19 / 32)
        return tuple(layer for layer in (middle - 1, middle, middle + 1) if 0 <= layer < depth)
    chosen = tuple(sorted(set(layers)))
    if not chosen:
        raise InputError(f"No layer was given. Choose from 0 to {depth - 1}.")
    for layer in chosen:
        if not 0 <= layer < depth:
            raise InputError(f"There is no layer {layer}: the model has {depth} blocks. Choose from 0 to {depth - 1}.")
    return chosen
