"""A style vector as a llama.cpp control vector."""

import tempfile
from pathlib import Path

import gguf

from steering.errors import InputError
from steering.files import atomic_write
from steering.style import StyleVector


def write_control_vector(style: StyleVector, path: Path, model_type: str) -> None:
    """At strength 1. llama.cpp adds `direction.N` to the output of 0-based block N, which is our layer N."""
    if 0 in style.layers:
        raise InputError(
            "This vector steers layer 0, and llama.cpp silently ignores that layer. Make one with --layers from 1 up."
        )
    with tempfile.TemporaryDirectory() as folder:  # the writer wants a path of its own
        draft = Path(folder, "vector.gguf")
        writer = gguf.GGUFWriter(draft, "controlvector")
        writer.add_string("controlvector.model_hint", model_type)
        writer.add_int32("controlvector.layer_count", len(style.layers))
        for layer, direction in zip(style.layers, style.vector, strict=True):
            writer.add_tensor(f"direction.{layer}", direction.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        with atomic_write(path) as file:
            file.write(draft.read_bytes())
