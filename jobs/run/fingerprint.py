"""Telling that DATA is what it was without parsing it again, which takes seconds for each worker of each resume."""

import hashlib
import os
from pathlib import Path

from jobs.settings import SampleSettings

MOST_FILES = 100
MOST_BYTES = 1 << 30


def fingerprint(settings: SampleSettings) -> str | None:
    """Of DATA's words, the reading flags and the files' bytes. None where only reading can tell, as for a pipe."""
    files = [_files(word) if isinstance(word, str) else [] for word in settings.data]
    if not files or not all(files):
        return None
    whole = hashlib.sha256(
        repr((list(settings.data), settings.reading.given(), files)).encode(errors="backslashreplace")
    )
    for path in (path for paths in files for path in paths):
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:32]


def _files(word: str) -> list[Path]:
    """All that FILE, LABEL=FILE or CORPUS:DIR can mean, if that is a few plain files."""
    names = [word, *(word[at + 1 :] for at, character in enumerate(word[:-1]) if character in "=:")]
    try:
        places = [Path(name) for name in names if Path(name).exists()]
        files = [path for place in places for path in (sorted(place.iterdir()) if place.is_dir() else [place])]
        is_plain = len(files) <= MOST_FILES and all(path.is_file() and os.access(path, os.R_OK) for path in files)
        return files if is_plain and sum(path.stat().st_size for path in files) <= MOST_BYTES else []
    except OSError:  # the reader will say what is wrong
        return []
