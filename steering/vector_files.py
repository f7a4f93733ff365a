"""Files of vectors: ours, plain safetensors with `layer.N` keys, and GGUF control vectors, on disk or on the hub."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from huggingface_hub import errors, hf_hub_download
from torch import Tensor

from steering.errors import InputError
from steering.files import atomic_write

FORMAT = 1
HUB = "hf:"
HEADER_KEY = "stylevec.vector"  # in a GGUF of ours, the header as JSON
MODEL_HINT_KEY = "controlvector.model_hint"
MODE_KEY = "glp.mode"
GGUF_MODES = {"add": "add", "project": "ablate"}
IDENTITY = ("model", "method", "label")
CHECKSUM = "stylevec-sha256:"
ACCEPTED_FILES = (
    "Name a file such as RUN/styles/trained/LABEL.safetensors, another safetensors file with a tensor `layer.N` for "
    "each layer, or a GGUF control vector."
)
# Files that users may name by mistake, by their first bytes.
OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer, and not the file itself. Fetch that with `git lfs pull`.",
    b"PK\x03\x04": f"a zip archive, such as a PyTorch .pt file or a NumPy .npz, which is not read. {ACCEPTED_FILES}",
    b"\x80": f"a pickle, such as a PyTorch .pt file, which is not read because it can run code. {ACCEPTED_FILES}",
    b"\x93NUMPY": f"a NumPy array, which names no layers. {ACCEPTED_FILES}",
    b"<": "a web page. Download the file itself, or name it as hf:OWNER/NAME/FILE.",
}


class VectorFile(NamedTuple):
    layers: tuple[int, ...]
    vector: Tensor  # fp32 [layer, hidden]
    header: dict[str, str]  # in another tool's file, at most the kind of model and the mode

    def checksum(self) -> str:
        described = json.dumps([sorted(self.layers), sorted(self.header.items())]).encode()
        rows = self.vector[torch.tensor(self.layers).argsort()]
        return CHECKSUM + hashlib.sha256(described + rows.numpy().tobytes()).hexdigest()[:32]

    def sealed_header(self) -> dict[str, str]:
        return {**self.header, "checksum": self.checksum()}


def write_file(path: Path, stored: VectorFile) -> None:
    tensors = {f"layer.{layer}": row.clone() for layer, row in zip(stored.layers, stored.vector, strict=True)}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(tensors, stored.sealed_header()))


def local_file(source: str | os.PathLike[str]) -> Path:
    """Return the file's path on this machine. A file named as hf:OWNER/NAME/FILE is fetched into the hub's cache."""
    name = os.fspath(source)
    if not name.startswith(HUB) or Path(name).exists():
        return Path(os.path.expanduser(name))  # noqa: PTH111, since Path's raises for an unknown user
    parts = name.removeprefix(HUB).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"{name} names no file. Write hf:OWNER/NAME/FILE.")
    owner, repository, filename = parts
    try:
        return Path(hf_hub_download(f"{owner}/{repository}", filename))
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        raise InputError(
            f"The hub did not give {name}. Check the name and the network; for a private one, `hf auth login`."
        ) from error


def read_file(path: Path) -> VectorFile:
    if not path.is_file():
        raise InputError(f"There is no file {path}. {ACCEPTED_FILES}")
    with path.open("rb") as file:
        head = file.read(32)
    has_json_header = head[8:9] == b"{"  # safetensors begins with its header's length, which can be any bytes
    for magic, kind in OTHER_FILES.items():
        if head.startswith(magic) and not has_json_header:
            raise InputError(f"{path} is {kind}")
    try:
        stored = _read_control_vector(path) if head.startswith(b"GGUF") else _read_safetensors(path)
        return _verified(path, stored) if _is_ours(stored.header) else _without_padding(path, stored)
    except InputError:
        raise
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, MemoryError) as error:
        raise InputError(f"{path} is not a style vector, or is damaged. {ACCEPTED_FILES}") from error


def _read_safetensors(path: Path) -> VectorFile:
    with safetensors.safe_open(path, "pt") as file:
        header = file.metadata() or {}
        is_ours = {"format", *IDENTITY} <= header.keys() or "stylevec-" in header.get("checksum", "")
        if header.get("format", "").isdecimal() and int(header["format"]) > FORMAT:
            raise InputError(
                f"{path} has format {header['format']}, and this stylevec reads up to {FORMAT}. Upgrade stylevec."
            )
        layers, vector = _read_rows(path, file.keys(), "layer", file.get_tensor)
        return VectorFile(layers, vector, header if is_ours else {})


def _read_control_vector(path: Path) -> VectorFile:
    import gguf

    file = gguf.GGUFReader(path)
    tensors = {tensor.name: tensor for tensor in file.tensors}
    header = json.loads(file.fields[HEADER_KEY].contents()) if HEADER_KEY in file.fields else {}

    def direction(name: str) -> Tensor:
        return torch.tensor(gguf.dequantize(tensors[name].data, tensors[name].tensor_type))

    layers, vector = _read_rows(path, list(tensors), "direction", direction)
    nested_metadata = header.pop("metadata", {})
    header = nested_metadata | header
    return VectorFile(layers, vector, header or _hints(path, file))


def _hints(path: Path, file: Any) -> dict[str, str]:
    """Return what another tool's GGUF says of its model and of its use."""
    model_type = file.fields[MODEL_HINT_KEY].contents() if MODEL_HINT_KEY in file.fields else None
    mode = file.fields[MODE_KEY].contents() if MODE_KEY in file.fields else None
    hints = {}
    if model_type and model_type != "unknown":
        hints["model_type"] = str(model_type)
    if mode is None:
        return hints
    if mode not in GGUF_MODES:
        raise InputError(f"{path} is to be used in the mode {mode!r}, which is neither `add` nor `project`.")
    return hints | {"mode": GGUF_MODES[mode]}


def _is_ours(header: Mapping[str, str]) -> bool:
    """Return whether the header has more than the hints that another tool's file can give."""
    return bool(header.keys() - {"model_type", "mode"})


def _read_rows(
    path: Path, names: Sequence[str], prefix: str, read: Callable[[str], Tensor]
) -> tuple[tuple[int, ...], Tensor]:
    """Return the layers and their rows. The names are checked first, since the file may hold a whole model."""
    unexpected = [name for name in names if not re.fullmatch(rf"{prefix}\.-?(0|[1-9][0-9]*)", name)]
    if unexpected or not names:
        fault = f"a tensor named {unexpected[0]!r}" if unexpected else "no tensor"
        raise InputError(f"{path} is not a style vector, or is damaged: it has {fault}. {ACCEPTED_FILES}")
    layers = tuple(sorted(int(name.partition(".")[2]) for name in names))
    rows = [read(f"{prefix}.{layer}").squeeze().float() for layer in layers]
    if any(row.ndim != 1 or row.shape != rows[0].shape for row in rows):
        shapes = ", ".join(dict.fromkeys(str(list(row.shape)) for row in rows))
        raise InputError(f"{path} has tensors of shape {shapes}. Each must be one row, as wide as the model.")
    return layers, torch.stack(rows)


def _verified(path: Path, stored: VectorFile) -> VectorFile:
    """Check the file against its checksum, and return it without that entry.

    The checksum is optional, so it is also recognised by its value: damage to its key must not switch the check off.
    """
    sealed: Mapping[str, str] = stored.header
    header = {key: value for key, value in sealed.items() if key != "checksum" and not value.startswith(CHECKSUM)}
    content = stored._replace(header=header)
    has_checksum = header != sealed
    fails_checksum = has_checksum and content.sealed_header() != sealed
    has_identity = set(IDENTITY) <= header.keys()
    if fails_checksum or not has_identity:
        raise InputError(f"{path} is damaged: it does not match its checksum. Copy it again, or make it again.")
    return content


def _without_padding(path: Path, stored: VectorFile) -> VectorFile:
    """Drop the layers that are all zeros, with which some other tools fill the layers that they do not steer."""
    if not stored.vector.isfinite().all():
        raise InputError(f"{path} holds NaN or infinity. Make the vector again.")
    is_used = stored.vector.any(dim=1)
    if not is_used.any():
        raise InputError(f"{path} holds only zeros, and would steer nothing.")
    used_layers = torch.tensor(stored.layers)[is_used].tolist()
    return VectorFile(tuple(used_layers), stored.vector[is_used], stored.header)
