"""The two files for llama.cpp: a control vector, and a LoRA adapter whose scale each request can choose."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import gguf
import numpy as np

from steering.errors import InputError
from steering.files import atomic_path
from steering.style import StyleVector
from steering.vector_files import HEADER_KEY, MODEL_HINT_KEY

# By transformers' model type, the architecture that llama.cpp's converter gives it.
ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "phi3": "phi3",
    "granite": "granite",
    "smollm3": "smollm3",
    "gpt2": "gpt2",
    "mistral": "llama",
    "qwen3_5": "qwen35",
    "qwen3_5_text": "qwen35",
}


def write_control_vector(style: StyleVector, path: Path, *, is_named: bool, with_request: bool = False) -> None:
    """Write the vector at strength 1. llama.cpp adds `direction.N` to the output of 0-based block N, our layer N.

    An existing file is replaced only if it is a control vector, and only if the user has named its path.
    """
    lowest = min(style.layers)
    if lowest < 1:
        raise InputError(
            f"This vector steers layer {lowest}, which llama.cpp silently ignores. Make one with --layers from 1 up."
        )
    if path.exists() and not _is_replaceable(path):
        raise InputError(f"{path} exists and is not a control vector. Name a new file with --gguf.")
    directions = style.scaled(1).detach().numpy()
    header = style.exported(with_request=with_request).sealed_header()
    with atomic_path(Path(os.path.realpath(path))) as draft:
        writer = gguf.GGUFWriter(draft, "controlvector")
        writer.add_string(MODEL_HINT_KEY, style.model_type or "unknown")
        writer.add_int32("controlvector.layer_count", len(style.layers))
        writer.add_string(HEADER_KEY, json.dumps(header, sort_keys=True))
        tensors = {f"direction.{layer}": row for layer, row in zip(style.layers, directions, strict=True)}
        _write_with_tensors(writer, draft, tensors)
        if not is_named and path.exists() and path.read_bytes() != draft.read_bytes():
            raise InputError(f"{path} exists and holds another export. Name the file to write with --gguf.")


def write_lora(path: Path, model_type: str, factors: Mapping[int, Sequence[np.ndarray]]) -> None:
    """Write a LoRA adapter. `factors` has the matrices A and B of each layer, for the last projection of its MLP."""
    writer = gguf.GGUFWriter(path, ARCHITECTURES[model_type])
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 1.0)
    tensors = {}
    for layer, (a, b) in factors.items():
        tensors[f"blk.{layer}.ffn_down.weight.lora_a"] = a
        tensors[f"blk.{layer}.ffn_down.weight.lora_b"] = b
    _write_with_tensors(writer, path, tensors)


def _write_with_tensors(writer: gguf.GGUFWriter, path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:  # the writer would use NumPy's `tofile`, which can miss a full disk
        writer.write_padding(file, file.tell())
        for tensor in tensors.values():
            written_bytes = file.write(tensor.tobytes())
            writer.write_padding(file, written_bytes)


def _is_replaceable(path: Path) -> bool:
    """Return whether the file is empty or a control vector. A model's own GGUF is easy to name by mistake."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(128)
    return not head or (head.startswith(b"GGUF") and b"controlvector" in head)
