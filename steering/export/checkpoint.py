"""A steered model as an ordinary model folder: the source's folder, with the vector folded into a bias of each block.

Files are copied and patched, never saved by transformers, which would write a config that only its own version reads.
"""

import json
import shutil
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from steering.errors import InputError
from steering.export import projections
from steering.export.card import CARD, SOURCE_CARD, write_card
from steering.model.architecture import find_blocks
from steering.model.hooks import adding
from steering.model.language_model import LanguageModel
from steering.model.loading import explaining_load_errors, load, load_config
from steering.model.names import shared_name
from steering.style import Mix

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLED = "pytorch_model.bin"
# Any other copy of the weights is unsteered, and a server might prefer it.
ANY_WEIGHTS = [
    "*.safetensors",
    "*.bin",
    "*.pt",
    "*.pth",
    "*.ckpt",
    "*.h5",
    "*.msgpack",
    "*.ot",
    "*.onnx*",
    "*.gguf",
    "*.tflite",
    "*.mlmodel",
    "*.npz",
    "*.pkl",
    "*.nemo",
    "*.index.json",
]

Biases = dict[str, tuple[Any, Tensor]]  # by "LAYER.NAME" of a projection: the projection, and what to add to its bias


@torch.no_grad()
def write_checkpoint(mix: Mix, draft: Path) -> None:
    """Write the checkpoint into the draft of an `atomic_folder`, then load it and check its logits.

    All of this runs on the CPU, in the model's own dtype.
    """
    style = mix.combined
    config = load_config(style.model, revision=style.revision)
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"{style.model} is quantised. Export the unquantised model with --model, and quantise the result."
        )
    dtype = config.dtype or torch.float32
    vectors = style.scaled(1, dtype)
    lm = load(style.model, revision=style.revision, device="cpu", dtype=dtype)
    with adding(lm.model, style.layers, vectors):
        expected = _centred_logits(lm)
    if not expected.isfinite().all():
        raise InputError("At this strength the model's numbers overflow. Lower the strength.")

    text_config = config.get_text_config()
    has_bias_option = getattr(type(text_config), "mlp_bias", None) is False
    adds_biases = has_bias_option and not text_config.mlp_bias
    biases = _biases(lm, dict(zip(style.layers, vectors, strict=True)), adds_biases)
    source = _source_folder(style.model, style.revision)
    _copy_all_but_weights(source, draft)
    _patch_config(draft / "config.json", adds_biases)
    _patch_config(draft / "tokenizer_config.json")
    _write_weights(source, draft, biases)
    write_card(draft, mix, "checkpoint", "The vector is folded into the last bias of each steered block.")
    del lm, biases  # frees the model's memory before the export is loaded

    exported = _centred_logits(load(draft, device="cpu", dtype=dtype))
    relative_errors = (exported - expected).norm(dim=-1) / expected.norm(dim=-1)
    if not relative_errors.median() <= projections.tolerance(dtype):  # NaN fails too
        raise InputError(f"The exported model's logits are not those of the steered {style.model}. Use --gguf.")


def _biases(lm: LanguageModel, vectors: Mapping[int, Tensor], adds_biases: bool) -> Biases:
    """Return the biases to change.

    With `adds_biases`, the architecture's option `mlp_bias` is switched on, so every projection of every MLP needs one.
    """
    blocks = [projections.linears(block) for block in find_blocks(lm.model)]
    biases: Biases = {}
    if adds_biases:
        for layer, block in enumerate(blocks):
            for name, linear in block.items():
                if name.startswith("mlp."):
                    biases[f"{layer}.{name}"] = (linear, torch.zeros(len(linear.weight)))
    for layer, vector in vectors.items():
        name = _last_projection_with_bias(lm, layer, blocks[layer], biases)
        biases[f"{layer}.{name}"] = (blocks[layer][name], vector / projections.residual_multiplier(lm))
    return biases


def _last_projection_with_bias(lm: LanguageModel, layer: int, linears: Mapping[str, Any], new_biases: Biases) -> str:
    """Return the name of a projection that writes into the block's output, and that has a bias or is getting one."""
    for name in projections.last_projections(lm, layer):
        if linears[name].bias is not None or f"{layer}.{name}" in new_biases:
            return name
    instead = "--lora or --gguf" if projections.adaptable_projection(lm) else "--gguf"
    raise InputError(
        f"A {lm.model.config.model_type} model has no bias that a block adds last, so an ordinary checkpoint "
        f"has no place for the vector. Export it with {instead}, or steer in Python with `StyleVector.apply`."
    )


def _source_folder(model: str, revision: str | None) -> Path:
    """Return the model's folder. Loading a hub model fetches its weights, so only such files as its licence remain."""
    if Path(model).is_dir():
        return Path(model)
    with explaining_load_errors(model, revision):
        try:
            return Path(snapshot_download(model, revision=revision, ignore_patterns=ANY_WEIGHTS))
        except LocalEntryNotFoundError as error:
            raise InputError(
                f"A checkpoint gets all files of {model}, such as its licence, and the cache lacks some. "
                "Export where the hub can be reached, or give --model a folder."
            ) from error


def _copy_all_but_weights(source: Path, draft: Path) -> None:
    """Copy the model's folder, without weights, hidden files, or other models and runs that are kept inside it."""
    for path in source.iterdir():
        if path.name.startswith(".") or any(fnmatch(path.name, pattern) for pattern in ANY_WEIGHTS):
            continue
        if path.is_file():
            shutil.copyfile(path, draft / (SOURCE_CARD if path.name == CARD else path.name))
        elif path.is_dir() and not any((path / name).exists() for name in ("config.json", "run.json")):
            subfolder = draft / path.name
            subfolder.mkdir()
            _copy_all_but_weights(path, subfolder)
            if not any(subfolder.iterdir()):
                subfolder.rmdir()


def _patch_config(path: Path, adds_biases: bool = False) -> None:
    """Remove the local path that transformers 4 writes into a config, and with `adds_biases`, switch on `mlp_bias`.

    A file with nothing to change stays as it is.
    """
    text = path.read_bytes() if path.exists() else b"{}"
    config = json.loads(text)
    for key in config.keys() & {"_name_or_path", "name_or_path"}:
        if config[key]:
            config[key] = shared_name(config[key])
    if adds_biases:
        config.get("text_config", config)["mlp_bias"] = True
    if config != json.loads(text):
        path.write_text(json.dumps(config, indent=2) + "\n")


def _write_weights(source: Path, draft: Path, biases: Biases) -> None:
    """Write the shards and their index. A shard with no bias to change is copied. Pickled shards become safetensors."""
    candidates = (WEIGHTS, INDEX, PICKLED, f"{PICKLED}.index.json")
    entry_file = next(name for name in candidates if (source / name).exists())
    index: dict[str, Any] = json.loads((source / entry_file).read_bytes()) if entry_file.endswith(".json") else {}
    shards = sorted(set(index["weight_map"].values())) if index else [entry_file]

    weight_map: dict[str, str] = {}
    total_size = 0
    for shard in shards:
        tensors = load_state_dict(str(source / shard))
        changed = _new_biases(tensors, biases)
        name = Path(shard).name
        if name.endswith(".bin"):
            name = name.removeprefix("pytorch_").removesuffix(".bin") + ".safetensors"
            # Every tensor is copied, since safetensors refuses tensors that share memory.
            changed = {key: tensor.contiguous().clone() for key, tensor in tensors.items()} | changed
        tensors = tensors | changed
        if changed:
            with (draft / name).open("wb") as file:
                file.write(safetensors.torch.save(tensors, {"format": "pt"}))
        else:
            shutil.copyfile(source / shard, draft / name)
        weight_map |= dict.fromkeys(tensors, name)
        total_size += sum(tensor.nbytes for tensor in tensors.values())

    if index:
        index["metadata"] = {**index.get("metadata", {}), "total_size": total_size}
        index["weight_map"] = weight_map
        (draft / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _new_biases(tensors: Mapping[str, Tensor], biases: Biases) -> dict[str, Tensor]:
    """Return the new biases that belong in one shard, by their keys there.

    transformers renames keys as it loads, so a stored tensor is recognised by the end of its key and by its values.
    """
    new_biases = {}
    for name, (linear, addend) in biases.items():
        kind = "weight" if linear.bias is None else "bias"
        loaded = getattr(linear, kind)
        for key, stored in tensors.items():
            if key.endswith(f".{name}.{kind}") and torch.equal(stored.to(loaded), loaded):
                bias = addend + stored if kind == "bias" else addend
                new_biases[key.removesuffix(kind) + "bias"] = bias.to(stored)
    return new_biases


def _centred_logits(lm: LanguageModel) -> Tensor:
    logits = lm.model(input_ids=projections.plain_ids(lm), use_cache=False).logits.float()
    return logits - logits.mean(dim=-1, keepdim=True)
