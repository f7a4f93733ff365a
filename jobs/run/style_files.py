"""Where a run's style vectors are, and what their files say, read without torch."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import safetensors

_SAFE_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)\b)\w([\w .-]{0,48}\w)?", re.IGNORECASE)


class StyleFile(NamedTuple):
    method: str
    label: str
    digest: str  # of the vector alone
    metadata: dict[str, str]


def style_path(run: Path, method: str, label: str) -> Path:
    """Return a vector's path. A label that is not a safe file name gets a `~` and a hash, to keep names distinct."""
    name = label
    if not _SAFE_NAME.fullmatch(label):
        stem = re.sub(r"[^A-Za-z0-9]+", "-", label).strip("-")[:40] or "label"
        name = f"{stem}~{hashlib.sha256(label.encode()).hexdigest()[:12]}"
    return run / "styles" / method / f"{name}.safetensors"


def vector_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def style_files(run: Path) -> list[StyleFile]:
    """Return the run's vector files, except any that is damaged or is a user's copy under another name."""
    files = []
    for path in sorted(run.glob("styles/*/*.safetensors")):
        file = _read(path)
        if file and path == style_path(run, file.method, file.label):
            files.append(file)
    return files


def stored_digest(run: Path, method: str, label: str) -> str:
    """Return the digest of this vector, or an empty text if the run does not have it."""
    file = _read(style_path(run, method, label))
    return file.digest if file else ""


def _read(path: Path) -> StyleFile | None:
    damage = (safetensors.SafetensorError, OSError, KeyError, ValueError, TypeError)
    with suppress(*damage), safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
        by_layer = sorted(file.keys(), key=lambda name: int(name.removeprefix("layer.")))
        content = b"".join(file.get_tensor(name).tobytes() for name in by_layer)
        return StyleFile(metadata["method"], metadata["label"], vector_digest(content), metadata)
    return None
