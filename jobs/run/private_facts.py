"""`private/`: the facts of a run's vectors that their files must not hold, since those are made to be handed on."""

import hashlib
import json
from pathlib import Path

import msgspec

from steering.errors import InputError
from steering.files import atomic_write
from steering.style import StyleVector

FOLDER = "private"


def save_with_private_facts(run: Path, style: StyleVector, path: Path) -> None:
    """Write the record first, so that no vector is ever without it."""
    private = style.private_metadata
    if private:
        with atomic_write(_record_path(run, style)) as file:
            file.write(json.dumps(private, indent=2).encode())
    style.save(path)


def with_private_facts(run: Path, style: StyleVector) -> StyleVector:
    record = _record_path(run, style)
    if not style.refining or not record.exists():
        return style
    try:
        private = msgspec.convert(json.loads(record.read_bytes()), dict[str, str])
    except ValueError:
        raise InputError(f"{record} is damaged. Delete it and its vector, and refine {style.label!r} again.") from None
    return style.with_metadata(private | style.metadata)


def _record_path(run: Path, style: StyleVector) -> Path:
    """The name is a digest of how the vector was refined, so a vector that is set aside keeps its own record."""
    refining = style.refining
    origin = (refining.start_digest, refining.seconds, refining.tokens) if refining else None
    name = hashlib.sha256(ascii((style.label, origin)).encode()).hexdigest()[:16]
    return run / FOLDER / f"{name}.json"
