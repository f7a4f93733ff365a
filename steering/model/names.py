"""A local model's name in a file that is meant to be shared.

The file holds only the folder's own name, and a key. The whole path stays on the machine, in a note under that key.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from steering.files import atomic_write


def shared_name(name: str) -> str:
    """Return the model's name for a shared file. A folder becomes ./NAME, so that it is not taken for a hub model."""
    return f"./{Path(name).name}" if Path(name).is_absolute() else name


def note_folder(folder: str) -> str:
    """Write the folder's path to a note in the cache, and return the note's key."""
    key = _key(folder)
    with suppress(OSError), atomic_write(_note(key), first_wins=True) as file:  # the cache may be read-only
        file.write(json.dumps({"model": folder}).encode())
    return key


def find_folder(name: str, key: str, file: Path) -> str:
    """Return the folder that the model `name` in `file` stands for, or `name` itself if none is known.

    A colleague lacks the note, so the run.json of the run that holds the file serves as one too.
    """
    if not key:
        return name
    run_folder = file.resolve().parent.parent.parent  # the file is RUN/styles/METHOD/LABEL.safetensors
    for note in (run_folder / "run.json", _note(key)):
        with suppress(OSError, ValueError, KeyError, TypeError):
            folder = json.loads(note.read_bytes())["model"]
            if _key(folder) == key:
                return folder
    return name


def _key(folder: str) -> str:
    return hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]


def _note(key: str) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "stylevec", f"{Path(key).name}.json")
