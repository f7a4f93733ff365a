"""Writing a file or a folder so that readers, and a crash, see all of it or none."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from steering.errors import InputError

DRAFT_PATTERN = ".*.draft"


@contextmanager
def atomic_write(path: Path, *, first_wins: bool = False) -> Iterator[BinaryIO]:
    """Yield the draft of `atomic_path` as a file that is open for writing."""
    with atomic_path(path, first_wins=first_wins) as draft, draft.open("wb") as file:
        yield file


@contextmanager
def atomic_path(path: Path, *, first_wins: bool = False) -> Iterator[Path]:
    """Yield the path of a hidden draft. When the block ends, the draft is flushed to disk and renamed to `path`.

    With `first_wins`, a file that is already at `path` stays.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(DRAFT_PATTERN.replace("*", uuid.uuid4().hex))
    try:
        yield draft
        _sync_files(draft)
        if first_wins:
            _link(draft, path)
        else:
            draft.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        if not error.filename or draft.name in f"{error.filename} {error.filename2}":
            error.filename = str(path)  # the draft means nothing to a user, and a full disk's error names no file
        raise
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a draft folder, as `atomic_path` does. It may replace only an empty folder."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} exists and is not an empty folder. Name a new one.")
    with atomic_path(Path(os.path.realpath(path))) as draft:
        draft.mkdir()
        yield draft


def move_aside(path: Path) -> Path:
    """Rename a file so that its name is free again, and return its new path."""
    return path.rename(path.with_name(f"{path.stem}.{uuid.uuid4().hex[:8]}{path.suffix}.kept"))


@contextmanager
def explaining_file_errors() -> Iterator[None]:
    """Turn a fault of the file system into its cause and cure."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "What was saved is whole: make room" if is_full else "Check the path and its permissions"
        raise InputError(f"{error.strerror}: {error.filename}. {cure}, and give the same command again.") from error


def _link(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)  # atomic without a lock, which cluster file systems often lack
    except OSError:
        if not path.exists():  # a file system with no hard links
            draft.replace(path)


def _sync_files(draft: Path) -> None:
    """Flush the draft to disk, or every file in it if it is a folder."""
    for path in (draft, *draft.rglob("*")):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    """Make the new name outlast a power cut. Windows and some network file systems cannot."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
